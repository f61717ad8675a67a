"""All that is settled about a rank's shard before its weights are read, and so all that can be refused early."""

from collections.abc import Sequence
from dataclasses import dataclass

from splitfire.config import WorkerConfig
from splitfire.engine.sizing import PoolNeeds, pool_pages
from splitfire.kernels.choice import open_kernels
from splitfire.kernels.interface import Kernels
from splitfire.spec.families import read_spec
from splitfire.spec.kv_groups import kv_groups, pages_for
from splitfire.spec.memory import StepLimits, context_length, shard_memory, weight_bytes
from splitfire.spec.shards import Shard
from splitfire.spec.slices import Weight
from splitfire.spec.source import resolve_model
from splitfire.spec.stages import cut_model
from splitfire.weights.checkpoint import Checkpoint, open_checkpoint
from splitfire.weights.loader import Weights, load_weights, match_weights


@dataclass(frozen=True)
class Fit:
    shard: Shard
    kernels: Kernels
    checkpoint: Checkpoint
    wanted: list[Weight]
    limits: StepLimits
    workspace_bytes: int
    pages: int  # as many as this host has room for
    weight_cache_bytes: int

    def load_weights(self) -> Weights:
        return load_weights(self.checkpoint, self.wanted, self.kernels, self.weight_cache_bytes)


def fit_shard(config: WorkerConfig, max_batch_tokens: int, rank: int = 0, host_ranks: Sequence[int] = (0,)) -> Fit:
    folder = resolve_model(config.model, config.revision)
    spec, checkpoint = read_spec(folder), open_checkpoint(folder)
    shards, groups = cut_model(spec, config.shape), kv_groups(spec)
    wanted, kernels = match_weights(checkpoint, shards[rank]), open_kernels(config)
    limits = StepLimits.within(max_batch_tokens, config.max_num_seqs, context_length(config, spec))
    storage = kernels.storage
    memory = {each: shard_memory(shards[each], storage, limits) for each in host_ranks}
    # Its own weights are known exactly, and its neighbours' as well as config.json tells.
    own_bytes = weight_bytes(wanted, storage) + memory[rank].workspace_bytes
    needs = PoolNeeds(
        least_pages=pages_for(groups, 1),
        context_pages=pages_for(groups, limits.context_tokens),
        page_bytes=sum(storage.page_bytes(shard.kv) for shard in shards),
        host_page_bytes=sum(each.page_bytes for each in memory.values()),
        host_model_bytes=own_bytes + sum(memory[other].fixed_bytes for other in host_ranks if other != rank),
    )
    pages, workspace_bytes = pool_pages(config, needs), memory[rank].workspace_bytes
    return Fit(shards[rank], kernels, checkpoint, wanted, limits, workspace_bytes, pages, config.weight_cache_bytes)
