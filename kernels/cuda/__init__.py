"""NVIDIA GPUs, on our own Triton kernels. The host's side is here, and the device's in jit/."""
