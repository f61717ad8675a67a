"""The decode service: generates completions, computing whatever KV the store does not have."""
