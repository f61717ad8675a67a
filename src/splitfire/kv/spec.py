"""What each layer caches, and how layers are grouped into block tables and pools.

A layer declares a `CacheSpec`. Layers with equal specs form cache groups, and a page holds one block of every layer in
a group. Groups whose pages have one shape draw on one pool. The KV cache manager, the connector, the store's layout and
`plan` know a model only through these.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import gcd

from splitfire.config import KvCacheDtype
from splitfire.kv.keys import BLOCK_TOKENS, blocks_for

SCALES_BYTES = 8  # of one head of an 8-bit token: an fp32 scale for each of its two parts
_MAX_GROUPS = 8  # of one pool; each costs the scheduler a block table


@dataclass(frozen=True)
class Window:
    """A token sees the last `tokens` tokens, itself included; or, if `chunked`, only those of its own chunk."""

    tokens: int
    chunked: bool

    def first_visible(self, position: int) -> int:
        return position - position % self.tokens if self.chunked else max(position - self.tokens + 1, 0)


@dataclass(frozen=True)
class KvSpec:
    """The cache of an attention layer: a key and a value for each token and KV head."""

    heads: int
    key_dim: int
    value_dim: int
    values_in_keys: bool = False  # MLA: the values are a prefix of the keys, so only the keys are stored
    window: Window | None = None


@dataclass(frozen=True)
class StateSpec:
    """The cache of a recurrent layer: a state whose size does not depend on the sequence's length.

    All recurrent layers of a model must have equal specs. A head's values include its convolution's history.
    """

    heads: int  # the units that ranks can divide
    values: int  # fp32 values in each


CacheSpec = KvSpec | StateSpec


@dataclass(frozen=True)
class KvShape:
    """The shape of one rank's page of KV: [layer, head, token, stored_dim]."""

    layers: int
    heads: int
    key_dim: int
    value_dim: int
    values_in_keys: bool
    dtype: KvCacheDtype = KvCacheDtype.AUTO

    @property
    def is_quantised(self) -> bool:
        return self.dtype is not KvCacheDtype.AUTO

    @property
    def stored_dim(self) -> int:
        return self.key_dim + (0 if self.values_in_keys else self.value_dim)

    @property
    def part_dims(self) -> tuple[int, int]:
        """The widths that each get a scale in an 8-bit cache: the key and the value, or MLA's latent and the rest."""
        first = self.value_dim if self.values_in_keys else self.key_dim
        return first, self.stored_dim - first

    def token_bytes(self, value_bytes: int) -> int:
        """Returns the size of one head of a stored token, on a back end whose own KV type takes `value_bytes`."""
        return self.stored_dim + SCALES_BYTES if self.is_quantised else self.stored_dim * value_bytes


@dataclass(frozen=True)
class StateShape:
    """The shape of one rank's page of recurrent state: [layer, head, value]."""

    layers: int
    heads: int
    values: int


PageShape = KvShape | StateShape


@dataclass(frozen=True)
class CacheGroup:
    """Layers that share a block table."""

    spec: CacheSpec
    layers: tuple[int, ...]
    pool: int = 0

    @property
    def is_recurrent(self) -> bool:
        return isinstance(self.spec, StateSpec)

    @property
    def window(self) -> Window | None:
        return self.spec.window if isinstance(self.spec, KvSpec) else None

    def first_block(self, position: int) -> int:
        """Returns the first block that a token at this position, or at any later one, attends to."""
        return self.window.first_visible(position) // BLOCK_TOKENS if self.window else 0

    def pages_for(self, tokens: int) -> int:
        """Returns the most pages that a sequence holds in this group at once, on its way to this length."""
        if self.is_recurrent:
            return min(tokens, 1)
        if self.window is None:
            return blocks_for(tokens)
        # How far back the first token of a block can see.
        reach = self.window.tokens - (gcd(self.window.tokens, BLOCK_TOKENS) if self.window.chunked else 1)
        return min(blocks_for(tokens), blocks_for(reach) + 1)


def group_layers(specs: Sequence[CacheSpec | None]) -> tuple[CacheGroup, ...]:
    """Groups a model's layers, given each one's spec. Full attention comes first, then windows, then recurrent state.

    A group's number is part of its blocks' keys, so the grouping is a stored format. Pools are numbered in the order
    of their first groups. A layer with no cache of its own has None, and is in no group.
    """
    by_shape: dict[CacheSpec, dict[CacheSpec, list[int]]] = {}
    for layer, spec in enumerate(specs):
        if spec:
            by_shape.setdefault(_shape_of(spec), {}).setdefault(spec, []).append(layer)
    groups = [group for kinds in by_shape.values() for group in _equal_groups(kinds)]
    groups.sort(key=lambda group: (group.is_recurrent, group.window is not None))
    shapes = list(dict.fromkeys(_shape_of(group.spec) for group in groups))
    return tuple(replace(group, pool=shapes.index(_shape_of(group.spec))) for group in groups)


def pages_for(groups: Sequence[CacheGroup], tokens: int) -> tuple[int, ...]:
    """Returns, for each pool, the most pages that a sequence needs at once on its way to this length.

    During chunked prefill it also borrows pages that are free.
    """
    pools = range(max(group.pool for group in groups) + 1)
    return tuple(sum(group.pages_for(tokens) for group in groups if group.pool == pool) for pool in pools)


def capacity_tokens(groups: Sequence[CacheGroup], pool_pages: Sequence[int], max_model_len: int) -> int:
    """Returns the longest sequence that runs in these pools. Where no pool bounds it, that is the whole context."""

    def overflows(tokens: int) -> bool:
        return any(needed > pages for needed, pages in zip(pages_for(groups, tokens), pool_pages, strict=True))

    lengths = range(0, max(*pool_pages, blocks_for(max_model_len)) * BLOCK_TOKENS + 1, BLOCK_TOKENS)
    return lengths[bisect_right(lengths, False, key=overflows) - 1]


def _shape_of(spec: CacheSpec) -> CacheSpec:
    return replace(spec, window=None) if isinstance(spec, KvSpec) else spec


def _equal_groups(kinds: dict[CacheSpec, list[int]]) -> list[CacheGroup]:
    """Deals one pool's layers into groups of one size: Llama 4's 12 global and 36 chunked layers make four of 12."""

    def counts(size: int) -> list[int]:
        return [-(-len(layers) // size) for layers in kinds.values()]

    depth = sum(map(len, kinds.values()))
    sizes = [size for size in range(depth, 0, -1) if sum(counts(size)) <= max(_MAX_GROUPS, len(kinds))]
    size = min(sizes, key=lambda size: size * sum(counts(size)))  # the least padding, then the fewest groups
    # Dealt in turn, so that every pipeline stage holds about as much of each group.
    return [
        CacheGroup(spec, tuple(layers[first::count]))
        for (spec, layers), count in zip(kinds.items(), counts(size), strict=True)
        for first in range(count)
    ]
