"""OpenAI's Completions and Chat Completions, and the tokeniser routes that vLLM has beside them."""
