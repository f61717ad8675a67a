"""The native back end on each instruction set that this processor has, and buffers for any back end."""

import numpy as np
import pytest

from splitfire.kernels.batch import Batch, Rows
from splitfire.kernels.cpu import abi
from splitfire.kernels.cpu.backend import NativeKernels

BEST = abi.supported_instruction_sets()[0]
each_isa = pytest.mark.parametrize("isa", abi.supported_instruction_sets())
each_back_end = pytest.mark.parametrize("back_end", ["reference", *abi.supported_instruction_sets()])


def native(isa=BEST, threads=2, packed=True, board_fd=None):
    return NativeKernels(isa, threads, packed, board_fd)


def open_back_end(name):
    from splitfire.kernels.reference.backend import ReferenceKernels  # it imports torch

    return ReferenceKernels(1) if name == "reference" else native(name)


def rows_of(kernels, values):
    """A buffer of one head that holds these [row, column] values."""
    batch = Batch(len(values), 1, 1, 1)
    batch.tokens.count[0] = len(values)
    rows = Rows(kernels.zeros(*values.shape), batch.tokens)
    rows.data[:, 0] = kernels.constant(np.asarray(values, np.float32))
    return rows
