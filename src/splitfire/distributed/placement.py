"""Tells whether `torchrun` started this process."""

import os
from dataclasses import dataclass, replace

from splitfire.config import Device, WorkerConfig
from splitfire.devices import require_gpus
from splitfire.errors import ConfigError
from splitfire.host import exit_with_parent

_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True)
class Placement:
    rank: int
    ranks: int
    master_address: str  # rank 0's host
    one_host: bool


def torchrun_placement(config: WorkerConfig) -> Placement | None:
    """Returns this rank's place under torchrun, or None for a worker that starts its own ranks or has only one.

    A process that torchrun started is also made to exit with it.
    """
    if not _under_torchrun(config):
        return None
    layout, (rank, ranks) = config.layout, (_number(name) for name in ("RANK", "WORLD_SIZE"))
    if ranks != layout.ranks:
        raise ConfigError(
            f"torchrun started {ranks} ranks (WORLD_SIZE), but --tensor-parallel-size {layout.tp}"
            f" and --pipeline-parallel-size {layout.pp} make {layout.ranks}"
        )
    if rank >= ranks:
        raise ConfigError(f"RANK is {rank}, but must be below WORLD_SIZE, which is {ranks}")
    if "TORCHELASTIC_RUN_ID" in os.environ:
        exit_with_parent(os.getppid())  # torchrun, when it is killed, would leave its ranks running
    one_host = os.environ.get("LOCAL_WORLD_SIZE") == str(ranks)
    return Placement(rank, ranks, os.environ["MASTER_ADDR"], one_host) if ranks > 1 else None


def with_gpu(config: WorkerConfig) -> WorkerConfig:
    """Returns the config with this rank's GPU: under torchrun its LOCAL_RANK. Otherwise ranks take GPUs in a row."""
    if config.device is not Device.CUDA:
        return config
    if not _under_torchrun(config):
        require_gpus(config.gpu + config.layout.ranks, "the worker")
        return config
    # Without them, it is taken that each rank has been shown only its own GPU.
    gpu, host_ranks = (_number(name) if os.environ.get(name) else 0 for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"))
    require_gpus(max(gpu + 1, host_ranks), "on this host, the worker")
    return replace(config, gpu=gpu)


def _under_torchrun(config: WorkerConfig) -> bool:
    # A worker with a core board is a child of `serve`, whose environment may be any job's.
    return config.core_board_fd is None and all(os.environ.get(name) for name in _VARIABLES)


def _number(name: str) -> int:
    if not os.environ[name].isdecimal():
        raise ConfigError(f"{name} is {os.environ[name]!r}, but must be a whole number")
    return int(os.environ[name])
