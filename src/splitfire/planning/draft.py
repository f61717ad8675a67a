"""The memory that a draft model takes, all of it on a decode worker's first rank."""

from dataclasses import dataclass

from splitfire.config import GIB, MIB, WorkerConfig
from splitfire.kernels.formats import Storage
from splitfire.kv.spec import pages_for
from splitfire.loading.source import resolve_model
from splitfire.models.families import read_spec
from splitfire.models.shard import Shard, cache_groups
from splitfire.planning.memory import ShardMemory, StepLimits, shard_memory

DRAFT_STREAMS = 64  # in one of its steps
DRAFT_STEP_TOKENS = 2 * DRAFT_STREAMS
_USUAL_POOL_BYTES, _LARGEST_POOL_BYTES = 512 * MIB, 2 * GIB


@dataclass(frozen=True)
class DraftSize:
    shard: Shard
    limits: StepLimits
    memory: ShardMemory
    pages: int

    @property
    def total_bytes(self) -> int:
        return self.memory.fixed_bytes + self.pages * self.memory.page_bytes


def size_draft(config: WorkerConfig, context_tokens: int, storage: Storage) -> DraftSize | None:
    """None without a draft model. Its pool holds a whole context, but is never larger than `--kv-cache-memory`."""
    if not config.draft_model:
        return None
    spec = read_spec(resolve_model(config.draft_model, weights=False))
    shard, groups = Shard.whole(spec), cache_groups(spec)
    limits = StepLimits(DRAFT_STEP_TOKENS, DRAFT_STREAMS, min(context_tokens, spec.max_positions))
    memory = shard_memory(shard, storage, limits)
    wanted = max(_USUAL_POOL_BYTES // memory.page_bytes, pages_for(groups, limits.context_tokens)[0])
    most = min(config.kv_cache_bytes or _LARGEST_POOL_BYTES, _LARGEST_POOL_BYTES) // memory.page_bytes
    return DraftSize(shard, limits, memory, max(min(wanted, most), pages_for(groups, 1)[0]))
