"""A cache of KV blocks, through which workers hand requests over and share prefixes."""
