"""Picks the back end that a worker's settings ask for."""

import os

import structlog

from splitfire.config import KernelChoice, WeightFormat, WorkerConfig
from splitfire.errors import ConfigError
from splitfire.host import usable_cores
from splitfire.kernels.cpu import abi
from splitfire.kernels.cpu.backend import NativeKernels
from splitfire.kernels.interface import Kernels

ISA_VARIABLE = "SPLITFIRE_CPU_ISA"


def open_kernels(config: WorkerConfig) -> Kernels:
    threads = config.threads or usable_cores()
    if config.kernels != KernelChoice.REFERENCE:
        try:
            isa = instruction_set()
        except OSError as error:
            problem = f"the native kernels are missing: install a C++ compiler, then reinstall Splitfire ({error})"
            if config.kernels == KernelChoice.NATIVE:
                raise ConfigError(problem) from error
            structlog.get_logger().warning(f"SERVING ON THE SLOW REFERENCE BACK END, since {problem}")
        else:
            packed = config.weights == WeightFormat.PACKED
            return NativeKernels(isa, threads, packed, config.core_board_fd, config.core_board_seat)
    from splitfire.kernels.reference.backend import ReferenceKernels  # torch takes a second to import

    return ReferenceKernels(threads)


def instruction_set() -> str:
    """The best that the processor has, unless the environment asks for another."""
    supported = abi.supported_instruction_sets()
    wanted = os.environ.get(ISA_VARIABLE, "").strip().lower() or supported[0]
    if wanted not in supported:
        raise ConfigError(f"{ISA_VARIABLE} is {wanted!r}, but this processor runs only {', '.join(supported)}")
    return wanted
