"""The tokeniser, the detokeniser and chat templates."""
