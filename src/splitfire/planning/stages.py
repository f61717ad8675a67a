"""Cuts a model into shards. A pipeline is as fast as its slowest stage, so its layers are divided by cost."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise

from splitfire.config import KvCacheDtype, ParallelLayout
from splitfire.kernels.formats import Storage
from splitfire.models.shard import Shard, list_weights
from splitfire.models.spec import ModelSpec
from splitfire.planning.memory import weight_bytes
from splitfire.planning.sharding import check_layout, stage_starts

_STEP_ROWS = 32  # in a usual decode step, whose time is the bytes that it reads
_SAME_TIME = 1.02  # within this, memory decides

StageCost = Callable[[int, int], float]  # of the layers from one index up to another


@dataclass(frozen=True)
class Costs:
    """Bytes, summed over the layers before each index, and those of the ends."""

    read_before: tuple[float, ...]
    held_before: tuple[int, ...]
    embedding: int  # held, but a step reads only a few rows
    head: int
    tied: bool

    def time(self, start: int, end: int) -> float:
        return self.read_before[end] - self.read_before[start] + (self.head if self._is_last(end) else 0)

    def memory(self, start: int, end: int) -> float:
        has_head = self._is_last(end) and not (self.tied and start == 0)
        return self.held_before[end] - self.held_before[start] + self.embedding * (start == 0) + self.head * has_head

    def _is_last(self, end: int) -> bool:
        return end == len(self.held_before) - 1


def cut_model(spec: ModelSpec, layout: ParallelLayout, kv_dtype: KvCacheDtype = KvCacheDtype.AUTO) -> list[Shard]:
    """Returns each rank's shard. Raises ConfigError for a parallel layout that the model cannot take."""
    check_layout(spec, layout)
    stages = _stages(spec, layout.pp) if layout.pp > 1 else (range(len(spec.layers)),)
    return [Shard(spec, layout, rank, stages[rank // layout.tp], kv_dtype) for rank in range(layout.ranks)]


@cache
def model_costs(spec: ModelSpec) -> Costs:
    """Counts packed weights, whatever a worker holds, so that a parallel layout always has the same stages."""
    read, held, ends = [0.0] * len(spec.layers), [0] * len(spec.layers), {}
    for weight in list_weights(Shard.whole(spec)):
        size_bytes = weight_bytes([weight], Storage())
        if weight.layer is None:
            ends[weight.name] = size_bytes
            continue
        # Of experts, a step reads those that at least one row chooses.
        share = 1 - (1 - weight.top_k / len(weight.members)) ** _STEP_ROWS if weight.top_k else 1.0
        read[weight.layer] += 0 if weight.is_table else share * size_bytes
        held[weight.layer] += size_bytes
    sums = tuple(accumulate(read, initial=0.0)), tuple(accumulate(held, initial=0))
    return Costs(*sums, ends["embedding"], ends.get("head", ends["embedding"]), spec.tied_head)


@cache
def _stages(spec: ModelSpec, count: int) -> tuple[range, ...]:
    """Returns the cut that minimises the slowest stage's time, then the fullest one's memory, then unevenness."""
    costs, bounds = model_costs(spec), [*stage_starts(spec), len(spec.layers)]
    slowest, _ = _cheapest(bounds, count, costs.time, max)

    def memory(start: int, end: int) -> float:
        return costs.memory(start, end) if costs.time(start, end) <= slowest * _SAME_TIME else math.inf

    fullest, _ = _cheapest(bounds, count, memory, max)

    def unevenness(start: int, end: int) -> float:
        return costs.time(start, end) ** 2 if memory(start, end) <= fullest else math.inf

    _, ends = _cheapest(bounds, count, unevenness, operator.add)
    return tuple(range(start, end) for start, end in pairwise(ends))


def _cheapest(
    bounds: list[int], count: int, cost: StageCost, combine: Callable[[float, float], float]
) -> tuple[float, tuple[int, ...]]:
    """Returns the least combined cost of `count` stages, and their boundaries, which are among `bounds`."""
    best: dict[int, tuple[float, tuple[int, ...]]] = {0: (0.0, (0,))}  # by the layers that are placed
    for stage in range(1, count + 1):
        best = {
            end: min(
                (combine(total, cost(start, end)), (*ends, end)) for start, (total, ends) in best.items() if start < end
            )
            for end in bounds[stage : len(bounds) - (count - stage)]
        }
    return best[bounds[-1]]
