"""The tokeniser and the detokeniser."""
