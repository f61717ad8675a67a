"""gRPC servers and channels, with their authentication, TLS and service discovery."""

import os

# gRPC's C core writes to stderr in its own format, and only repeats what Python is told. It reads this on first use.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
