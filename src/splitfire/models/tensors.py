"""A shard's weights, and the checkpoint tensors that each is cut from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from splitfire.models.shard import Shard
from splitfire.models.spec import DenseMlp, ExpertMlp, GroupedAttention, LatentAttention
from splitfire.models.tensor_names import Layout
from splitfire.models.weights import EXPERT, MatrixShape, Slice, Weight

__all__ = ["MatrixShape", "Weight", "list_weights"]


@lru_cache(maxsize=64)  # planning asks for each rank's several times
def list_weights(shard: Shard) -> Sequence[Weight]:
    """In the order of use, so that a step reads memory from one end to the other."""
    spec, layout, weights = shard.spec, shard.spec.layout, []
    outer, table = _Cutter(shard, None, ""), (spec.vocab_size, spec.hidden)
    if shard.is_first or (shard.is_last and spec.tied_head):
        embedding = Slice(layout.body + "embed_tokens.weight", table, shard.tokens, range(spec.hidden))
        weights.append(outer.matrix("embedding", embedding))
    for index in shard.layers:
        weights += _layer(_Cutter(shard, index, f"{layout.body}{layout.layers}{index}."), index)
    if shard.is_last:
        # The head is linear, so the norm before it can scale the logits.
        weights.append(replace(outer.norm("norm", layout.body + "norm", spec.hidden), factor=spec.logit_scale))
        if not spec.tied_head:
            weights.append(outer.matrix("head", outer.linear(layout.head, *table, rows=shard.tokens)))
    return tuple(weights)


@dataclass(frozen=True)
class _Cutter:
    """Makes the weights of the modules under one prefix."""

    shard: Shard
    layer: int | None
    prefix: str

    @property
    def layout(self) -> Layout:
        return self.shard.spec.layout

    @property
    def hidden(self) -> int:
        return self.shard.spec.hidden

    def under(self, module: str) -> "_Cutter":
        return replace(self, prefix=self.prefix + module)

    def linear(
        self, module: str, height: int, width: int, rows: range | None = None, columns: range | None = None
    ) -> Slice:
        rows, columns = range(height) if rows is None else rows, range(width) if columns is None else columns
        scheme = self.layout.scheme((self.prefix + module).replace(EXPERT, "0"))
        return Slice(f"{self.prefix}{module}.weight", (height, width), rows, columns, scheme)

    def matrix(self, name: str, *slices: Slice, gated: bool = False) -> Weight:
        """Several projections of one input make one matrix."""
        name = name if self.layer is None else f"{self.layer}.{name}"
        return Weight(name, self.layer, slices, self.layout.dtype, self.layout.scale_dtype, gated=gated)

    def vector(self, name: str, tensor: str, width: int) -> Weight:
        return replace(self.matrix(name, Slice(self.prefix + tensor, (width,), range(1), range(width))), vector=True)

    def norm(self, name: str, module: str, width: int) -> Weight:
        return self.vector(name, module + ".weight", width)

    def affine(self, name: str, *slices: Slice, bias: bool, gated: bool = False) -> Iterator[Weight]:
        yield self.matrix(name, *slices, gated=gated)
        # Where ranks add their results up, only one of them adds the bias.
        if bias and slices[0].columns.start == 0:
            parts = (Slice(s.tensor.removesuffix("weight") + "bias", s.shape[:1], range(1), s.rows) for s in slices)
            yield replace(self.matrix(f"{name}.bias", *parts), vector=True)


def _layer(cut: _Cutter, index: int) -> Iterator[Weight]:
    layer = cut.shard.spec.layers[index]
    yield cut.norm("attention_norm", "input_layernorm", cut.hidden)
    if isinstance(layer.attention, LatentAttention):
        yield from _latent_attention(cut.under("self_attn."), layer.attention)
    else:
        yield from _grouped_attention(cut.under("self_attn."), layer.attention)
    yield cut.norm("mlp_norm", "post_attention_layernorm", cut.hidden)
    if isinstance(layer.mlp, ExpertMlp):
        yield from _expert_mlp(cut.under(cut.layout.mlp), layer.mlp)
    else:
        yield from _dense_mlp(cut.under(cut.layout.mlp), layer.mlp)


def _times(heads: range, width: int) -> range:
    return range(heads.start * width, heads.stop * width)


def _grouped_attention(cut: _Cutter, spec: GroupedAttention) -> Iterator[Weight]:
    width = spec.head_width
    queries, keys = _times(cut.shard.heads, width), _times(cut.shard.kv_heads, width)
    yield from cut.affine(
        "qkv",
        cut.linear("q_proj", spec.heads * width, cut.hidden, rows=queries),
        *(cut.linear(module, spec.kv_heads * width, cut.hidden, rows=keys) for module in ("k_proj", "v_proj")),
        bias=spec.bias,
    )
    if spec.head_norms:
        yield cut.norm("query_norm", "q_norm", width)
        yield cut.norm("key_norm", "k_norm", width)
    out = cut.linear("o_proj", cut.hidden, spec.heads * width, columns=queries)
    yield from cut.affine("out", out, bias=spec.out_bias)


def _latent_attention(cut: _Cutter, spec: LatentAttention) -> Iterator[Weight]:
    heads, width = cut.shard.heads, spec.plain_width + spec.rope_width
    latent = cut.linear("kv_a_proj_with_mqa", spec.kv_rank + spec.rope_width, cut.hidden)
    if spec.query_rank:
        yield cut.matrix("qkv", cut.linear("q_a_proj", spec.query_rank, cut.hidden), latent)
        yield cut.norm("query_norm", "q_a_layernorm", spec.query_rank)
        yield cut.matrix("query", cut.linear("q_b_proj", spec.heads * width, spec.query_rank, _times(heads, width)))
    else:
        yield cut.matrix("qkv", cut.linear("q_proj", spec.heads * width, cut.hidden, _times(heads, width)), latent)
    yield cut.norm("latent_norm", "kv_a_layernorm", spec.kv_rank)
    head_rows = spec.plain_width + spec.value_width
    for name, rows in (("head_keys", range(spec.plain_width)), ("head_values", range(spec.plain_width, head_rows))):
        weight = cut.matrix(name, cut.linear("kv_b_proj", spec.heads * head_rows, spec.kv_rank, rows))
        yield replace(weight, members=heads, member_rows=head_rows, transposed=name == "head_keys")
    values = _times(heads, spec.value_width)
    yield cut.matrix("out", cut.linear("o_proj", cut.hidden, spec.heads * spec.value_width, columns=values))


def _mlp_slices(cut: _Cutter, width: int, own: range) -> tuple[Slice, Slice, Slice]:
    gate, up = (cut.linear(module, width, cut.hidden, rows=own) for module in ("gate_proj", "up_proj"))
    return gate, up, cut.linear("down_proj", cut.hidden, width, columns=own)


def _dense_mlp(cut: _Cutter, spec: DenseMlp) -> Iterator[Weight]:
    gate, up, down = _mlp_slices(cut, spec.width, cut.shard.columns(spec.width))
    yield from cut.affine("up", gate, up, bias=spec.bias, gated=True)
    yield from cut.affine("down", down, bias=spec.bias)


def _expert_mlp(cut: _Cutter, spec: ExpertMlp) -> Iterator[Weight]:
    layout, count = cut.layout, spec.routing.experts
    if spec.shared:
        yield from _dense_mlp(cut.under(layout.shared_expert), spec.shared)
    yield cut.matrix("router", replace(cut.linear(layout.router, count, cut.hidden), scheme=None))
    if spec.routing.biased:
        yield cut.vector("router_bias", f"{layout.router}.e_score_correction_bias", count)

    def stacked(tensor: str, height: int, width: int, rows: range, columns: range) -> Slice:
        if layout.stacks_transposed:
            return Slice(cut.prefix + tensor, (count, width, height), columns, rows)
        return Slice(cut.prefix + tensor, (count, height, width), rows, columns)

    own, hidden = cut.shard.expert_columns(spec), range(cut.hidden)
    if layout.stacks:
        halves = own, range(spec.width + own.start, spec.width + own.stop)
        gate, up = (stacked(layout.stacks[0], 2 * spec.width, cut.hidden, half, hidden) for half in halves)
        down = stacked(layout.stacks[1], cut.hidden, spec.width, hidden, own)
    else:
        gate, up, down = _mlp_slices(cut.under(f"experts.{EXPERT}."), spec.width, own)
    for weight in (cut.matrix("experts.up", gate, up, gated=True), cut.matrix("experts.down", down)):
        yield replace(
            weight,
            members=cut.shard.experts(spec),
            member_rows=weight.slices[0].shape[1] if layout.stacks else 0,
            transposed=bool(layout.stacks) and layout.stacks_transposed,
        )
