"""Attention in two halves: `prepare` caches every token, and `finish` may then run on only some of the queries."""

from dataclasses import dataclass

from splitfire.kernels.batch import Integers, Rows
from splitfire.models.layers.parts import Parts, Workspace
from splitfire.models.spec import GroupedAttention, LatentAttention


@dataclass(frozen=True)
class KvPlace:
    """Where a layer's KV lives."""

    page_tables: Integers  # of its KV group
    slot: int  # in each page


@dataclass(frozen=True)
class GroupedAttentionLayer:
    parts: Parts
    index: int
    spec: GroupedAttention
    place: KvPlace

    def queries(self, space: Workspace) -> Rows:
        return self._heads(space["qkv"], 0, len(self.parts.shard.heads))

    def prepare(self, space: Workspace) -> None:
        parts, spec, eps = self.parts, self.spec, self.parts.shard.spec.norm_eps
        heads, kv_heads = len(parts.shard.heads), len(parts.shard.kv_heads)
        qkv = parts.linear(f"{self.index}.qkv", space["normed"], space["qkv"]).paged_by(self.place.page_tables)
        keys, values = self._heads(qkv, heads, kv_heads), self._heads(qkv, heads + kv_heads, kv_heads)
        if spec.head_norms:
            parts.norm(f"{self.index}.query_norm", self.queries(space), eps)
            parts.norm(f"{self.index}.key_norm", keys, eps)
        queries_and_keys = self._heads(qkv, 0, heads + kv_heads)
        if spec.rope:
            parts.rope(queries_and_keys, queries_and_keys)
        if spec.qk_norm:
            parts.norm(None, queries_and_keys, eps)
        parts.kernels.write_kv(parts.cache, self.place.slot, keys, values)

    def finish(self, space: Workspace) -> None:
        parts, spec = self.parts, self.spec
        parts.kernels.attend(
            parts.cache,
            self.place.slot,
            self.queries(space).paged_by(self.place.page_tables),
            spec.scale or spec.head_width**-0.5,
            space["attended"].heads(len(parts.shard.heads)),
            spec.window,
            parts.temperature_tables.get(spec.temperature),
        )
        parts.linear(f"{self.index}.out", space["attended"], space["delta"])

    def _heads(self, rows: Rows, first: int, count: int) -> Rows:
        return rows.columns(first * self.spec.head_width, count * self.spec.head_width).heads(count)


@dataclass(frozen=True)
class LatentAttentionLayer:
    """Only the latent is cached. Queries are taken into its space, and results out of it, head by head."""

    parts: Parts
    index: int
    spec: LatentAttention
    place: KvPlace

    def queries(self, space: Workspace) -> Rows:
        return space["latent_queries"].heads(len(self.parts.shard.heads))

    def prepare(self, space: Workspace) -> None:
        parts, spec, name = self.parts, self.spec, self.index
        qkv = parts.linear(f"{name}.qkv", space["normed"], space["qkv"])
        query_width = spec.query_rank or len(parts.shard.heads) * (spec.plain_width + spec.rope_width)
        queries = qkv.columns(0, query_width)
        if spec.query_rank:
            parts.norm(f"{name}.query_norm", queries, spec.norm_eps)
            queries = parts.linear(f"{name}.query", queries, space["queries"])
        queries, latent_queries = queries.heads(len(parts.shard.heads)), self.queries(space)
        parts.linear(f"{name}.head_keys", queries.columns(0, spec.plain_width), latent_queries)
        rotary = queries.columns(spec.plain_width, spec.rope_width)
        parts.rope(rotary, latent_queries.columns(spec.kv_rank, spec.rope_width))

        keys = qkv.columns(query_width, spec.kv_rank + spec.rope_width).paged_by(self.place.page_tables)
        latent, rotary = keys.columns(0, spec.kv_rank), keys.columns(spec.kv_rank, spec.rope_width)
        parts.norm(f"{name}.latent_norm", latent, spec.norm_eps)
        parts.rope(rotary, rotary)
        parts.kernels.write_kv(parts.cache, self.place.slot, keys, latent)

    def finish(self, space: Workspace) -> None:
        parts, spec = self.parts, self.spec
        attended = space["attended"].heads(len(parts.shard.heads))
        queries = self.queries(space).paged_by(self.place.page_tables)
        parts.kernels.attend(parts.cache, self.place.slot, queries, spec.scale, attended)
        parts.linear(f"{self.index}.head_values", attended, space["values"].heads(len(parts.shard.heads)))
        parts.linear(f"{self.index}.out", space["values"], space["delta"])
