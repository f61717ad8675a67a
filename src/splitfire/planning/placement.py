"""Every way to put a model on some GPUs, and which is best."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from splitfire.config import Shape, WeightFormat, WorkerConfig
from splitfire.engine.policy import DECODE, PREFILL
from splitfire.kernels.formats import Backend, Storage
from splitfire.kv.keys import BLOCK_TOKENS
from splitfire.kv.spec import capacity_tokens, pages_for
from splitfire.models.shard import Shard, cache_groups
from splitfire.models.spec import ModelSpec
from splitfire.planning.memory import ShardMemory, StepLimits, shard_memory, workspace_parts
from splitfire.planning.sharding import shape_fault
from splitfire.planning.stages import cut_model

LEAST_CONTEXT = 2048  # with less room than this, a model does not count as fitting
_CONTEXT_UNIT = 1024
_NEARLY = 0.9


@dataclass(frozen=True)
class Placement:
    """One worker of a shape. `workers` of them fill the GPUs."""

    shards: tuple[Shard, ...]
    ranks: tuple[ShardMemory, ...]
    workers: int
    budget_bytes: int  # of each GPU, for all but the runtime
    context_tokens: int

    @property
    def shape(self) -> Shape:
        return self.shards[0].shape

    @cached_property
    def pages(self) -> int:
        return max(min((self.budget_bytes - rank.fixed_bytes) // rank.page_bytes for rank in self.ranks), 0)

    @property
    def kv_bytes(self) -> int:
        return self.pages * sum(rank.page_bytes for rank in self.ranks)

    @property
    def kv_tokens(self) -> int:
        """In one sequence, whose layers with a window free their old blocks."""
        return capacity_tokens(cache_groups(self.shards[0].spec), [self.pages], self.context_tokens)

    @property
    def short_kv_tokens(self) -> int:
        """In many sequences, each too short to free any."""
        return self.pages // len(self.shards[0].group_layers) * BLOCK_TOKENS

    @property
    def needed_bytes(self) -> int:
        """On the fullest GPU, with the KV of one whole context."""
        pages = pages_for(cache_groups(self.shards[0].spec), self.context_tokens)[0]
        return max(rank.fixed_bytes + pages * rank.page_bytes for rank in self.ranks)

    @property
    def fits(self) -> bool:
        return self.needed_bytes <= self.budget_bytes

    @property
    def prefill_workers(self) -> int:
        return self.workers // 2


def placements(spec: ModelSpec, config: WorkerConfig, gpus: int, budget_bytes: int) -> list[Placement]:
    """Smallest workers first. Without `max_model_len`, each has the longest context that it has room for."""
    return [
        _place(cut_model(spec, shape), config, gpus // shape.ranks, budget_bytes)
        for shape in _shapes(gpus)
        if not shape_fault(spec, shape)
    ]


def best_placement(candidates: list[Placement]) -> Placement:
    """The first whose context is whole, or else nearly the longest. If none fits, the one that comes closest."""
    fitting = [each for each in candidates if each.fits]
    if not fitting:
        return min(candidates, key=lambda each: each.needed_bytes)
    longest = max(each.context_tokens for each in fitting)
    wanted = longest if longest == fitting[0].shards[0].spec.max_positions else _NEARLY * longest
    return next(each for each in fitting if each.context_tokens >= wanted)


def _shapes(gpus: int) -> Iterator[Shape]:
    for ranks in _divisors(gpus):
        for pp in _divisors(ranks):
            yield Shape(ranks // pp, pp)
            if ranks > pp:
                yield Shape(ranks // pp, pp, expert_parallel=True)


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def _place(shards: list[Shard], config: WorkerConfig, workers: int, budget_bytes: int) -> Placement:
    storage, limit = Storage(Backend.GPU, config.weights is WeightFormat.PACKED), shards[0].spec.max_positions
    # A prefill worker takes the larger steps, so what fits it fits decode.
    policy = (PREFILL if workers > 1 else DECODE).with_step_tokens(config.max_num_batched_tokens)
    limits = StepLimits.within(
        policy.step_tokens, config.max_num_seqs, config.max_model_len or min(LEAST_CONTEXT, limit)
    )
    ranks = tuple(shard_memory(shard, storage, limits) for shard in shards)
    least = Placement(tuple(shards), ranks, workers, budget_bytes, limits.context_tokens)
    if config.max_model_len or not least.fits:
        return least

    def with_context(tokens: int) -> Placement:
        tokens = limit if tokens >= limit else max(tokens - tokens % _CONTEXT_UNIT, least.context_tokens)
        longer = replace(limits, context_tokens=tokens)
        workspaces = (sum(workspace_parts(shard, storage, longer).values()) for shard in shards)
        grown = tuple(replace(rank, workspace_bytes=size) for rank, size in zip(ranks, workspaces, strict=True))
        return replace(least, ranks=grown, context_tokens=tokens)

    # Tables by position grow with the context, and take their room from the KV.
    hopeful = with_context(replace(least, context_tokens=limit).kv_tokens)
    return hopeful if hopeful.fits else with_context(hopeful.kv_tokens)
