"""Requests, the step plan, the block pool and the scheduler."""
