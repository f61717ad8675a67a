"""Starts and supervises a local stack."""
