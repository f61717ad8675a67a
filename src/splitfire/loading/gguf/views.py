"""Finds the original's tensors in a GGUF's, which llama.cpp's converter has renamed, stacked, joined and reordered.

All families get the default `TensorNames`, and a tensor for each expert.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from splitfire.errors import CheckpointError
from splitfire.loading.gguf.header import StoredTensor
from splitfire.loading.gguf.types import HALVED, TYPES

ROPE_FACTORS = "rope_freqs.weight"
EMBEDDING = "token_embd.weight"
_PER_LAYER_EMBEDDING = "per_layer_token_embd.weight"

# From the original's indices to the stored ones. It is plain arithmetic, for arrays, so this module needs no numpy.
Order = Callable[[Any], Any]

_OUTSIDE_LAYERS = {
    EMBEDDING: "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
    _PER_LAYER_EMBEDDING: "model.embed_tokens_per_layer.weight",
    "per_layer_model_proj.weight": "model.per_layer_model_projection.weight",
    "per_layer_proj_norm.weight": "model.per_layer_projection_norm.weight",
}
_PROJECTIONS = ("gate", "up", "down")
_MODULES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "q_a", "q_b", "kv_b", "k_b", "v_b")},
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in _PROJECTIONS},
    **{f"ffn_{name}_shexp": f"mlp.shared_experts.{name}_proj" for name in _PROJECTIONS},
    **{f"ffn_{name}_exps": f"mlp.experts.*.{name}_proj" for name in _PROJECTIONS},
}
_IN_LAYERS = {f"{ours}.{kind}": f"{theirs}.{kind}" for ours, theirs in _MODULES.items() for kind in ("weight", "bias")}
_IN_LAYERS |= {
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
}
_IN_GPT_OSS_LAYERS = _IN_LAYERS | {"attn_sinks.weight": "self_attn.sinks"}
_GEMMA_MODULES = {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "ffn_gate_inp": "gate",
    **{f"ffn_{name}_exps": f"experts.*.{name}_proj" for name in _PROJECTIONS},
}
_IN_GEMMA_LAYERS = _IN_LAYERS | {f"{ours}.weight": f"{theirs}.weight" for ours, theirs in _GEMMA_MODULES.items()}
_IN_GEMMA_LAYERS |= {
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
}
_PAIRED_FOR_ROPE = ("llama", "granite", "granitemoe", "mistral3", "smollm3")  # their queries and keys are reordered


@dataclass(frozen=True)
class View:
    """One of the original's tensors. It and the stored one are seen as matrices, with the last axis as columns."""

    stored: str
    type: str
    shape: tuple[int, ...]
    first_row: int = 0
    rows: Order | None = None  # is applied before `first_row` is added
    columns: Order | None = None  # it moves whole blocks of `type`, which may for that reason not be the stored one
    negated_exponential: bool = False  # the file holds -exp(x)


def read_views(
    source: str, architecture: str, config: Mapping[str, Any], tensors: Mapping[str, StoredTensor]
) -> dict[str, View]:
    """Maps the original's names to views. It refuses a tensor that it does not know, and leaves shapes to matching."""
    views: dict[str, View] = {}
    in_layers = _layer_names(architecture)
    for stored, tensor in tensors.items():
        whole, block = _whole(stored, tensor, config), re.fullmatch(r"blk\.(\d{1,6})\.(.*)", stored)
        if stored in _OUTSIDE_LAYERS:
            views[_OUTSIDE_LAYERS[stored]] = whole
        elif block and 0 <= int(block[1]) - config["num_hidden_layers"] < config["num_nextn_predict_layers"]:
            continue
        elif stored != ROPE_FACTORS:
            for inner, part in _taken_apart(source, block[2] if block else "", whole, config):
                if not block or inner not in in_layers:
                    raise CheckpointError(f"{source}: the tensor {stored!r:.80} is not supported in {architecture}")
                name = f"model.layers.{block[1]}.{in_layers[inner]}"
                for each, view in _unstacked(source, name, _restored(inner, part, architecture, config), config):
                    if (other := views.setdefault(each, view)) is not view:
                        raise CheckpointError(f"{source} is damaged: it has both {other.stored} and {stored}")
    return views


def usual_name(name: str, architecture: str) -> str:
    """Returns what a GGUF calls one of the original's tensors, for the error if it has none."""
    if not (layer := re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name)):
        return next((ours for ours, theirs in _OUTSIDE_LAYERS.items() if theirs == name), name)
    inner = re.sub(r"\.\d+\.", ".*.", layer[2])
    names = _layer_names(architecture)
    return next((f"blk.{layer[1]}.{ours}" for ours, theirs in names.items() if theirs == inner), name)


def _layer_names(architecture: str) -> Mapping[str, str]:
    if architecture == "gpt-oss":
        return _IN_GPT_OSS_LAYERS
    return _IN_GEMMA_LAYERS if architecture.startswith("gemma") else _IN_LAYERS


def _whole(stored: str, tensor: StoredTensor, config: Mapping[str, Any]) -> View:
    """Returns the view of a whole tensor. It is multiplied out to F32 where no kernel could keep its blocks."""
    cuts_blocks = (
        stored == _PER_LAYER_EMBEDDING
        and config.get("hidden_size_per_layer_input", 0) % TYPES[tensor.type].block_inputs
    )
    is_widened = cuts_blocks or (tensor.type == "MXFP4" and "_exps." not in stored)
    return View(stored, "F32" if is_widened else tensor.type, tensor.shape)


