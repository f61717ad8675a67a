"""Fits a worker's KV pool to its flags, its model and the machine."""

from dataclasses import dataclass

from splitfire.config import GIB, MIB, WorkerConfig
from splitfire.errors import ConfigError
from splitfire.host import available_memory_bytes
from splitfire.kv.keys import BLOCK_TOKENS
from splitfire.planning.memory import RUNTIME_BYTES, GpuMemory

_USUAL_POOL_BYTES = 2 * GIB
_POOLS_SHARE = 0.6  # of what the model leaves, for all of a host's workers: they size themselves at the same time
_KEPT_FREE = 0.05  # of a GPU, unless --gpu-memory-utilization asks for even that


@dataclass(frozen=True)
class PoolNeeds:
    least_pages: int
    context_pages: int
    page_bytes: int  # over all of the worker's ranks
    host_page_bytes: int  # over those on this host
    host_model_bytes: int  # their weights and workspaces


@dataclass(frozen=True)
class GpuNeeds:
    least_pages: int
    page_bytes: int  # over all of the worker's ranks
    own_page_bytes: int
    model_bytes: int  # this rank's weights and workspace


def pool_pages(config: WorkerConfig, needs: PoolNeeds) -> int:
    """By default 2 GiB or one whole context, whichever is more, if there is room."""
    available, model_bytes = available_memory_bytes(), needs.host_model_bytes
    if config.kv_cache_bytes is None:
        wanted = max(_USUAL_POOL_BYTES // needs.page_bytes, needs.context_pages)
        # With no weight cache, each worker holds its own copy of the model.
        spare_bytes = available - model_bytes * (1 if config.weight_cache_bytes else config.host_workers)
        room = int(_POOLS_SHARE * spare_bytes / config.host_workers) // needs.host_page_bytes
        pages = max(min(wanted, room), needs.least_pages)
    else:
        pages = _pages_in(config.kv_cache_bytes, needs)
    if model_bytes + (pool_bytes := pages * needs.host_page_bytes) > available:
        raise ConfigError(
            f"too little memory: the model takes {model_bytes // MIB} MiB and the KV pool (--kv-cache-memory)"
            f" {pool_bytes // MIB} MiB, but only {available // MIB} MiB are available"
        )
    return pages


def gpu_pool_pages(config: WorkerConfig, needs: GpuNeeds, memory: GpuMemory, loaded_bytes: int = 0) -> int:
    """By default all that is left. `loaded_bytes` of the model and the pool are in the GPU already.

    The share is this process's own, so that two workers can each take half while both are loading. The driver does not
    tell whose memory is whose, so on a GPU that others use, our context's part is the estimate.
    """
    share, total_bytes = config.gpu_memory_utilization, memory.total_bytes
    own_bytes = min(total_bytes - memory.free_bytes, memory.tensor_bytes + RUNTIME_BYTES)
    spare_bytes = min(share * total_bytes - own_bytes, memory.free_bytes - min(1 - share, _KEPT_FREE) * total_bytes)
    room_bytes = max(int(spare_bytes) + loaded_bytes, 0)
    most = (room_bytes - needs.model_bytes) // needs.own_page_bytes
    pages = max(most, needs.least_pages) if config.kv_cache_bytes is None else _pages_in(config.kv_cache_bytes, needs)
    if pages > most:
        pool = "the smallest KV pool" if config.kv_cache_bytes is None else "its part of --kv-cache-memory"
        raise ConfigError(
            f"GPU {memory.gpu} has too little memory: the model takes {needs.model_bytes // MIB} MiB and {pool}"
            f" {-(-pages * needs.own_page_bytes // MIB)} MiB, but --gpu-memory-utilization {share:g} leaves"
            f" {room_bytes // MIB} MiB (of {total_bytes // MIB} MiB, with {(memory.free_bytes + loaded_bytes) // MIB}"
            " MiB free). `splitfire plan` shows what fits"
        )
    return pages


def _pages_in(pool_bytes: int, needs: PoolNeeds | GpuNeeds) -> int:
    if pool_bytes < (least_bytes := needs.least_pages * needs.page_bytes):
        raise ConfigError(
            f"--kv-cache-memory is too small: one block of {BLOCK_TOKENS} tokens takes {least_bytes} bytes"
        )
    return pool_bytes // needs.page_bytes
