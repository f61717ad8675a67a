"""GLM-4 MoE (GLM-4.5 to 4.7), and GLM-4.7-Flash. Both have DeepSeek-V3's experts, and Flash has its MLA too."""

from dataclasses import replace

from splitfire.models.families.common import Family, grouped_attention, model_spec
from splitfire.models.families.deepseek import latent_attention, sigmoid_experts
from splitfire.models.families.rope import read_rope
from splitfire.models.layers.base import Mixer
from splitfire.models.layers.mlp import DenseMlp
from splitfire.models.rope import Rope
from splitfire.models.settings import Settings
from splitfire.models.spec import LayerSpec, ModelSpec

_DEFAULTS = {"n_group": 1, "topk_group": 1, "n_shared_experts": 1, "first_k_dense_replace": 1, "num_mtp_layers": 1}


def glm4_moe(config: Settings) -> ModelSpec:
    config = config.with_defaults(routed_scaling_factor=1, **_DEFAULTS)
    config.require("mlp_layer_types", [])
    attention = replace(grouped_attention(config), out_bias=False, qk_norm=config.flag("use_qk_norm", False))
    rope = read_rope(config, attention.head_dim, 10_000, interleaved=False, default_partial=0.5)
    return _model(config, attention, rope)


def glm4_moe_lite(config: Settings) -> ModelSpec:
    config = config.with_defaults(routed_scaling_factor=1.8, q_lora_rank=768, **_DEFAULTS)
    return _model(config, *latent_attention(config))


def _model(config: Settings, attention: Mixer, rope: Rope) -> ModelSpec:
    depth, dense_layers = config.count("num_hidden_layers"), config.count("first_k_dense_replace", least=0)
    kinds = config.items("mlp_layer_types") or ["dense" if index < dense_layers else "sparse" for index in range(depth)]
    if len(kinds) < depth or not all(kind in ("dense", "sparse") for kind in kinds):
        raise config.error(f"mlp_layer_types must be 'dense' or 'sparse' for each of {depth} layers")
    dense, experts = DenseMlp(config.count("intermediate_size")), sigmoid_experts(config)
    layers = [LayerSpec(attention, dense if kind == "dense" else experts) for kind in kinds[:depth]]
    return model_spec(config, rope, 1e-5, layers)


FAMILIES = [
    Family("glm4_moe", glm4_moe, settings=("routed_scaling_factor",)),
    Family("glm4_moe_lite", glm4_moe_lite, settings=("rope_interleave", "routed_scaling_factor")),
]
