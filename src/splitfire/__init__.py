"""Splitfire, a disaggregated LLM inference server. Only `splitfire.v1` is public."""
