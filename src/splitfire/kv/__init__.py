"""The KV cache: its specs, keys, pools and manager, and the way to the store."""
