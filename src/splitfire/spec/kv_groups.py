"""Layers that share an attention window share a block table, so that blocks outside of it can be freed.

All groups draw pages of one size from one pool. A kind of layer that outnumbers the others is therefore dealt into
several groups: Llama 4's 12 global and 36 chunked layers make four groups of 12.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import gcd

from splitfire.spec.keys import BLOCK_TOKENS, blocks_for
from splitfire.spec.model import ModelSpec, Window

_MAX_GROUPS = 8  # each costs the scheduler a block table


@dataclass(frozen=True)
class KvGroup:
    window: Window | None
    layers: tuple[int, ...]

    def first_block(self, position: int) -> int:
        """The first that a token at this position, or any later one, attends to."""
        return self.window.first_visible(position) // BLOCK_TOKENS if self.window else 0

    def pages_for(self, tokens: int) -> int:
        if self.window is None:
            return blocks_for(tokens)
        # How far back the first token of a block can see.
        reach = self.window.tokens - (gcd(self.window.tokens, BLOCK_TOKENS) if self.window.chunked else 1)
        return min(blocks_for(tokens), blocks_for(reach) + 1)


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


def pages_for(groups: Sequence[KvGroup], tokens: int) -> int:
    """The most pages that a sequence needs at once, on its way to this length. It runs in a pool of that many.

    While it reads a prompt in steps of more than one block, it also borrows pages that are free.
    """
    return sum(group.pages_for(tokens) for group in groups)


def capacity_tokens(groups: Sequence[KvGroup], pages: int, max_model_len: int) -> int:
    """The longest sequence that runs in a pool. Where windows leave no bound, it is at least the whole context."""
    lengths = range(0, max(pages, blocks_for(max_model_len)) * BLOCK_TOKENS + 1, BLOCK_TOKENS)
    return lengths[bisect_right(lengths, pages, key=lambda tokens: pages_for(groups, tokens)) - 1]
