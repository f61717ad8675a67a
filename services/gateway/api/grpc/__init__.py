"""The gRPC API: its server, its interceptor, and the translation of its messages."""
