"""Which part of each stored block one rank holds."""

from dataclasses import dataclass

from splitfire.spec.kv_groups import kv_groups
from splitfire.spec.shards import Shard


@dataclass(frozen=True)
class KvSlice:
    """A unit is one KV head of one layer."""

    unit_token_bytes: int
    block_units: tuple[int, ...]  # [group] how many a whole block has
    own_units: tuple[tuple[int, ...], ...]  # [group] where those of a page belong in the block, ascending
    writes: bool = True  # of the ranks that hold the same units, only one sends them

    @classmethod
    def of(cls, shard: Shard, value_bytes: int) -> "KvSlice":
        groups, kv_heads = kv_groups(shard.spec), shard.spec.layers[0].attention.kv_heads
        return cls(
            shard.kv.stored_width * value_bytes,
            tuple(len(group.layers) * kv_heads for group in groups),
            tuple(tuple(shard.stored_units(group)) for group in range(len(groups))),
            shard.writes_kv,
        )
