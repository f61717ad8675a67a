"""Plain PyTorch in fp32: what each operation means, and the back end of last resort."""
