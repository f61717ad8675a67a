"""The tokeniser, the detokeniser, chat templates, tool calls and constraints."""
