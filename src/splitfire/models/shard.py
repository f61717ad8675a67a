"""The part of a model that one rank holds."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

from splitfire.config import Shape
from splitfire.kv.spec import CacheGroup, KvShape, KvSpec, group_layers
from splitfire.models.spec import ExpertMlp, LatentAttention, ModelSpec

_TOKEN_UNIT = 32  # a kernel's panel


@cache
def cache_groups(spec: ModelSpec) -> tuple[CacheGroup, ...]:
    return group_layers(
        [
            KvSpec(1, each.kv_rank + each.rope_width, each.kv_rank, True)
            if isinstance(each, LatentAttention)
            else KvSpec(each.kv_heads, each.head_width, each.head_width, window=each.window)
            for each in (layer.attention for layer in spec.layers)
        ]
    )


@dataclass(frozen=True)
class Shard:
    """Rank `stage * tp + tp_rank`. A stage's ranks split its heads, MLP columns and experts, and the vocabulary."""

    spec: ModelSpec
    shape: Shape
    rank: int
    layers: range

    @classmethod
    def whole(cls, spec: ModelSpec) -> "Shard":
        return cls(spec, Shape(), 0, range(len(spec.layers)))

    @property
    def stage(self) -> int:
        return self.rank // self.shape.tp

    @property
    def tp_rank(self) -> int:
        return self.rank % self.shape.tp

    @property
    def is_first(self) -> bool:
        """It looks tokens up."""
        return self.stage == 0

    @property
    def is_last(self) -> bool:
        """It makes logits."""
        return self.stage == self.shape.pp - 1

    @property
    def heads(self) -> range:
        return self._attention[0]

    @property
    def most_heads(self) -> int:
        """Of any rank in its stage."""
        return max(len(replace(self, rank=rank).heads) for rank in range(self.shape.tp))

    @property
    def kv_heads(self) -> range:
        """With more ranks than KV heads, several hold the same one. MLA has one."""
        return self._attention[1]

    @property
    def writes_kv(self) -> bool:
        """Of the ranks that hold the same KV, one sends it to the store."""
        return self.heads.start == self.kv_heads.start * self._heads_per_kv_head

    @property
    def tokens(self) -> range:
        """Its rows of the embedding and of the head."""
        return self._split(self.spec.vocab_size, _TOKEN_UNIT)

    def columns(self, width: int) -> range:
        """Of an MLP. No cut falls inside a run of weights that share a scale."""
        return self._split(width, self.spec.column_unit)

    def experts(self, mlp: ExpertMlp) -> range:
        count = mlp.routing.experts
        return self._split(count, 1) if self.shape.expert_parallel else range(count)

    def expert_columns(self, mlp: ExpertMlp) -> range:
        return range(mlp.width) if self.shape.expert_parallel else self.columns(mlp.width)

    @cached_property
    def group_layers(self) -> tuple[tuple[int, ...], ...]:
        """Its layers in each KV group. A layer's place here is its slot in that group's pages."""
        return tuple(
            tuple(layer for layer in group.layers if layer in self.layers) for group in cache_groups(self.spec)
        )

    @property
    def kv(self) -> KvShape:
        """Of one page."""
        slots, attention = max(map(len, self.group_layers)), self.spec.layers[0].attention
        if isinstance(attention, LatentAttention):
            return KvShape(slots, 1, attention.kv_rank + attention.rope_width, attention.kv_rank, True)
        return KvShape(slots, len(self.kv_heads), attention.head_width, attention.head_width, False)

    def stored_units(self, group: int) -> list[int]:
        """Where a page's leading units belong in a stored block, which is [the group's layer][KV head]."""
        layers, kv_heads = cache_groups(self.spec)[group].layers, self.spec.layers[0].attention.kv_heads
        return [layers.index(layer) * kv_heads + head for layer in self.group_layers[group] for head in self.kv_heads]

    @property
    def _heads_per_kv_head(self) -> int:
        attention = self.spec.layers[0].attention
        return attention.heads // attention.kv_heads

    @cached_property
    def _attention(self) -> tuple[range, range]:
        kv_heads, per_kv_head, tp = self.spec.layers[0].attention.kv_heads, self._heads_per_kv_head, self.shape.tp
        if tp <= kv_heads:
            own = _part(kv_heads, tp, self.tp_rank)
            return range(own.start * per_kv_head, own.stop * per_kv_head), own
        kv_head = next(head for head in range(kv_heads) if self.tp_rank in _part(tp, kv_heads, head))
        sharers = _part(tp, kv_heads, kv_head)
        own, first = _part(per_kv_head, len(sharers), self.tp_rank - sharers.start), kv_head * per_kv_head
        return range(first + own.start, first + own.stop), range(kv_head, kv_head + 1)

    def _split(self, size: int, unit: int) -> range:
        own = _part(-(-size // unit), self.shape.tp, self.tp_rank)
        return range(own.start * unit, min(own.stop * unit, size))


def _part(count: int, parts: int, index: int) -> range:
    """Earlier parts are never the larger: rank 0 also runs the engine."""
    share, extra = divmod(count, parts)
    start = index * share + max(index - (parts - extra), 0)
    return range(start, start + share + (index >= parts - extra))
