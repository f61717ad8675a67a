"""Each integer format's matmul, against this machine's limits and against lossless weights.

The matrix is a gate and an up projection of 2,560 by 1,024. Arguments pick formats.
"""

import sys
from dataclasses import replace
from functools import partial

import numpy as np
from measure import Machine, print_table, side_by_side

from splitfire.host import usable_cores
from splitfire.kernels.choice import instruction_set
from splitfire.kernels.cpu.integers import supported_dots
from splitfire.kernels.huge_pages import private_memory
from splitfire.kernels.integers import INTEGER_FORMATS
from splitfire.kernels.shapes import MatrixShape
from support.native import native, random_matrix, rows_of

SHAPE, BATCHES, MEMORY_BYTES = MatrixShape(2560, 1024, gated=True), (1, 16, 512), 400 << 20
KERNELS = native(instruction_set(), usable_cores())


def copies_of(shape):
    """Returns copies of one matrix, in far more memory than any cache holds."""
    encoded = KERNELS.encode([random_matrix(np.random.default_rng(0), shape)[0]], shape)
    memory = private_memory(MEMORY_BYTES // encoded.size * encoded.size).reshape(-1, encoded.size)
    memory[:] = encoded
    return [KERNELS.matrix(copy, shape) for copy in memory]


def matmuls(matrices, count):
    x = rows_of(KERNELS, np.random.default_rng(0).normal(size=(count, SHAPE.inputs)))
    out = rows_of(KERNELS, np.zeros((count, SHAPE.outputs)))
    return KERNELS.capture(lambda: [KERNELS.linear(x, matrix, out) for matrix in matrices])


def main():
    machine, lossless, rows = Machine(KERNELS), copies_of(SHAPE), []
    burn = partial(KERNELS.burn, 20_000, integers=True)
    burn_operations = burn()
    for name in sys.argv[1:] or INTEGER_FORMATS:
        stored, cells = copies_of(replace(SHAPE, integers=INTEGER_FORMATS[name])), []
        for count in BATCHES:
            ours, theirs = (each if count < 100 else each[:12] for each in (stored, lossless))
            times = side_by_side(matmuls(ours, count), matmuls(theirs, count), machine.read if count == 1 else burn)
            ours_s, theirs_s = times[0] / len(ours), times[1] / len(theirs)
            work = (
                ours[0].data.size / machine.read_bytes
                if count == 1
                else 2 * count * SHAPE.rows * SHAPE.inputs / burn_operations
            )
            cells.append(f"{theirs_s / ours_s:.2f}x, {work * times[2] / ours_s:.0%}")
        rows.append([name, *cells])
    print(f"{supported_dots(instruction_set())[0]}, {usable_cores()} threads: {burn() / times[2] / 1e9:.0f} GOP/s\n")
    print_table(["Format", "1 row; of bandwidth", "16 rows; of peak", "512 rows; of peak"], rows)


if __name__ == "__main__":
    main()
