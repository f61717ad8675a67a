"""All that is settled about a rank's shard before its weights are read, and so all that can be refused early."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from splitfire.config import WorkerConfig
from splitfire.kernels.checks.quick import check_at_start
from splitfire.kernels.choice import device_of, open_kernels
from splitfire.kernels.interface import Kernels
from splitfire.kv.spec import pages_for
from splitfire.loading.checkpoint import Checkpoint, open_checkpoint
from splitfire.loading.loader import Weights, load_weights, match_weights
from splitfire.loading.source import resolve_model
from splitfire.models.families import read_spec
from splitfire.models.shard import Shard, cache_groups
from splitfire.models.weights import Weight
from splitfire.planning.draft import DraftSize, size_draft
from splitfire.planning.memory import StepLimits, context_length, shard_memory, weight_bytes
from splitfire.planning.sizing import GpuNeeds, PoolNeeds, gpu_pool_pages, pool_pages
from splitfire.planning.stages import cut_model

if TYPE_CHECKING:
    from splitfire.kernels.cuda.device import TorchDevice


@dataclass(frozen=True)
class Fit:
    config: WorkerConfig
    shard: Shard
    kernels: Kernels
    device: "TorchDevice | None"  # of the Triton kernels
    checkpoint: Checkpoint
    wanted: list[Weight]
    limits: StepLimits
    workspace_bytes: int
    pages: tuple[int, ...]  # of each pool: as many as this host has room for; on a GPU, until that is measured
    gpu_needs: GpuNeeds
    weight_cache_bytes: int
    draft: DraftSize | None  # of a draft model, which is counted with the model and loaded after it

    def load_weights(self) -> Weights:
        return load_weights(self.checkpoint, self.wanted, self.kernels, self.weight_cache_bytes)

    @property
    def least_pages(self) -> tuple[int, ...]:
        return (self.gpu_needs.least_pages,)

    def measure_pages(self, loaded_pages: Sequence[int]) -> tuple[int, ...]:
        """Once the model is loaded and has run, with a pool of this size."""
        if not (memory := self.device and self.device.memory()):
            return self.pages
        loaded_bytes = self.gpu_needs.model_bytes + loaded_pages[0] * self.gpu_needs.own_page_bytes
        loaded_bytes -= self.draft.total_bytes if self.draft else 0
        return (gpu_pool_pages(self.config, self.gpu_needs, memory, loaded_bytes),)

    def for_draft(self) -> "Fit":
        """On the same kernels, and so the same threads and device."""
        assert self.draft and self.config.draft_model
        draft, checkpoint = self.draft, open_checkpoint(resolve_model(self.config.draft_model))
        return replace(
            self,
            shard=draft.shard,
            checkpoint=checkpoint,
            wanted=match_weights(checkpoint, draft.shard),
            limits=draft.limits,
            workspace_bytes=draft.memory.workspace_bytes,
            pages=(draft.pages,),
            gpu_needs=replace(self.gpu_needs, least_pages=draft.pages),
            draft=None,
        )


def fit_shard(config: WorkerConfig, max_batch_tokens: int, rank: int = 0, host_ranks: Sequence[int] = (0,)) -> Fit:
    folder = resolve_model(config.model, config.revision)
    spec, checkpoint = read_spec(folder), open_checkpoint(folder)
    shards, groups = cut_model(spec, config.shape), cache_groups(spec)
    wanted, kernels = match_weights(checkpoint, shards[rank]), open_kernels(config)
    limits = StepLimits.within(max_batch_tokens, config.max_outputs, context_length(config, spec))
    storage = kernels.storage
    memory = {each: shard_memory(shards[each], storage, limits) for each in host_ranks}
    # Its own weights are known exactly, and its neighbours' as well as config.json tells.
    own_bytes = weight_bytes(wanted, storage) + memory[rank].workspace_bytes
    draft = None if rank else size_draft(config, limits.context_tokens, storage)
    own_bytes += draft.total_bytes if draft else 0
    needs = PoolNeeds(
        least_pages=pages_for(groups, 1)[0],
        context_pages=pages_for(groups, limits.context_tokens)[0],
        page_bytes=sum(storage.page_bytes(shard.kv) for shard in shards),
        host_page_bytes=sum(each.page_bytes for each in memory.values()),
        host_model_bytes=own_bytes + sum(memory[other].fixed_bytes for other in host_ranks if other != rank),
    )
    device, gpu_needs = device_of(config), GpuNeeds.of(shards, rank, storage, own_bytes)
    cache_bytes, workspace_bytes = config.weight_cache_bytes, memory[rank].workspace_bytes
    if gpu_memory := device and device.memory():
        pages = gpu_pool_pages(config, gpu_needs, gpu_memory)
        # A GPU's entry is read only once, so ranks that would evict each other's gain nothing by writing theirs.
        cache_bytes *= sum(each.weight_bytes for each in memory.values()) <= cache_bytes
    else:
        pages = pool_pages(config, needs)
    if gpu_memory or not device:  # Triton's interpreter is the same on every machine, and slow
        check_at_start(config, kernels)
    return Fit(
        config,
        shards[rank],
        kernels,
        device,
        checkpoint,
        wanted,
        limits,
        workspace_bytes,
        (pages,),
        gpu_needs,
        cache_bytes,
        draft,
    )
