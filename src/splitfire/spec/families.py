"""Reads each family's config.json into a ModelSpec."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from splitfire.spec.model import (
    DenseMlp,
    ExpertMlp,
    GroupedAttention,
    LatentAttention,
    LayerSpec,
    ModelSpec,
    QueryTemperature,
    Rope,
    Routing,
    Window,
)
from splitfire.spec.rope import read_rope, rope_section, yarn_gain
from splitfire.spec.settings import Settings
from splitfire.spec.source import read_json


def read_spec(folder: Path) -> ModelSpec:
    path = folder / "config.json"
    config = Settings(read_json(path), str(path))
    family = config.values.get("model_type")
    if not isinstance(family, str) or family not in _READERS:
        raise config.error(f"the architecture {family!r} is not supported, only {', '.join(_READERS)}")
    for name in config.items("architectures"):
        if not str(name).endswith("ForCausalLM"):
            raise config.error(f"the architecture {name!r} is not supported: it does not generate text")
    if config.has("quantization_config"):
        raise config.error("quantization_config is not supported: weights must be bf16, fp16 or fp32")
    config.require("hidden_act", "silu", "swish")
    return _READERS[family](config)


def _llama(config: Settings) -> ModelSpec:
    attention = _grouped_attention(config)
    layer = LayerSpec(attention, DenseMlp(config.count("intermediate_size"), config.flag("mlp_bias", False)))
    rope = read_rope(config, attention.head_width, 10_000, interleaved=False)
    return _model(config, rope, 1e-6, [layer] * config.count("num_hidden_layers"))


def _llama4(config: Settings) -> ModelSpec:
    depth, attention = config.count("num_hidden_layers"), _grouped_attention(config)
    # Despite its name, a 1 in no_rope_layers marks a layer that has RoPE.
    interval = config.count("no_rope_layer_interval", 4)
    has_rope = config.items("no_rope_layers") or [(index + 1) % interval for index in range(depth)]
    chunked = [kind == "chunked_attention" for kind in config.items("layer_types")] or has_rope
    if min(len(has_rope), len(chunked)) < depth:
        raise config.error(f"no_rope_layers and layer_types must cover all {depth} layers")
    unchunked = config.values.get("attention_chunk_size", ...) is None
    window = None if unchunked else Window(config.count("attention_chunk_size", 8192), chunked=True)
    temperature = QueryTemperature(config.count("floor_scale", 8192), config.number("attn_scale", 0.1))
    tuned = config.flag("attn_temperature_tuning", True)

    step, width = config.count("interleave_moe_layer_step", 1), config.count("intermediate_size")
    sparse = config.items("moe_layers") if config.has("moe_layers") else range(step - 1, depth, step)
    routing = _checked(config, Routing(config.count("num_local_experts"), config.count("num_experts_per_tok")))
    experts = ExpertMlp(routing, width, DenseMlp(width), weighs_input=True)
    layers = [
        LayerSpec(
            replace(
                attention,
                rope=bool(has_rope[index]),
                qk_norm=bool(has_rope[index]) and config.flag("use_qk_norm", True),
                window=window if chunked[index] else None,
                temperature=temperature if tuned and not has_rope[index] else None,
            ),
            experts if index in sparse else DenseMlp(config.count("intermediate_size_mlp")),
        )
        for index in range(depth)
    ]
    return _model(config, read_rope(config, attention.head_width, 500_000, interleaved=True), 1e-5, layers)


def _deepseek_v3(config: Settings) -> ModelSpec:
    config.require("attention_bias", False)
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    config.require("moe_layer_freq", 1)
    plain_width, rope_width = config.count("qk_nope_head_dim"), config.count("qk_rope_head_dim")
    rope = read_rope(config, rope_width, 10_000, config.flag("rope_interleave", True))
    scale, section = (plain_width + rope_width) ** -0.5, rope_section(config)
    if rope.scaling and section.values.get("mscale_all_dim"):
        scale *= yarn_gain(section, section.number("mscale_all_dim")) ** 2
    attention = LatentAttention(
        heads=config.count("num_attention_heads"),
        query_rank=config.count("q_lora_rank") if config.has("q_lora_rank") else None,
        kv_rank=config.count("kv_lora_rank"),
        plain_width=plain_width,
        rope_width=rope_width,
        value_width=config.count("v_head_dim"),
        scale=scale,
        norm_eps=1e-6,  # the latents' norms do not follow rms_norm_eps
    )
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
    shared = DenseMlp(width * config.count("n_shared_experts"))
    experts = ExpertMlp(_checked(config, routing), width, shared, weighs_input=False)
    dense, dense_layers = DenseMlp(config.count("intermediate_size")), config.count("first_k_dense_replace", least=0)
    depth = config.count("num_hidden_layers")
    return _model(
        config, rope, 1e-6, [LayerSpec(attention, dense if i < dense_layers else experts) for i in range(depth)]
    )


def _grouped_attention(config: Settings) -> GroupedAttention:
    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.error(f"num_attention_heads ({heads}) is not a multiple of num_key_value_heads ({kv_heads})")
    head_width = config.count("head_dim", config.count("hidden_size") // heads)
    return GroupedAttention(heads, kv_heads, head_width, config.flag("attention_bias", False))


def _checked(config: Settings, routing: Routing) -> Routing:
    group, remainder = divmod(routing.experts, routing.groups)
    if remainder or routing.top_groups > routing.groups or routing.top_k > routing.top_groups * group:
        raise config.error(f"num_experts_per_tok and the expert groups do not fit {routing.experts} experts")
    return routing


def _model(config: Settings, rope: Rope, default_eps: float, layers: list[LayerSpec]) -> ModelSpec:
    return ModelSpec(
        family=config.values["model_type"],
        vocab_size=config.count("vocab_size"),
        hidden=config.count("hidden_size"),
        max_positions=config.count("max_position_embeddings"),
        norm_eps=config.number("rms_norm_eps", default_eps),
        tied_head=config.flag("tie_word_embeddings", False),
        rope=rope,
        layers=tuple(layers),
        draft_layers=config.count("num_nextn_predict_layers", config.count("num_mtp_layers", 0, least=0), least=0),
    )


_READERS: dict[str, Callable[[Settings], ModelSpec]] = {
    "llama": _llama,
    "llama4_text": _llama4,
    "deepseek_v3": _deepseek_v3,
}
