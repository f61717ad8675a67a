"""Cuts a model into the shards of a shape."""

from splitfire.config import Shape
from splitfire.spec.model import ModelSpec
from splitfire.spec.shards import Shard


def cut_model(spec: ModelSpec, shape: Shape) -> list[Shard]:
    """One for each rank."""
    ends = [len(spec.layers) * stage // shape.pp for stage in range(shape.pp + 1)]
    return [
        Shard(spec, shape, rank, range(ends[rank // shape.tp], ends[rank // shape.tp + 1]))
        for rank in range(shape.ranks)
    ]
