"""The decoder's weights, and the checkpoint tensors that each is made from."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from splitfire.spec.model import DenseMlp, ExpertMlp, GroupedAttention, LatentAttention, ModelSpec, Quantisation


@dataclass(frozen=True)
class MatrixShape:
    """A stack of `count` matrices: one for each expert or head, or just one."""

    outputs: int
    inputs: int
    count: int = 1
    gated: bool = False  # each matrix is a gate's rows, then as many more; its result is silu(gate) * the rest
    quantisation: Quantisation | None = None

    @property
    def rows(self) -> int:
        return self.outputs * (2 if self.gated else 1)


class Arrangement(Enum):
    """How the tensors, joined end to end, become the stack."""

    AS_STORED = auto()
    TRANSPOSED = auto()  # stored as [count, inputs, rows]
    HEAD_KEYS = auto()  # each head's leading rows, transposed
    HEAD_VALUES = auto()  # each head's trailing rows


@dataclass(frozen=True)
class Weight:
    name: str
    tensors: dict[str, tuple[int, ...]]  # checkpoint names, in order, with their shapes
    matrix: MatrixShape | None = None  # None for a vector
    arrangement: Arrangement = Arrangement.AS_STORED


def list_weights(spec: ModelSpec) -> list[Weight]:
    """In the order of use, so that a step reads memory from one end to the other."""
    hidden = spec.hidden
    weights = [_projection("embedding", "", {"model.embed_tokens": spec.vocab_size}, hidden)]
    for index, layer in enumerate(spec.layers):
        ours, theirs = f"{index}.", f"model.layers.{index}."
        weights.append(_vector(ours + "attention_norm", theirs + "input_layernorm.weight", hidden))
        if isinstance(layer.attention, LatentAttention):
            weights += _latent_attention(ours, theirs + "self_attn.", layer.attention, hidden)
        else:
            weights += _grouped_attention(ours, theirs + "self_attn.", layer.attention, hidden)
        weights.append(_vector(ours + "mlp_norm", theirs + "post_attention_layernorm.weight", hidden))
        llama4 = spec.family == "llama4_text"
        theirs += "feed_forward." if llama4 else "mlp."
        if isinstance(layer.mlp, ExpertMlp):
            weights += (_fused_experts if llama4 else _separate_experts)(ours, theirs, layer.mlp, hidden)
        else:
            weights += _dense_mlp(ours, theirs, layer.mlp, hidden)
    weights.append(_vector("norm", "model.norm.weight", hidden))
    if not spec.tied_head:
        weights.append(_projection("head", "", {"lm_head": spec.vocab_size}, hidden))
    return weights


def _vector(name: str, tensor: str, width: int) -> Weight:
    return Weight(name, {tensor: (width,)})


def _projection(name: str, prefix: str, parts: dict[str, int], inputs: int, gated: bool = False) -> Weight:
    """Several projections of one input make one matrix."""
    tensors: dict[str, tuple[int, ...]] = {f"{prefix}{part}.weight": (rows, inputs) for part, rows in parts.items()}
    return Weight(name, tensors, MatrixShape(sum(parts.values()) // (2 if gated else 1), inputs, gated=gated))


def _affine(
    name: str, prefix: str, parts: dict[str, int], inputs: int, bias: bool, gated: bool = False
) -> Iterator[Weight]:
    yield _projection(name, prefix, parts, inputs, gated)
    if bias:
        yield Weight(f"{name}.bias", {f"{prefix}{part}.bias": (rows,) for part, rows in parts.items()})


def _grouped_attention(ours: str, theirs: str, spec: GroupedAttention, hidden: int) -> Iterator[Weight]:
    queries, keys = spec.heads * spec.head_width, spec.kv_heads * spec.head_width
    yield from _affine(ours + "qkv", theirs, {"q_proj": queries, "k_proj": keys, "v_proj": keys}, hidden, spec.bias)
    yield from _affine(ours + "out", theirs, {"o_proj": hidden}, queries, spec.bias)


def _latent_attention(ours: str, theirs: str, spec: LatentAttention, hidden: int) -> Iterator[Weight]:
    queries = spec.heads * (spec.plain_width + spec.rope_width)
    first = {"q_a_proj": spec.query_rank} if spec.query_rank else {"q_proj": queries}
    yield _projection(ours + "qkv", theirs, first | {"kv_a_proj_with_mqa": spec.kv_rank + spec.rope_width}, hidden)
    if spec.query_rank:
        yield _vector(ours + "query_norm", theirs + "q_a_layernorm.weight", spec.query_rank)
        yield _projection(ours + "query", theirs, {"q_b_proj": queries}, spec.query_rank)
    yield _vector(ours + "latent_norm", theirs + "kv_a_layernorm.weight", spec.kv_rank)
    expand = _projection("", theirs, {"kv_b_proj": spec.heads * (spec.plain_width + spec.value_width)}, spec.kv_rank)
    keys, values = (spec.kv_rank, spec.plain_width), (spec.value_width, spec.kv_rank)
    yield Weight(ours + "head_keys", expand.tensors, MatrixShape(*keys, spec.heads), Arrangement.HEAD_KEYS)
    yield Weight(ours + "head_values", expand.tensors, MatrixShape(*values, spec.heads), Arrangement.HEAD_VALUES)
    yield _projection(ours + "out", theirs, {"o_proj": hidden}, spec.heads * spec.value_width)


def _dense_mlp(ours: str, theirs: str, spec: DenseMlp, hidden: int) -> Iterator[Weight]:
    parts = {"gate_proj": spec.width, "up_proj": spec.width}
    yield from _affine(ours + "up", theirs, parts, hidden, spec.bias, gated=True)
    yield from _affine(ours + "down", theirs, {"down_proj": hidden}, spec.width, spec.bias)


def _expert_shapes(spec: ExpertMlp, hidden: int) -> tuple[MatrixShape, MatrixShape]:
    count = spec.routing.experts
    return MatrixShape(spec.width, hidden, count, gated=True), MatrixShape(hidden, spec.width, count)


def _fused_experts(ours: str, theirs: str, spec: ExpertMlp, hidden: int) -> Iterator[Weight]:
    yield _projection(ours + "router", theirs, {"router": spec.routing.experts}, hidden)
    yield from _dense_mlp(ours, theirs + "shared_expert.", spec.shared, hidden)
    for name, tensor, shape in zip(("up", "down"), ("gate_up", "down"), _expert_shapes(spec, hidden), strict=True):
        stored = (shape.count, shape.inputs, shape.rows)
        yield Weight(f"{ours}experts.{name}", {f"{theirs}experts.{tensor}_proj": stored}, shape, Arrangement.TRANSPOSED)


def _separate_experts(ours: str, theirs: str, spec: ExpertMlp, hidden: int) -> Iterator[Weight]:
    count = spec.routing.experts
    yield _projection(ours + "router", theirs, {"gate": count}, hidden)
    yield _vector(ours + "router_bias", theirs + "gate.e_score_correction_bias", count)
    yield from _dense_mlp(ours, theirs + "shared_experts.", spec.shared, hidden)
    for name, parts, shape in zip(
        ("up", "down"), (("gate", "up"), ("down",)), _expert_shapes(spec, hidden), strict=True
    ):
        names = [f"{theirs}experts.{expert}.{part}_proj.weight" for expert in range(count) for part in parts]
        yield Weight(f"{ours}experts.{name}", dict.fromkeys(names, (shape.outputs, shape.inputs)), shape)
