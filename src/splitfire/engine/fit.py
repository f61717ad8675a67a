"""Settles a rank's shard, kernels and memory before its weights are read, so that a bad start is refused early."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import structlog

from splitfire.config import WorkerConfig
from splitfire.devices import find_gpus
from splitfire.kernels.checks.cases import Check, ModelMatrix, model_checks
from splitfire.kernels.checks.quick import check_at_start
from splitfire.kernels.choice import device_of, open_kernels
from splitfire.kernels.interface import Kernels
from splitfire.kv.spec import KvShape
from splitfire.loading.checkpoint import Checkpoint, open_checkpoint
from splitfire.loading.encoder import with_stored_tower
from splitfire.loading.loader import Weights, load_weights
from splitfire.loading.matching import match_weights
from splitfire.loading.source import resolve_model
from splitfire.loading.tensor_file import numpy_dtype
from splitfire.loading.weight_cache import default_limit_bytes
from splitfire.models.lora_targets import adapter_bytes
from splitfire.models.served import read_served_spec
from splitfire.models.shard import Shard
from splitfire.models.weights import Weight
from splitfire.planning.draft import DraftSize, size_draft
from splitfire.planning.memory import StepLimits, context_length, shard_memory, tower_memory, weight_bytes
from splitfire.planning.pools import Pages, Pools, gpu_pages, host_pages
from splitfire.planning.sharding import worker_layout
from splitfire.planning.stages import cut_model
from splitfire.sizes import format_size

if TYPE_CHECKING:
    from splitfire.kernels.cuda.device import TorchDevice


@dataclass(frozen=True)
class Fit:
    """A shard that is known to match its checkpoint and to fit its device."""

    config: WorkerConfig
    shard: Shard
    kernels: Kernels
    device: "TorchDevice | None"  # of the Triton kernels
    checkpoint: Checkpoint
    wanted: list[Weight]
    limits: StepLimits
    workspace_bytes: int
    pages: Pages  # of each pool: as many as this host has room for; on a GPU, until that is measured
    least_pages: Pages  # to start with on a GPU, before its free memory is measured
    worker_pools: Pools  # over all of the worker's ranks
    own_pools: Pools
    model_bytes: int  # this rank's weights and workspace, and its draft model
    weight_cache_bytes: int | None
    draft: DraftSize | None  # of a draft model, which is counted with the model and loaded after it

    def load_weights(self) -> Weights:
        return load_weights(self.checkpoint, self.wanted, self.kernels, self.weight_cache_bytes, self.device)

    def measure_pages(self, loaded_pages: Sequence[int]) -> Pages:
        """Returns the pages that the GPU has room for, once the model has run with pools of this size."""
        if not (memory := self.device and self.device.memory()):
            return self.pages
        loaded_bytes = self.model_bytes + self.own_pools.total_bytes(tuple(loaded_pages))
        loaded_bytes -= self.draft.total_bytes if self.draft else 0
        return gpu_pages(self.config, self.worker_pools, self.own_pools, self.model_bytes, memory, loaded_bytes)

    def for_draft(self) -> "Fit":
        """Returns the draft model's fit: on the same kernels, and so the same threads and device."""
        assert self.draft and self.config.draft_model
        draft, checkpoint = self.draft, open_checkpoint(resolve_model(self.config.draft_model))
        return replace(
            self,
            shard=draft.shard,
            checkpoint=checkpoint,
            wanted=match_weights(checkpoint, draft.shard),
            limits=draft.limits,
            workspace_bytes=draft.memory.workspace_bytes,
            pages=draft.pages,
            least_pages=draft.pages,
            draft=None,
        )


def gpu_cache_bytes(config: WorkerConfig, host_weight_bytes: int) -> int:
    """Returns the weight cache's limit for a rank on a GPU, or 0 if the weights of the host's ranks would not all fit.

    An entry is read only once, so ranks that would evict each other's gain nothing by writing theirs.
    """
    limit_bytes = config.weight_cache_bytes
    if limit_bytes is None:
        limit_bytes = default_limit_bytes(sum(gpu.memory_bytes for gpu in find_gpus().gpus))
    if 0 < limit_bytes < host_weight_bytes:
        structlog.get_logger().warning(
            "every start will pack the weights again, since the weight cache is too small for them:"
            " put SPLITFIRE_CACHE_DIR on a larger disk, or raise --weight-cache-size",
            weights=format_size(host_weight_bytes),
            limit=format_size(limit_bytes),
        )
        return 0
    return limit_bytes


def _own_checks(weights: Sequence[Weight], shard: Shard) -> list[Check]:
    multiplied = (each for each in weights if not each.is_table)
    matrices = (ModelMatrix(each.matrix, numpy_dtype(each.dtype), each.top_k > 0) for each in multiplied if each.matrix)
    return model_checks(matrices, (each for each in shard.page_shapes if isinstance(each, KvShape) and each.layers))


def fit_shard(config: WorkerConfig, max_batch_tokens: int, rank: int = 0, host_ranks: Sequence[int] = (0,)) -> Fit:
    folder = resolve_model(config.model, config.revision)
    spec = read_served_spec(folder, config.quantisation, config.language_model_only)
    spec = with_stored_tower(checkpoint := open_checkpoint(folder), spec)
    shards = cut_model(spec, worker_layout(spec, config), config.kv_cache_dtype)
    wanted, kernels = match_weights(checkpoint, shards[rank]), open_kernels(config)
    limits = StepLimits.within(max_batch_tokens, config.max_outputs, context_length(config, spec), config.lora)
    storage = kernels.storage
    memory = {each: shard_memory(shards[each], storage, limits) for each in host_ranks}
    # Its own weights are known exactly, and its neighbours' as well as config.json tells.
    own_bytes = weight_bytes(wanted, storage) + memory[rank].workspace_bytes
    own_bytes += tower_memory(shards[rank], storage).weight_bytes
    own_bytes += config.lora.count * adapter_bytes(shards[rank], config.lora)
    draft = None if rank else size_draft(config, limits.context_tokens, storage)
    own_bytes += draft.total_bytes if draft else 0
    worker, here, own = (
        Pools.of(some, storage, limits.context_tokens, config.max_num_seqs)
        for some in (shards, [shards[each] for each in host_ranks], [shards[rank]])
    )
    device = device_of(config)
    cache_bytes, workspace_bytes = config.weight_cache_bytes, memory[rank].workspace_bytes
    if gpu_memory := device and device.memory():
        pages = gpu_pages(config, worker, own, own_bytes, gpu_memory)
        cache_bytes = gpu_cache_bytes(config, sum(each.weight_bytes for each in memory.values()))
    else:
        others_bytes = sum(memory[other].fixed_bytes for other in host_ranks if other != rank)
        pages = host_pages(config, worker, here, own_bytes + others_bytes)
    if gpu_memory or not device:  # Triton's interpreter is the same on every machine, and slow
        check_at_start(config, kernels, spec.vision is not None, _own_checks(wanted, shards[rank]) if device else ())
    return Fit(
        config,
        shards[rank],
        kernels,
        device,
        checkpoint,
        wanted,
        limits,
        workspace_bytes,
        pages,
        own.least_pages,
        worker,
        own,
        own_bytes,
        cache_bytes,
        draft,
    )
