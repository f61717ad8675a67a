"""What prefill and decode share: the servicer, the ranks and the KV hand-over."""
