"""The decode service: generates replies, computing whatever KV the store does not have."""
