"""Qwen2, Qwen3 and Qwen3-MoE."""

from dataclasses import replace

from splitfire.kernels.shapes import Routing
from splitfire.kv.spec import Window
from splitfire.models.families.common import (
    Family,
    checked_routing,
    grouped_attention,
    layer_kinds,
    model_spec,
    sliding_window,
)
from splitfire.models.families.rope import read_rope
from splitfire.models.layers.attention import GroupedAttention
from splitfire.models.layers.mlp import DenseMlp
from splitfire.models.layers.moe import ExpertMlp
from splitfire.models.settings import Settings
from splitfire.models.spec import LayerSpec, ModelSpec


def qwen2(config: Settings, default_theta: float = 10_000) -> ModelSpec:
    return _dense(config, replace(grouped_attention(config), bias=True, out_bias=False), default_theta)


def qwen3(config: Settings, default_theta: float = 10_000) -> ModelSpec:
    return _dense(config, replace(grouped_attention(config, 128), qk_norm=True), default_theta)


def qwen3_moe(config: Settings, default_theta: float = 10_000) -> ModelSpec:
    attention = replace(grouped_attention(config), qk_norm=True, window=_window(config))
    count = config.count("num_local_experts" if config.has("num_local_experts") else "num_experts")
    normalise = config.flag("norm_topk_prob", False)
    routing = Routing(count, config.count("num_experts_per_tok"), normalise=normalise, softmax=True)
    width = config.count("moe_intermediate_size")
    experts = ExpertMlp(checked_routing(config, routing), width, None, weighs_input=False)
    step, dense_layers = config.count("decoder_sparse_step", 1), config.items("mlp_only_layers")
    mlps = [
        DenseMlp(config.count("intermediate_size")) if index in dense_layers or (index + 1) % step else experts
        for index in range(config.count("num_hidden_layers"))
    ]
    rope = read_rope(config, attention.head_dim, default_theta, interleaved=False)
    return model_spec(config, rope, 1e-6, [LayerSpec(attention, mlp) for mlp in mlps])


def _dense(config: Settings, attention: GroupedAttention, default_theta: float) -> ModelSpec:
    window, mlp = _window(config), DenseMlp(config.count("intermediate_size"))
    first, depth = config.count("max_window_layers", 28, least=0), config.count("num_hidden_layers")
    windowed = layer_kinds(config, "sliding_attention") or [index >= first for index in range(depth)]
    layers = [LayerSpec(replace(attention, window=window if each else None), mlp) for each in windowed]
    return model_spec(config, read_rope(config, attention.head_dim, default_theta, interleaved=False), 1e-6, layers)


def _window(config: Settings) -> Window | None:
    return sliding_window(config) if config.flag("use_sliding_window", False) else None


FAMILIES = [
    Family("qwen2", qwen2, settings=("sliding_window", "layer_types")),
    Family("qwen3", qwen3, settings=("sliding_window", "layer_types")),
    Family("qwen3_moe", qwen3_moe, settings=("sliding_window",)),
]
