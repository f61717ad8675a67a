"""The native back end on each instruction set that this processor has."""

import pytest

from splitfire.kernels.cpu import abi
from splitfire.kernels.cpu.backend import NativeKernels

BEST = abi.supported_instruction_sets()[0]
each_isa = pytest.mark.parametrize("isa", abi.supported_instruction_sets())


def native(isa=BEST, threads=2, packed=True):
    return NativeKernels(isa, threads, packed)
