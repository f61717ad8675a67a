"""The memory that a draft model takes, all of it on a decode worker's first rank."""

from dataclasses import dataclass

from splitfire.config import GIB, MIB, WorkerConfig
from splitfire.errors import ConfigError
from splitfire.kernels.formats import Storage
from splitfire.loading.source import resolve_model
from splitfire.models.families import read_spec
from splitfire.models.shard import Shard, cache_groups
from splitfire.planning.memory import ShardMemory, StepLimits, shard_memory
from splitfire.planning.pools import Pages, Pools

DRAFT_SEQUENCES = 64  # sequences in one of its steps
DRAFT_STEP_TOKENS = 2 * DRAFT_SEQUENCES
_USUAL_POOL_BYTES, _LARGEST_POOL_BYTES = 512 * MIB, 2 * GIB


@dataclass(frozen=True)
class DraftSize:
    shard: Shard
    limits: StepLimits
    memory: ShardMemory
    pools: Pools
    pages: Pages

    @property
    def total_bytes(self) -> int:
        return self.memory.fixed_bytes + self.pools.total_bytes(self.pages)


def size_draft(config: WorkerConfig, context_tokens: int, storage: Storage) -> DraftSize | None:
    """Sizes the draft model, if any. Its pools hold a whole context, but never take more than `--kv-cache-memory`."""
    if not config.draft_model:
        return None
    spec = read_spec(resolve_model(config.draft_model, weights=False))
    if any(group.is_recurrent for group in cache_groups(spec)):
        raise ConfigError(
            f"the draft model {config.draft_model} ({spec.family}) has recurrent layers, whose state cannot be rolled"
            " back after a rejected draft token: choose one that has only attention layers"
        )
    shard = Shard.whole(spec)
    limits = StepLimits(DRAFT_STEP_TOKENS, DRAFT_SEQUENCES, min(context_tokens, spec.max_positions))
    pools = Pools.of([shard], storage, limits.context_tokens, DRAFT_SEQUENCES)
    most_bytes = min(config.kv_cache_bytes or _LARGEST_POOL_BYTES, _LARGEST_POOL_BYTES)
    pages = pools.divide(min(max(_USUAL_POOL_BYTES, pools.context_bytes), most_bytes))
    return DraftSize(shard, limits, shard_memory(shard, storage, limits), pools, pages)
