"""Llama, up to 3.3."""

from splitfire.models.families.common import Family, grouped_attention, model_spec
from splitfire.models.families.rope import read_rope
from splitfire.models.layers.mlp import DenseMlp
from splitfire.models.settings import Settings
from splitfire.models.spec import LayerSpec, ModelSpec


def llama(config: Settings) -> ModelSpec:
    attention = grouped_attention(config)
    layer = LayerSpec(attention, DenseMlp(config.count("intermediate_size"), config.flag("mlp_bias", False)))
    rope = read_rope(config, attention.head_dim, 10_000, interleaved=False)
    return model_spec(config, rope, 1e-6, [layer] * config.count("num_hidden_layers"))


FAMILIES = [Family("llama", llama)]
