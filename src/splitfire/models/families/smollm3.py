"""SmolLM3: Llama with no RoPE in every fourth layer."""

from dataclasses import replace

from splitfire.models.families.common import (
    Family,
    grouped_attention,
    layer_kinds,
    model_spec,
    rope_layers,
    sliding_window,
)
from splitfire.models.families.rope import read_rope
from splitfire.models.layers.mlp import DenseMlp
from splitfire.models.settings import Settings
from splitfire.models.spec import LayerSpec, ModelSpec


def smollm3(config: Settings) -> ModelSpec:
    config = config.with_defaults(num_key_value_heads=4, tie_word_embeddings=True, sliding_window=None)
    attention, has_rope = grouped_attention(config), rope_layers(config)
    window = sliding_window(config) if config.flag("use_sliding_window", False) else None
    windowed = layer_kinds(config, "sliding_attention")
    if any(windowed) and not window:  # `transformers` then has a window or not, by its attention kernel
        raise config.error("layer_types has 'sliding_attention', which needs use_sliding_window and sliding_window")
    mlp = DenseMlp(config.count("intermediate_size"), config.flag("mlp_bias", False))
    layers = [
        LayerSpec(replace(attention, rope=rotates, window=window if slides else None), mlp)
        for rotates, slides in zip(has_rope, windowed or [not each for each in has_rope], strict=True)
    ]
    return model_spec(config, read_rope(config, attention.head_dim, 2_000_000, interleaved=False), 1e-6, layers)


FAMILIES = [Family("smollm3", smollm3, settings=("no_rope_layers", "sliding_window", "layer_types"))]
