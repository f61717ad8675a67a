"""Fits a worker's KV pool to its flags, its model and the machine."""

from dataclasses import dataclass

from splitfire.config import GIB, MIB, WorkerConfig
from splitfire.errors import ConfigError
from splitfire.host import available_memory_bytes
from splitfire.spec.keys import BLOCK_TOKENS

_USUAL_POOL_BYTES = 2 * GIB
_POOLS_SHARE = 0.6  # of what the model leaves, for all of a host's workers: they size themselves at the same time


@dataclass(frozen=True)
class PoolNeeds:
    least_pages: int
    context_pages: int
    page_bytes: int  # over all of the worker's ranks
    host_page_bytes: int  # over those on this host
    host_model_bytes: int  # their weights and workspaces


def pool_pages(config: WorkerConfig, needs: PoolNeeds) -> int:
    """By default 2 GiB or one whole context, whichever is more, if there is room."""
    available, model_bytes = available_memory_bytes(), needs.host_model_bytes
    if config.kv_cache_bytes is None:
        wanted = max(_USUAL_POOL_BYTES // needs.page_bytes, needs.context_pages)
        # With no weight cache, each worker holds its own copy of the model.
        spare_bytes = available - model_bytes * (1 if config.weight_cache_bytes else config.host_workers)
        room = int(_POOLS_SHARE * spare_bytes / config.host_workers) // needs.host_page_bytes
        pages = max(min(wanted, room), needs.least_pages)
    elif (pages := config.kv_cache_bytes // needs.page_bytes) < needs.least_pages:
        least_bytes = needs.least_pages * needs.page_bytes
        raise ConfigError(
            f"--kv-cache-memory is too small: one block of {BLOCK_TOKENS} tokens takes {least_bytes} bytes"
        )
    if model_bytes + (pool_bytes := pages * needs.host_page_bytes) > available:
        raise ConfigError(
            f"too little memory: the model takes {model_bytes // MIB} MiB and the KV pool (--kv-cache-memory)"
            f" {pool_bytes // MIB} MiB, but only {available // MIB} MiB are available"
        )
    return pages
