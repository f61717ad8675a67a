"""Fits a worker's context and KV pool to its flags, its model and the machine."""

from splitfire.config import GIB, MIB, WorkerConfig
from splitfire.errors import ConfigError
from splitfire.host import available_memory_bytes
from splitfire.spec.keys import BLOCK_TOKENS, blocks_for
from splitfire.spec.model import ModelSpec

_USUAL_POOL_BYTES = 2 * GIB
_POOLS_SHARE = 0.6  # of what the model leaves, for all of a host's workers: they size themselves at the same time


def context_length(config: WorkerConfig, spec: ModelSpec) -> int:
    if config.max_model_len is not None and config.max_model_len > spec.max_positions:
        raise ConfigError(f"--max-model-len {config.max_model_len} is above the model's limit of {spec.max_positions}")
    return config.max_model_len or spec.max_positions


def pool_pages(config: WorkerConfig, max_model_len: int, page_bytes: int, model_bytes: int) -> int:
    """By default 2 GiB or one whole context, whichever is more, if there is room."""
    available = available_memory_bytes()
    pool_bytes = config.kv_cache_bytes
    if pool_bytes is None:
        wanted = max(_USUAL_POOL_BYTES, blocks_for(max_model_len) * page_bytes)
        # With no weight cache, each worker holds its own copy of the model.
        spare_bytes = available - model_bytes * (1 if config.weight_cache_bytes else config.host_workers)
        pool_bytes = max(min(wanted, int(_POOLS_SHARE * spare_bytes / config.host_workers)), page_bytes)
    if pool_bytes < page_bytes:
        raise ConfigError(
            f"--kv-cache-memory is too small: one block of {BLOCK_TOKENS} tokens takes {page_bytes} bytes"
        )
    if model_bytes + pool_bytes > available:
        raise ConfigError(
            f"too little memory: the model takes {model_bytes // MIB} MiB and the KV pool (--kv-cache-memory)"
            f" {pool_bytes // MIB} MiB, but only {available // MIB} MiB are available"
        )
    return pool_bytes // page_bytes
