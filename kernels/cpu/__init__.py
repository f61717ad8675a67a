"""Native vector kernels for CPUs."""
