"""Gated DeltaNet, the linear attention of Qwen3-Next and Qwen3.5. kernels/deltanet.py has its arithmetic."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING

from splitfire.kernels.deltanet import DeltaNetCall, DeltaNetHead
from splitfire.kernels.shapes import DeltaNetOp, Operation
from splitfire.kv.spec import StateSpec
from splitfire.models.config_text import record
from splitfire.models.layers.base import Mixer
from splitfire.models.parallel import TpRank, head_columns
from splitfire.models.rounding import Role
from splitfire.models.weights import Weight, WeightSlicer

if TYPE_CHECKING:
    from splitfire.kernels.batch import Rows
    from splitfire.models.layers.context import LayerContext, Workspace


@dataclass(frozen=True)
class GatedDeltaNet(Mixer):
    """A recurrent mixer. Ranks divide its key heads, each of which takes its value heads along.

    One matmul gives q, k, v and z, and another b and a, since quantised checkpoints leave the latter unquantised.
    """

    key_heads: int
    head: DeltaNetHead
    # Qwen3-Next's projections give each key head's parts in turn, and Qwen3.5's each part's heads in turn.
    rows_by_head: bool

    def config_text(self) -> str:
        return record(
            "GatedDeltaNet",
            key_heads=self.key_heads,
            value_heads=self.key_heads * self.head.value_heads,
            key_dim=self.head.key_dim,
            value_dim=self.head.value_dim,
            conv_taps=self.head.conv_taps,
        )

    @property
    def cache_spec(self) -> StateSpec:
        return StateSpec(self.key_heads, self.head.state_values)

    def tp_error(self, rank: TpRank) -> str | None:
        if rank.size <= self.key_heads:
            return None
        return f"each rank needs a key head of the linear attention, and it has {self.key_heads}"

    def inner_columns(self, rank: TpRank) -> range:
        return head_columns(self._heads(rank), self.head.values_dim)

    def weights(self, cut: WeightSlicer) -> Iterator[Weight]:
        cut, heads, head = cut.under("linear_attn."), self._heads(cut.rank), self.head
        qkv, z, gate = self._qkvz_dims[:3], [head.values_dim], [head.value_heads]
        if self.rows_by_head:
            modules = {"qkvz": {"qkvz": [sum(self._qkvz_dims)]}, "ba": {"ba": [2 * head.value_heads]}}
        else:
            modules = {"qkvz": {"qkv": qkv, "z": z}, "ba": {"b": gate, "a": gate}}
        for name, projections in modules.items():
            slices = [
                cut.linear(f"in_proj_{module}", self.key_heads * sum(dims), cut.hidden, rows)
                for module, dims in projections.items()
                for rows in self._rows(heads, dims)
            ]
            yield cut.matrix(name, *slices, role=Role.LOSSLESS if name == "ba" else Role.INPUT)
        shape = (self.key_heads * head.channels, 1, head.conv_taps)
        taps = (cut.tensor("conv1d.weight", shape, rows) for rows in self._rows(heads, qkv))
        yield cut.vector("conv", *taps, transposed=True)
        value_heads = head_columns(heads, head.value_heads)
        for name in ("A_log", "dt_bias"):
            yield cut.vector(name, cut.tensor(name, (self.key_heads * head.value_heads,), value_heads))
        yield cut.vector("gated_norm", cut.tensor("norm.weight", (head.value_dim,)))  # w, where the others are 1 + w
        yield from cut.output_projection("out", "out_proj", self.inner_columns)

    def buffers(self, rank: TpRank) -> Mapping[str, int]:
        heads = len(self._heads(rank))
        return {"qkv": heads * sum(self._qkvz_dims), "ba": heads * 2 * self.head.value_heads}

    def operations(self, rank: TpRank) -> Iterator[Operation]:
        yield DeltaNetOp(len(self._heads(rank)), self.head.key_dim)

    def update_cache(self, context: "LayerContext", space: "Workspace") -> Mapping[str, int]:
        heads, vectors, x = len(self._heads(context.rank)), context.vectors, space["normed"]
        q, k, v, z = self._parts(context.linear("qkvz", x, space["qkv"]), heads, self._qkvz_dims)
        b, a = self._parts(context.linear("ba", x, space["ba"]), heads, [self.head.value_heads] * 2)
        call = DeltaNetCall(
            self.head, context.state_cache, context.cache_layer, context.batch.state_pages, q, k, v, z, b, a,
            conv_weight=vectors["conv"],
            a_log=vectors["A_log"],
            dt_bias=vectors["dt_bias"],
            norm_weight=vectors["gated_norm"],
            norm_eps=context.spec.norm_eps,
            out=context.inner(self.inner_columns, space).heads(heads),
        )  # fmt: skip
        context.kernels.gated_deltanet(call)
        return {"inner": len(self.inner_columns(context.rank.whole))}

    def finish(self, context: "LayerContext", space: "Workspace") -> None:
        context.project_out("out", self.inner_columns, space)

    @property
    def _qkvz_dims(self) -> list[int]:
        """The widths of one key head's q, k, v and z."""
        return [self.head.key_dim] * 2 + [self.head.values_dim] * 2

    def _heads(self, rank: TpRank) -> range:
        return rank.cache_heads(self.key_heads)

    def _rows(self, heads: range, dims: Sequence[int]) -> Iterator[range]:
        """Yields these heads' rows in each part of a tensor that has `dims[i]` rows a key head in its part i."""
        for before, dim in zip(accumulate(dims, initial=0), dims, strict=False):
            start = self.key_heads * before
            yield range(start + heads.start * dim, start + heads.stop * dim)

    def _parts(self, projected: "Rows", heads: int, dims: Sequence[int]) -> list["Rows"]:
        """Splits a projection's result into views of [row, key head, dims[i]]."""
        spans = zip(accumulate(dims, initial=0), dims, strict=False)
        if self.rows_by_head:
            return [projected.heads(heads).columns(before, dim) for before, dim in spans]
        return [projected.columns(heads * before, heads * dim).heads(heads) for before, dim in spans]
