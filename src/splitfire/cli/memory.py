"""Each service checks its own memory. Only the launcher can tell that they do not fit together."""

from pathlib import Path

from splitfire import host
from splitfire.cli.sizes import format_size
from splitfire.config import StoreConfig, WeightFormat, WorkerConfig
from splitfire.errors import ConfigError
from splitfire.spec.files import weight_names
from splitfire.spec.manifest import is_packed, read_manifest

_PACKED_SHARE = 12 / 16  # of a bf16 weight's bits, at best


def check_memory(folder: Path, configs: list[WorkerConfig], store: StoreConfig) -> None:
    """Counts the least that the stack can need. A size that was left unset adapts to the free memory."""
    workers, worker = len(configs), configs[0]
    weight_copies = 1 if worker.weight_cache_bytes else workers  # the cache's file is mapped by all
    parts = [
        ("the weights", weight_copies, _least_weight_bytes(folder, worker.weights)),
        ("--kv-cache-memory", workers, worker.kv_cache_bytes or 0),
        ("--kv-store-memory", 1, store.memory_bytes or 0),
    ]
    needed_bytes = sum(count * size_bytes for _, count, size_bytes in parts)
    if needed_bytes > (available_bytes := host.available_memory_bytes()):
        terms = " + ".join(
            f"{f'{count} x ' if count > 1 else ''}{format_size(size_bytes)} for {name}"
            for name, count, size_bytes in parts
            if size_bytes
        )
        raise ConfigError(
            f"too little memory: {format_size(available_bytes)} is available, "
            f"and the stack needs at least {format_size(needed_bytes)} ({terms})"
        )


def _least_weight_bytes(folder: Path, weights: WeightFormat) -> int:
    if is_packed(folder):
        from splitfire.weights.packed_file import PackedFile  # imports numpy, which would delay every start

        dense_bytes = sum(PackedFile(folder, member).header.file_bytes for member in read_manifest(folder).weights)
    else:
        dense_bytes = sum((folder / name).stat().st_size for name in weight_names(folder))
    return int(dense_bytes * _PACKED_SHARE) if weights is WeightFormat.PACKED else dense_bytes