def _taken_apart(source: str, inner: str, view: View, config: Mapping[str, Any]) -> Iterator[tuple[str, View]]:
    """Yields the parts of a tensor that joins two projections, under their usual names, or else the tensor itself."""
    heights: dict[str, int] = {}
    if inner == "ffn_gate_up_exps.weight" and len(view.shape) == 3:
        count, height = view.shape[0], view.shape[1] // 2
        half = replace(view, shape=(count, height, view.shape[2]), rows=_every_other(height))
        _check_rows(source, view, count * 2 * height)
        yield "ffn_gate_exps.weight", half
        yield "ffn_up_exps.weight", replace(half, first_row=height)
        return
    if value_heads := config.get("linear_num_value_heads"):
        if inner == "ssm_ba.weight":  # Qwen3-Next's, with each key head's b and then its a
            each = value_heads // config["linear_num_key_heads"]
            half = replace(view, shape=(value_heads, view.shape[-1]), rows=_every_other(each))
            _check_rows(source, view, 2 * value_heads)
            yield "ssm_beta.weight", half
            yield "ssm_alpha.weight", replace(half, first_row=each)
            return
        values = value_heads * config["linear_value_head_dim"]
        if inner == "attn_qkv_gate.weight":
            heights = {"attn_qkv.weight": _query_and_key_rows(config) + values, "attn_gate.weight": values}
        elif inner == "ssm_beta_alpha.weight":
            heights = {"ssm_beta.weight": value_heads, "ssm_alpha.weight": value_heads}
    if not heights:
        yield inner, view
        return
    _check_rows(source, view, sum(heights.values()))
    for (name, height), first in zip(heights.items(), accumulate(heights.values(), initial=0), strict=False):
        yield name, replace(view, shape=(height, view.shape[-1]), first_row=first)


def _restored(inner: str, view: View, architecture: str, config: Mapping[str, Any]) -> View:
    """Returns the view with the original's shape, order and values."""
    module, shape = inner.partition(".")[0], view.shape
    if module in ("attn_q", "attn_k") and architecture in _PAIRED_FOR_ROPE:
        return _reordered(view, _rope_pairs(config["head_dim"]))
    if module in ("attn_k_b", "attn_v_b"):
        return replace(view, shape=(math.prod(shape[:-1]), shape[-1]))
    if module == "ffn_gate_inp_shexp" and len(shape) == 1:
        return replace(view, shape=(1, *shape))
    if module == "ssm_conv1d" and len(shape) == 2:
        view = replace(view, shape=(shape[0], 1, shape[1]))
    if module == "ssm_a":
        view = replace(view, type="F32", negated_exponential=True)
    if architecture not in ("qwen35", "qwen35moe"):
        return view
    key_heads, dim = config["linear_num_key_heads"], config["linear_value_head_dim"]
    each = config["linear_num_value_heads"] // key_heads
    if 1 in (key_heads, each):
        return view
    match module:
        case "attn_qkv" | "ssm_conv1d":
            return _reordered(view, _tiled_heads(key_heads, each, dim, _query_and_key_rows(config)))
        case "attn_gate":
            return _reordered(view, _tiled_heads(key_heads, each, dim))
        case "ssm_beta" | "ssm_alpha" | "ssm_a" | "ssm_dt":
            return _reordered(view, _tiled_heads(key_heads, each, 1))
        case "ssm_out":
            choices = (TYPES[view.type], HALVED.get(view.type), TYPES["F32"])
            kept = next(kind.name for kind in choices if kind and dim % kind.block_inputs == 0)
            return replace(view, type=kept, columns=_tiled_heads(key_heads, each, dim))
    return view


def _unstacked(source: str, name: str, view: View, config: Mapping[str, Any]) -> Iterator[tuple[str, View]]:
    if "*" not in name:
        yield name, view
        return
    count = config.get("num_experts") or config.get("n_routed_experts", 0)
    is_bias = name.endswith(".bias")
    if len(view.shape) != 3 - is_bias or view.shape[0] != count:
        raise CheckpointError(f"{source}: {view.stored} has shape {view.shape}, but its metadata has {count} experts")
    step = 1 if is_bias else view.rows(view.shape[1]) if view.rows else view.shape[1]
    for expert in range(count):
        yield (
            name.replace("*", str(expert)),
            View(view.stored, view.type, view.shape[1:], view.first_row + expert * step),
        )


def _check_rows(source: str, view: View, rows: int) -> None:
    if math.prod(view.shape[:-1]) != rows:
        raise CheckpointError(f"{source}: {view.stored} has shape {view.shape}, but its metadata implies {rows} rows")


def _query_and_key_rows(config: Mapping[str, Any]) -> int:
    return int(2 * config["linear_num_key_heads"] * config["linear_key_head_dim"])


def _reordered(view: View, order: Order) -> View:
    """Returns the view with its first axis in this order. A vector is one row."""
    return replace(view, rows=order) if len(view.shape) > 1 else replace(view, type="F32", columns=order)


def _every_other(run: int) -> Order:
    return lambda at: at + at // run * run


def _rope_pairs(head_dim: int) -> Order:
    """Returns the order in which the two rows of each RoPE pair, half a head apart in the original, are neighbours."""
    half = head_dim // 2
    return lambda at: at - at % head_dim + 2 * (at % half) + at % head_dim // half


def _tiled_heads(key_heads: int, each: int, dim: int, start: int = 0) -> Order:
    """Returns the order that has, from `start` on, every key head's first value head, then the second, and so on."""

    def order(at: Any) -> Any:
        head = (at - start) // dim
        return at + (at >= start) * (head % each * key_heads + head // each - head) * dim

    return order
