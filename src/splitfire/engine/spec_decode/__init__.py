"""Speculative decoding: proposes draft tokens for running sequences, so that one step can verify several."""
