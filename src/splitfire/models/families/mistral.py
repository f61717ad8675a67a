"""Mistral, Ministral 3 and Mixtral. Mistral 3 is either of the first two inside a vision model."""

from dataclasses import replace

from splitfire.kernels.shapes import Routing
from splitfire.models.families.common import (
    Family,
    checked_routing,
    grouped_attention,
    layer_kinds,
    model_spec,
    sliding_window,
)
from splitfire.models.families.rope import original_positions, read_rope, rope_section
from splitfire.models.layers.attention import GroupedAttention, QueryTemperature
from splitfire.models.layers.mlp import DenseMlp
from splitfire.models.layers.moe import ExpertMlp
from splitfire.models.settings import Settings
from splitfire.models.spec import LayerSpec, ModelSpec
from splitfire.models.tensor_names import TensorNames

_BETA = "llama_4_scaling_beta"


def mistral(config: Settings) -> ModelSpec:
    attention, mlp = _attention(config), DenseMlp(config.count("intermediate_size"))
    windowed = layer_kinds(config, "sliding_attention") or [True] * config.count("num_hidden_layers")
    layers = [LayerSpec(attention if each else replace(attention, window=None), mlp) for each in windowed]
    return model_spec(config, read_rope(config, attention.head_dim, 10_000, interleaved=False), 1e-6, layers)


def ministral3(config: Settings) -> ModelSpec:
    config = config.with_defaults(head_dim=128, sliding_window=None)
    attention, section = _attention(config), rope_section(config)
    if not section.values["rope_type"]:  # `transformers` would assume the 8B model's YaRN
        raise config.error("rope_parameters is missing, or lacks its rope_type")
    if section.values.get(_BETA):
        temperature = QueryTemperature(original_positions(config), section.number(_BETA), from_zero=True)
        attention = replace(attention, temperature=temperature)
    layer = LayerSpec(attention, DenseMlp(config.count("intermediate_size")))
    rope = read_rope(config, attention.head_dim, 10_000, interleaved=False, scales_queries=True)
    return model_spec(config, rope, 1e-5, [layer] * config.count("num_hidden_layers"))


def mixtral(config: Settings) -> ModelSpec:
    config.require("norm_topk_prob", True)
    attention = _attention(config.with_defaults(sliding_window=None))
    count = config.count("num_experts" if config.has("num_experts") else "num_local_experts")
    routing = checked_routing(config, Routing(count, config.count("num_experts_per_tok"), normalise=True, softmax=True))
    layer = LayerSpec(attention, ExpertMlp(routing, config.count("intermediate_size"), None, weighs_input=False))
    rope = read_rope(config, attention.head_dim, 1_000_000, interleaved=False)
    return replace(
        model_spec(config, rope, 1e-5, [layer] * config.count("num_hidden_layers")),
        names=TensorNames(mlp="block_sparse_moe.", expert_modules=("w1", "w3", "w2")),
    )


def _attention(config: Settings) -> GroupedAttention:
    return replace(grouped_attention(config), bias=False, out_bias=False, window=sliding_window(config))


FAMILIES = [
    Family(
        "mistral", mistral, aliases=("ministral",), wrappers=("mistral3",), settings=("sliding_window", "layer_types")
    ),
    Family("ministral3", ministral3, wrappers=("mistral3",), settings=("sliding_window",)),
    Family("mixtral", mixtral, settings=("sliding_window",)),
]
