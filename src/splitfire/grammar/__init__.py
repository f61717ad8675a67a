"""Structured output: constraints, their grammars, and token masks."""
