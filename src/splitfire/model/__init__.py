"""One configurable decoder and its layers."""
