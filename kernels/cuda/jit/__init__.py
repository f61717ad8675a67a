"""The code that runs on the device. Triton reads annotations as its own, so mypy leaves these files alone.

Rows come as an address, a row's stride and a head's stride. `count` is the address of the number of live rows:
grids cover a bucket of rows, and the others are neither read nor written.
"""
