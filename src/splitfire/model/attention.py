"""Attention in two halves: `prepare` caches every token, and `finish` may then run on only some of the queries."""

from dataclasses import dataclass

from splitfire.kernels.batch import Rows
from splitfire.model.parts import Parts, Workspace
from splitfire.spec.model import GroupedAttention, LatentAttention


@dataclass(frozen=True)
class GroupedAttentionLayer:
    parts: Parts
    index: int
    spec: GroupedAttention

    def queries(self, space: Workspace) -> Rows:
        return self._heads(space["qkv"], 0, self.spec.heads)

    def prepare(self, space: Workspace) -> None:
        parts, spec = self.parts, self.spec
        qkv = parts.linear(f"{self.index}.qkv", space["normed"], space["qkv"])
        queries_and_keys = self._heads(qkv, 0, spec.heads + spec.kv_heads)
        if spec.rope:
            parts.rope(queries_and_keys, queries_and_keys)
        if spec.qk_norm:
            parts.kernels.norm(queries_and_keys, None, parts.norm_eps, queries_and_keys)
        keys = self._heads(qkv, spec.heads, spec.kv_heads)
        values = self._heads(qkv, spec.heads + spec.kv_heads, spec.kv_heads)
        parts.kernels.write_kv(parts.cache, self.index, keys, values)

    def finish(self, space: Workspace) -> None:
        parts, spec = self.parts, self.spec
        parts.kernels.attend(
            parts.cache,
            self.index,
            self.queries(space),
            spec.head_width**-0.5,
            space["attended"].heads(spec.heads),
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

    def queries(self, space: Workspace) -> Rows:
        return space["latent_queries"].heads(self.spec.heads)

    def prepare(self, space: Workspace) -> None:
        parts, spec, name = self.parts, self.spec, self.index
        qkv = parts.linear(f"{name}.qkv", space["normed"], space["qkv"])
        query_width = spec.query_rank or spec.heads * (spec.plain_width + spec.rope_width)
        queries = qkv.columns(0, query_width)
        if spec.query_rank:
            parts.kernels.norm(queries, parts.weights.vectors[f"{name}.query_norm"], spec.norm_eps, queries)
            queries = parts.linear(f"{name}.query", queries, space["queries"])
        queries, latent_queries = queries.heads(spec.heads), self.queries(space)
        parts.linear(f"{name}.head_keys", queries.columns(0, spec.plain_width), latent_queries)
        rotary = queries.columns(spec.plain_width, spec.rope_width)
        parts.rope(rotary, latent_queries.columns(spec.kv_rank, spec.rope_width))

        keys = qkv.columns(query_width, spec.kv_rank + spec.rope_width)
        latent, rotary = keys.columns(0, spec.kv_rank), keys.columns(spec.kv_rank, spec.rope_width)
        parts.kernels.norm(latent, parts.weights.vectors[f"{name}.latent_norm"], spec.norm_eps, latent)
        parts.rope(rotary, rotary)
        parts.kernels.write_kv(parts.cache, self.index, keys, latent)

    def finish(self, space: Workspace) -> None:
        parts, spec = self.parts, self.spec
        attended = space["attended"].heads(spec.heads)
        parts.kernels.attend(parts.cache, self.index, self.queries(space), spec.scale, attended)
        parts.linear(f"{self.index}.head_values", attended, space["values"].heads(spec.heads))
        parts.linear(f"{self.index}.out", space["values"], space["delta"])
