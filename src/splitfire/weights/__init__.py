"""Checkpoints, the packed format and the weight cache."""
