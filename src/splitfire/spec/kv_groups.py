"""Layers that share an attention window share a block table, so that blocks outside of it can be freed.

All groups draw pages of one size from one pool. A kind of layer that outnumbers the others is therefore dealt into
several groups: Llama 4's 12 global and 36 chunked layers make four groups of 12.
"""

from dataclasses import dataclass
from functools import cache

from splitfire.spec.model import ModelSpec, Window

_MAX_GROUPS = 8  # each costs the scheduler a block table


@dataclass(frozen=True)
class KvGroup:
    window: Window | None
    layers: tuple[int, ...]


@cache
def kv_groups(spec: ModelSpec) -> tuple[KvGroup, ...]:
    """Those without a window come first."""
    kinds: dict[Window | None, list[int]] = {}
    for index, layer in enumerate(spec.layers):
        kinds.setdefault(layer.attention.window, []).append(index)

    def counts(size: int) -> list[int]:
        return [-(-len(layers) // size) for layers in kinds.values()]

    sizes = [size for size in range(len(spec.layers), 0, -1) if sum(counts(size)) <= max(_MAX_GROUPS, len(kinds))]
    size = min(sizes, key=lambda size: size * sum(counts(size)))  # the least padding, then the fewest groups
    # Dealt in turn, so that every pipeline stage holds about as much of each group.
    groups = [
        KvGroup(window, tuple(layers[first::count]))
        for (window, layers), count in zip(kinds.items(), counts(size), strict=True)
        for first in range(count)
    ]
    return tuple(sorted(groups, key=lambda group: group.window is not None))
