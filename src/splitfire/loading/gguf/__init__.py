"""GGUF files, presented as the config, the tokeniser and the tensors that the original checkpoint had."""
