"""Picks the back end that a worker's settings ask for."""

from splitfire.config import WorkerConfig
from splitfire.host import usable_cores
from splitfire.kernels.interface import Kernels


def open_kernels(config: WorkerConfig) -> Kernels:
    from splitfire.kernels.reference.backend import ReferenceKernels

    return ReferenceKernels(config.threads or usable_cores())
