"""Llama, and Mistral and Granite-MoE, which differ little from it."""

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
from splitfire.models.families.rope import read_rope
from splitfire.models.layers.mlp import DenseMlp
from splitfire.models.layers.moe import ExpertMlp
from splitfire.models.settings import Settings
from splitfire.models.spec import LayerSpec, ModelSpec
from splitfire.models.tensor_names import TensorNames


def llama(config: Settings) -> ModelSpec:
    attention = grouped_attention(config)
    layer = LayerSpec(attention, DenseMlp(config.count("intermediate_size"), config.flag("mlp_bias", False)))
    rope = read_rope(config, attention.head_dim, 10_000, interleaved=False)
    return model_spec(config, rope, 1e-6, [layer] * config.count("num_hidden_layers"))


def mistral(config: Settings) -> ModelSpec:
    attention, window = replace(grouped_attention(config), bias=False, out_bias=False), sliding_window(config)
    mlp = DenseMlp(config.count("intermediate_size"))
    windowed = layer_kinds(config, "sliding_attention") or [True] * config.count("num_hidden_layers")
    layers = [LayerSpec(replace(attention, window=window if each else None), mlp) for each in windowed]
    return model_spec(config, read_rope(config, attention.head_dim, 10_000, interleaved=False), 1e-6, layers)


def granite_moe(config: Settings) -> ModelSpec:
    attention = replace(grouped_attention(config), scale=config.number("attention_multiplier", 1))
    count, top_k = config.count("num_local_experts"), config.count("num_experts_per_tok")
    routing = checked_routing(config, Routing(count, top_k, normalise=True, softmax=True))
    layer = LayerSpec(attention, ExpertMlp(routing, config.count("intermediate_size"), None, weighs_input=False))
    rope = read_rope(config, attention.head_dim, 10_000, interleaved=False)
    return replace(
        model_spec(config, rope, 1e-6, [layer] * config.count("num_hidden_layers")),
        embedding_scale=config.number("embedding_multiplier", 1),
        residual_scale=config.number("residual_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
        names=TensorNames(
            mlp="block_sparse_moe.", router="router.layer", stacks=("input_linear.weight", "output_linear.weight")
        ),
    )


FAMILIES = [
    Family("llama", llama),
    Family("mistral", mistral, settings=("sliding_window", "layer_types")),
    Family(
        "granitemoe",
        granite_moe,
        settings=("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"),
    ),
]
