"""DeepSeek-V3, which is also Kimi's text model."""

from splitfire.kernels.shapes import Routing
from splitfire.models.families.common import Family, checked_routing, model_spec
from splitfire.models.families.rope import read_rope, rope_section, yarn_gain
from splitfire.models.layers.mla import LatentAttention
from splitfire.models.layers.mlp import DenseMlp
from splitfire.models.layers.moe import ExpertMlp
from splitfire.models.rope import Rope
from splitfire.models.settings import Settings
from splitfire.models.spec import LayerSpec, ModelSpec


def deepseek_v3(config: Settings) -> ModelSpec:
    (attention, rope), experts = latent_attention(config), sigmoid_experts(config)
    dense, dense_layers = DenseMlp(config.count("intermediate_size")), config.count("first_k_dense_replace", least=0)
    depth = config.count("num_hidden_layers")
    return model_spec(
        config, rope, 1e-6, [LayerSpec(attention, dense if i < dense_layers else experts) for i in range(depth)]
    )


def latent_attention(config: Settings) -> tuple[LatentAttention, Rope]:
    config.require("attention_bias", False)
    nope_dim, rope_dim = config.count("qk_nope_head_dim"), config.count("qk_rope_head_dim")
    rope = read_rope(config, rope_dim, 10_000, config.flag("rope_interleave", True))
    scale, section = (nope_dim + rope_dim) ** -0.5, rope_section(config)
    if rope.scaling and section.values.get("mscale_all_dim"):
        scale *= yarn_gain(section, section.number("mscale_all_dim")) ** 2
    attention = LatentAttention(
        heads=config.count("num_attention_heads"),
        query_rank=config.count("q_lora_rank") if config.has("q_lora_rank") else None,
        kv_rank=config.count("kv_lora_rank"),
        nope_dim=nope_dim,
        rope_dim=rope_dim,
        value_dim=config.count("v_head_dim"),
        scale=scale,
        norm_eps=1e-6,  # the latents' norms do not follow rms_norm_eps
    )
    return attention, rope


def sigmoid_experts(config: Settings) -> ExpertMlp:
    """Reads experts that are chosen in groups, by sigmoid scores plus a bias, and the shared ones."""
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    config.require("moe_layer_freq", 1)
    routing = Routing(
        experts=config.count("n_routed_experts"),
        top_k=config.count("num_experts_per_tok"),
        groups=config.count("n_group"),
        top_groups=config.count("topk_group"),
        biased=True,
        normalise=config.flag("norm_topk_prob", True),
        scale=config.number("routed_scaling_factor"),
    )
    width = config.count("moe_intermediate_size")
    shared_width = width * config.count("n_shared_experts", least=0)
    shared = DenseMlp(shared_width) if shared_width else None
    return ExpertMlp(checked_routing(config, routing), width, shared, weighs_input=False)


FAMILIES = [
    Family(
        "deepseek_v3",
        deepseek_v3,
        aliases=("kimi_k2",),
        wrappers=("kimi_k25",),
        settings=("rope_interleave", "routed_scaling_factor"),
    )
]
