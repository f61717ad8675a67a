"""The prefill service: computes a prompt's KV and first token, then hands the job over."""
