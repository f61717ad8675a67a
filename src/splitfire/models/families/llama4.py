"""Llama 4's text model."""

from dataclasses import replace

from splitfire.kernels.shapes import Routing
from splitfire.kv.spec import Window
from splitfire.models.families.common import (
    Family,
    checked_routing,
    grouped_attention,
    layer_kinds,
    model_spec,
    rope_layers,
)
from splitfire.models.families.rope import read_rope
from splitfire.models.layers.attention import QueryTemperature
from splitfire.models.layers.mlp import DenseMlp
from splitfire.models.layers.moe import ExpertMlp
from splitfire.models.settings import Settings
from splitfire.models.spec import LayerSpec, ModelSpec
from splitfire.models.tensor_names import FUSED_EXPERTS, TensorNames


def llama4(config: Settings) -> ModelSpec:
    depth, attention = config.count("num_hidden_layers"), grouped_attention(config, 128)
    has_rope = rope_layers(config)
    chunked = layer_kinds(config, "chunked_attention") or has_rope
    unchunked = config.values.get("attention_chunk_size", ...) is None
    window = None if unchunked else Window(config.count("attention_chunk_size", 8192), chunked=True)
    temperature = QueryTemperature(config.count("floor_scale", 8192), config.number("attn_scale", 0.1))
    tuned = config.flag("attn_temperature_tuning", True)

    step, width = config.count("interleave_moe_layer_step", 1), config.count("intermediate_size")
    sparse = config.items("moe_layers") if config.has("moe_layers") else range(step - 1, depth, step)
    routing = checked_routing(config, Routing(config.count("num_local_experts"), config.count("num_experts_per_tok")))
    experts = ExpertMlp(routing, width, DenseMlp(width), weighs_input=True)
    layers = [
        LayerSpec(
            replace(
                attention,
                rope=has_rope[index],
                qk_l2_norm=has_rope[index] and config.flag("use_qk_norm", True),
                window=window if chunked[index] else None,
                temperature=temperature if tuned and not has_rope[index] else None,
            ),
            experts if index in sparse else DenseMlp(config.count("intermediate_size_mlp")),
        )
        for index in range(depth)
    ]
    # To be quantised, the experts are taken apart into linear modules.
    stacks = None if config.has("quantization_config") else FUSED_EXPERTS
    return replace(
        model_spec(config, read_rope(config, attention.head_dim, 500_000, interleaved=True), 1e-5, layers),
        names=TensorNames(
            mlp="feed_forward.", router="router", shared_expert="shared_expert.", stacks=stacks, stacks_transposed=True
        ),
    )


FAMILIES = [
    Family(
        "llama4_text", llama4, wrappers=("llama4",), settings=("attention_chunk_size", "no_rope_layers", "layer_types")
    )
]
