"""One interface of operations, and the back ends that implement it."""
