"""What prefill and decode share: the servicer and the KV hand-over."""
