"""Chat templates, tool calls and reasoning."""
