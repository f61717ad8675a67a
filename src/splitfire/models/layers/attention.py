"""Grouped-query attention (GQA), with the options that the families add to it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from splitfire.kernels.shapes import AttentionOp, Operation
from splitfire.kv.spec import KvSpec, Window
from splitfire.models.config_text import added, record
from splitfire.models.layers.base import Mixer, PositionTable
from splitfire.models.parallel import TpRank, head_columns
from splitfire.models.rounding import Role
from splitfire.models.weights import Slice, Weight, WeightSlicer

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from splitfire.kernels.batch import Rows
    from splitfire.models.layers.context import LayerContext, Workspace


@dataclass(frozen=True)
class QueryTemperature:
    """Scales queries by `1 + scale * log(1 + floor((position + 1) / interval))`, as Llama 4 does."""

    interval: int
    scale: float
    from_zero: bool = False  # Mistral 3 has `position` in place of `position + 1`

    def config_text(self) -> str:
        return record("QueryTemperature", interval=self.interval, scale=self.scale, **added(from_zero=self.from_zero))

    def values(self, positions: int) -> "NDArray[np.float32]":
        import numpy as np

        intervals = (np.arange(positions) + (not self.from_zero)) // self.interval
        return np.asarray(1 + self.scale * np.log1p(intervals), np.float32)


@dataclass(frozen=True)
class GroupedAttention(Mixer):
    """GQA. One matmul fills the buffer "qkv" with the heads of the output gates, if any, queries, keys and values."""

    heads: int
    kv_heads: int
    head_dim: int
    bias: bool  # of the queries, keys and values
    rope: bool = True
    qk_l2_norm: bool = False  # Llama 4's norm of queries and keys: without a weight, after RoPE
    window: Window | None = None
    temperature: QueryTemperature | None = None
    out_bias: bool = False
    qk_norm: bool = False  # RMS norms of queries and of keys, each with a weight, before RoPE
    scale: float | None = None  # of the scores, if not 1 / sqrt(head_dim)
    output_gate: bool = False  # in q_proj, each head's query is followed by a sigmoid gate on that head's output
    sinks: bool = False  # each head has a learned logit, which joins its softmax and has no value
    value_norm: bool = False  # an RMS norm of the values, without a weight
    keys_as_values: bool = (
        False  # there is no v_proj: the values are the keys before their norm, so it needs value_norm
    )
    kv_source: int | None = None  # the earlier layer whose keys and values it attends to, in place of its own

    def config_text(self) -> str:
        return record(
            "GroupedAttention",
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_width=self.head_dim,
            bias=self.bias,
            rope=self.rope,
            qk_norm=self.qk_l2_norm,
            window=self.window,
            temperature=self.temperature,
            out_bias=self.out_bias,
            head_norms=self.qk_norm,
            scale=self.scale,
            **added(
                output_gate=self.output_gate,
                sinks=self.sinks,
                value_norm=self.value_norm,
                keys_as_values=self.keys_as_values,
                kv_source=self.kv_source is not None and str(self.kv_source),  # as text, so that 0 counts as set
            ),
        )

    @property
    def cache_spec(self) -> KvSpec:
        return KvSpec(self.kv_heads, self.head_dim, self.head_dim, window=self.window)

    @property
    def cache_source(self) -> int | None:
        return self.kv_source

    def tp_error(self, rank: TpRank) -> str | None:
        return f"each rank needs an attention head, and it has {self.heads}" if rank.size > self.heads else None

    def inner_columns(self, rank: TpRank) -> range:
        return head_columns(rank.query_heads(self.heads, self.kv_heads), self.head_dim)

    def weights(self, cut: WeightSlicer) -> Iterator[Weight]:
        cut, rows = cut.under("self_attn."), head_columns(cut.rank.cache_heads(self.kv_heads), self.head_dim)
        kinds = "" if self.kv_source is not None else "k" if self.keys_as_values else "kv"
        cached = (cut.linear(f"{kind}_proj", self.kv_heads * self.head_dim, cut.hidden, rows) for kind in kinds)
        yield from cut.affine("qkv", *self._query_slices(cut), *cached, bias=self.bias, role=Role.QKV)
        if self.qk_norm:
            yield cut.norm("query_norm", "q_norm", self.head_dim)
        if self.qk_norm and kinds:
            yield cut.norm("key_norm", "k_norm", self.head_dim)
        if self.sinks:
            own = cut.rank.query_heads(self.heads, self.kv_heads)
            yield cut.vector("sinks", cut.tensor("sinks", (self.heads,), own))
        yield from cut.output_projection("out", "o_proj", self.inner_columns, self.out_bias)

    def buffers(self, rank: TpRank) -> Mapping[str, int]:
        gates, heads, kv_heads = self._head_counts(rank)
        return {"qkv": (gates + heads + 2 * kv_heads) * self.head_dim}

    def operations(self, rank: TpRank) -> Iterator[Operation]:
        yield AttentionOp(len(rank.query_heads(self.heads, self.kv_heads)), self.head_dim)

    def position_tables(self) -> Iterator[PositionTable]:
        if self.temperature:
            yield self.temperature

    def unused_modules(self) -> Iterator[str]:
        if self.kv_source is not None:
            yield from (f"self_attn.{module}." for module in ("k_proj", "v_proj", "k_norm"))

    def update_cache(self, context: "LayerContext", space: "Workspace") -> Mapping[str, int]:
        (gates, heads, kv_heads), eps = self._head_counts(context.rank), context.spec.norm_eps
        qkv = space["qkv"].paged_by(context.page_tables)
        context.linear("qkv", space["normed"], space["qkv"])
        if self.qk_norm:
            context.norm("query_norm", self._view(qkv, gates, heads), eps)
        if kv_heads:
            keys, values = (self._view(qkv, gates + heads + skipped, kv_heads) for skipped in (0, kv_heads))
            if self.value_norm:
                context.kernels.norm(keys if self.keys_as_values else values, None, eps, values)
            if self.qk_norm:
                context.norm("key_norm", keys, eps)
        queries_and_keys = self._view(qkv, gates, heads + kv_heads)
        if self.rope:
            context.rope(queries_and_keys, queries_and_keys)
        if self.qk_l2_norm:
            context.norm(None, queries_and_keys, eps)
        if kv_heads:
            context.kernels.write_kv(context.kv_cache, context.cache_layer, keys, values)
        return {"qkv": (gates + heads) * self.head_dim}

    def finish(self, context: "LayerContext", space: "Workspace") -> None:
        gates, heads, _ = self._head_counts(context.rank)
        attended = context.inner(self.inner_columns, space).heads(heads)
        context.kernels.attend(
            context.kv_cache,
            context.cache_layer,
            self._view(space["qkv"], gates, heads).paged_by(context.page_tables),
            self.scale or self.head_dim**-0.5,
            attended,
            self.window,
            context.position_tables[self.temperature] if self.temperature else None,
            context.vectors.get("sinks"),
        )
        if self.output_gate:
            context.kernels.gate(attended, self._view(space["qkv"], 0, gates))
        context.project_out("out", self.inner_columns, space)

    def _query_slices(self, cut: WeightSlicer) -> list[Slice]:
        height, heads = self.heads * self.head_dim, cut.rank.query_heads(self.heads, self.kv_heads)
        if not self.output_gate:
            return [cut.linear("q_proj", height, cut.hidden, head_columns(heads, self.head_dim))]
        starts = [(2 * head + half) * self.head_dim for half in (1, 0) for head in heads]
        return [cut.linear("q_proj", 2 * height, cut.hidden, range(start, start + self.head_dim)) for start in starts]

    def _head_counts(self, rank: TpRank) -> tuple[int, int, int]:
        """Returns a rank's numbers of gate heads, query heads, and KV heads that this layer computes."""
        heads = len(rank.query_heads(self.heads, self.kv_heads))
        return heads * self.output_gate, heads, len(rank.cache_heads(self.kv_heads)) * (self.kv_source is None)

    def _view(self, rows: "Rows", first: int, count: int) -> "Rows":
        return rows.columns(first * self.head_dim, count * self.head_dim).heads(count)
