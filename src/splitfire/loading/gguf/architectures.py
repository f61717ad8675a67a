"""Turns each architecture's metadata back into a config.json, undoing llama.cpp's converter.

What the converter does not store takes the value that llama.cpp assumes. A key that no function here reads is refused.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from splitfire.loading.gguf.header import StoredTensor
from splitfire.loading.gguf.metadata import Metadata

Config = dict[str, Any]
Tensors = Mapping[str, StoredTensor]

_MAX_HEADS = 1 << 12  # and experts
_MAX_POSITIONS = (1 << 31) - 1
_SOFTMAX, _SIGMOID = 1, 2  # as expert_gating_func
# The first two concern images, `finetuned` matters only to dynamic YaRN, and the embedding gives the vocabulary's size.
_HARMLESS_KEYS = ("rope.dimension_sections", "n_deepstack_layers", "rope.scaling.finetuned", "vocab_size")
# The values at which each key changes nothing. Converters write some of them for models that make no use of them.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "pooling_type": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1,),
}


def read_architecture(metadata: Metadata) -> str:
    metadata.require("general.type", "model")
    architecture = metadata.text("general.architecture")
    if architecture not in _READERS:
        raise metadata.error(
            "general.architecture", f"{architecture!r:.80} is not supported, only {', '.join(_READERS)}"
        )
    metadata.under("prism.").refuse_unread()  # such weights expect rotated inputs
    return architecture


def read_config(metadata: Metadata, tensors: Tensors, rope_factors: Sequence[float]) -> Config:
    architecture = read_architecture(metadata)
    keys = metadata.under(architecture + ".")
    config = _common(keys, tensors)
    if architecture != "gemma4":  # whose layers differ in these
        config["intermediate_size"] = keys.count("feed_forward_length", 0, least=0) or None
        heads = config["num_attention_heads"]
        config["num_key_value_heads"] = keys.count("attention.head_count_kv", heads, most=heads)
    config["rope_parameters"] = _rope(keys, rope_factors)
    config |= _READERS[architecture](keys, config, tensors)
    for key, neutral in _NEUTRAL.items():
        keys.require(key, *neutral)
    if not config.keys() & {"num_experts_per_tok", "top_k_experts"}:
        keys.require("expert_count", 0)
        keys.require("expert_used_count", 0)
    keys.refuse_unread(*_HARMLESS_KEYS)
    return config


def _common(keys: Metadata, tensors: Tensors) -> Config:
    blocks = keys.count("block_count", most=len(tensors))
    drafts = keys.count("nextn_predict_layers", 0, least=0, most=blocks - 1)  # for multi-token prediction
    hidden, heads = keys.count("embedding_length"), keys.count("attention.head_count", most=_MAX_HEADS)
    return {
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "num_hidden_layers": blocks - drafts,
        "num_nextn_predict_layers": drafts,
        "max_position_embeddings": keys.count("context_length", most=_MAX_POSITIONS),
        "num_attention_heads": heads,
        "head_dim": keys.count("attention.key_length", hidden // heads),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in tensors,
    }


def _rope(keys: Metadata, factors: Sequence[float]) -> Config:
    rope: Config = {"rope_theta": keys.number("rope.freq_base", 10_000)}
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 1)) or 1
    original = keys.count("rope.scaling.original_context_length", 0, least=0, most=_MAX_POSITIONS) or None
    keys.require("rope.scaling.type", "none", "linear", "yarn")
    kind = keys.text("rope.scaling.type", "linear")
    if kind == "yarn":
        rope |= {
            "rope_type": kind,
            "factor": factor,
            "original_max_position_embeddings": original,
            "beta_fast": keys.number("rope.scaling.yarn_beta_fast", 32),
            "beta_slow": keys.number("rope.scaling.yarn_beta_slow", 1),
            "truncate": keys.flag("rope.scaling.yarn_truncate", True),
        }
    elif kind == "linear" and factor != 1:
        rope |= {"rope_type": kind, "factor": factor}
    if factors:
        if "rope_type" in rope:
            raise keys.error("rope.scaling.type", f"= {kind!r} is not supported beside the tensor rope_freqs.weight")
        rope |= {"rope_type": "pair_factors", "pair_factors": list(factors)}
    return rope


def _rotary_share(columns: int, head_dim: int) -> float:
    """Returns partial_rotary_factor. Half a column more keeps its product with head_dim from being rounded down."""
    return min((columns + 0.5) / head_dim, 1)


def _grouped_attention(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    keys.require("attention.value_length", config["head_dim"])
    keys.require("rope.dimension_count", config["head_dim"])
    return {"attention_bias": "blk.0.attn_output.bias" in tensors}


def _experts(keys: Metadata, gating: int, normalised: bool) -> Config:
    keys.require("expert_gating_func", gating)
    keys.require("expert_weights_norm", normalised)
    for key in ("expert_group_count", "expert_group_used_count"):
        keys.require(key, 0, 1)
    return {
        "num_experts": (count := keys.count("expert_count", most=_MAX_HEADS)),
        "num_local_experts": count,
        "num_experts_per_tok": keys.count("expert_used_count"),
        "norm_topk_prob": normalised,
    }


def _llama(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    mlp_bias = "blk.0.ffn_up.bias" in tensors
    plain = _grouped_attention(keys, config, tensors) | {"model_type": "llama", "mlp_bias": mlp_bias}
    if not keys.count("expert_count", 0, least=0):
        return plain
    return plain | _experts(keys, _SOFTMAX, normalised=True) | {"model_type": "mixtral"}


def _mistral3(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    rope = {"rope_type": "default"} | config["rope_parameters"]
    rope["llama_4_scaling_beta"] = keys.number("attention.temperature_scale", 0)
    if all_dim := keys.number("rope.scaling.yarn_log_multiplier", 0):  # not a tenth of it, as in DeepSeek's files
        rope |= {"mscale": 1.0, "mscale_all_dim": all_dim}
    return _grouped_attention(keys, config, tensors) | {"model_type": "ministral3", "rope_parameters": rope}


def _smollm3(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    mlp_bias = "blk.0.ffn_up.bias" in tensors
    own = {"model_type": "smollm3", "mlp_bias": mlp_bias, "no_rope_layers": _rope_layers(keys)}
    return _grouped_attention(keys, config, tensors) | own


def _rope_layers(keys: Metadata) -> list[bool] | None:
    return keys.items("attention.rope_pattern", bool) if keys.has("attention.rope_pattern") else None


def _qwen2(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    return _grouped_attention(keys, config, tensors) | {"model_type": "qwen2"}


def _qwen3(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    return _grouped_attention(keys, config, tensors) | {"model_type": "qwen3"}


def _qwen3_moe(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    keys.require("expert_shared_feed_forward_length", 0)
    return {
        **_grouped_attention(keys, config, tensors),
        **_experts(keys, _SOFTMAX, normalised=True),
        "model_type": "qwen3_moe",
        "moe_intermediate_size": keys.count("expert_feed_forward_length"),
    }


def _granite(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    keys.require("expert_shared_feed_forward_length", 0)
    keys.require("rope.scaling.finetuned", True)  # here it says whether there is RoPE at all
    return {
        **_grouped_attention(keys, config, tensors),
        "model_type": "granite",
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "attention_multiplier": keys.number("attention.scale", config["head_dim"] ** -0.5),
        "embedding_multiplier": keys.number("embedding_scale", 1),
        "residual_multiplier": keys.number("residual_scale", 1),
        "logits_scaling": keys.number("logit_scale"),
    }


def _granite_moe(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    return _granite(keys, config, tensors) | _experts(keys, _SOFTMAX, normalised=True) | {"model_type": "granitemoe"}


def _llama4(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    experts = _experts(keys, _SIGMOID, normalised=False)
    return {
        **_grouped_attention(keys, config, tensors),
        **experts,
        "model_type": "llama4_text",
        "intermediate_size": keys.count("expert_feed_forward_length"),
        "intermediate_size_mlp": config["intermediate_size"],
        "interleave_moe_layer_step": keys.count("interleave_moe_layer_step"),
        "no_rope_layers": _rope_layers(keys),
        "use_qk_norm": experts["num_experts"] != 128,  # which only Maverick lacks
    }


def _qwen3_5(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    keys.require("attention.value_length", config["head_dim"])
    value_heads, key = keys.count("ssm.time_step_rank", most=_MAX_HEADS), "attention.recurrent_layers"
    recurrent = keys.items(key, bool) if keys.has(key) else []
    return {
        "model_type": "qwen3_5_text",
        "partial_rotary_factor": _rotary_share(keys.count("rope.dimension_count"), config["head_dim"]),
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "full_attention_interval": keys.count("full_attention_interval", 4),
        "linear_num_key_heads": keys.count("ssm.group_count", most=value_heads),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": keys.count("ssm.state_size"),
        "linear_value_head_dim": keys.count("ssm.inner_size", least=value_heads) // value_heads,
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
    }


def _qwen3_5_moe(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    """Also reads Qwen3-Next, whose projections the converter cuts up as Qwen3.5's are."""
    return {
        **_qwen3_5(keys, config, tensors),
        **_experts(keys, _SOFTMAX, normalised=True),
        "model_type": "qwen3_5_moe_text",
        "moe_intermediate_size": keys.count("expert_feed_forward_length"),
        "shared_expert_intermediate_size": keys.count("expert_shared_feed_forward_length"),
    }


def _deepseek(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    """Also reads GLM-4.7-Flash, whose files do not state their gating. Only sigmoid routers have a bias."""
    usual = _SIGMOID if any(name.endswith(".exp_probs_b.bias") for name in tensors) else _SOFTMAX
    if keys.count("expert_gating_func", usual, least=0) != _SIGMOID:
        raise keys.error("expert_gating_func", "must be 2 (sigmoid): DeepSeek-V2's softmax routing is not supported")
    rope_dim, rope = keys.count("rope.dimension_count"), config["rope_parameters"]
    # Files from before llama.cpp absorbed the latent's projections have the heads' sizes under the plain keys.
    key_dim = keys.count("attention.key_length_mla", config["head_dim"])
    value_dim = keys.count("attention.value_length_mla", keys.count("attention.value_length"))
    if mscale := round(10 * keys.number("rope.scaling.yarn_log_multiplier", 0), 6):
        rope = rope | {"mscale": mscale, "mscale_all_dim": mscale}
    return {
        "model_type": "deepseek_v3",
        "rope_parameters": rope,
        "q_lora_rank": keys.count("attention.q_lora_rank", 0, least=0) or None,
        "kv_lora_rank": keys.count("attention.kv_lora_rank"),
        "qk_nope_head_dim": key_dim - rope_dim,
        "qk_rope_head_dim": rope_dim,
        "v_head_dim": value_dim,
        **_sigmoid_experts(keys),
    }


def _glm4_moe(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    keys.require("attention.value_length", config["head_dim"])
    keys.require("expert_gating_func", _SIGMOID)
    return {
        "model_type": "glm4_moe",
        "partial_rotary_factor": _rotary_share(keys.count("rope.dimension_count"), config["head_dim"]),
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "use_qk_norm": "blk.0.attn_q_norm.weight" in tensors,
        **_sigmoid_experts(keys),
    }


def _sigmoid_experts(keys: Metadata) -> Config:
    width, shared = keys.count("expert_feed_forward_length"), keys.count("expert_shared_count", least=0)
    keys.require("expert_shared_feed_forward_length", width * shared)
    return {
        "first_k_dense_replace": keys.count("leading_dense_block_count", 0, least=0),
        "moe_intermediate_size": width,
        "n_routed_experts": keys.count("expert_count", most=_MAX_HEADS),
        "n_shared_experts": shared,
        "num_experts_per_tok": keys.count("expert_used_count"),
        "n_group": keys.count("expert_group_count", 1),
        "topk_group": keys.count("expert_group_used_count", 1),
        "norm_topk_prob": keys.flag("expert_weights_norm", False),
        "routed_scaling_factor": keys.number("expert_weights_scale", 1),
    }


def _gpt_oss(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    rope = config["rope_parameters"]
    keys.require("rope.freq_base_swa", rope["rope_theta"])
    if rope.get("rope_type") == "yarn":  # the files from before this key are of models that do not truncate
        rope = rope | {"truncate": keys.flag("rope.scaling.yarn_truncate", False)}
    return {
        **_grouped_attention(keys, config, tensors),
        **_experts(keys, _SOFTMAX, normalised=True),
        **_windows(keys, config, period=2),
        "model_type": "gpt_oss",
        "rope_parameters": rope,
        "intermediate_size": keys.count("expert_feed_forward_length"),
        "swiglu_limit": 7.0,
    }


def _windows(keys: Metadata, config: Config, period: int) -> Config:
    """Reads the sliding window and its layers. Unless the file says otherwise, each `period` ends in full attention."""
    depth, key = config["num_hidden_layers"], "attention.sliding_window_pattern"
    window = keys.count("attention.sliding_window", 0, least=0, most=_MAX_POSITIONS)
    if keys.is_array(key):
        slides = keys.items(key, bool, depth)
    else:
        slides = [(index + 1) % keys.count(key, period) > 0 for index in range(depth)]
    kinds = ["sliding_attention" if each and window else "full_attention" for each in slides]
    return {"sliding_window": window or None, "layer_types": kinds}


def _gemma(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    local = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", 10_000)}
    scaled = {"rope_type": "default"} | config["rope_parameters"]
    return {
        **_grouped_attention(keys, config, tensors),
        **_windows(keys, config, period=6),
        "rope_parameters": {"full_attention": scaled, "sliding_attention": local},
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0) or None,
    }


def _gemma3(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    # No key holds the scale of the scores. As llama.cpp does, this knows the 27B, which has its own, by its depth.
    is_27b = config["num_hidden_layers"] == 62
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return _gemma(keys, config, tensors) | {"model_type": "gemma3_text", "query_pre_attn_scalar": scalar}


def _gemma4(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    own, depth, head_dim = (
        _gemma(keys, config, tensors),
        config["num_hidden_layers"],
        keys.count("attention.key_length_swa"),
    )
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        keys.require(key, head_dim)
    # Proportional RoPE is stored as a factor for each pair: 1 if it turns, and a huge one if it does not.
    full = own["rope_parameters"]["full_attention"]
    factors = full.get("pair_factors", [])
    turning = factors.count(1)
    if 2 * len(factors) != config["head_dim"] or not turning or min(factors[turning:], default=1e30) < 1e29:
        raise keys.error("rope.dimension_count", "needs a tensor rope_freqs.weight that describes proportional RoPE")
    share = _rotary_share(2 * turning, config["head_dim"])
    proportional = {"rope_type": "proportional", "rope_theta": full["rope_theta"], "partial_rotary_factor": share}

    kinds, shared = own["layer_types"], keys.count("attention.shared_kv_layers", 0, least=0, most=depth - 1)
    kv_heads = keys.counts("attention.head_count_kv", depth, config["num_attention_heads"])
    by_kind = dict(zip(kinds, kv_heads, strict=True))
    if kv_heads != [by_kind[kind] for kind in kinds]:
        raise keys.error("attention.head_count_kv", "must be the same for all layers of one kind")
    widths = keys.counts("feed_forward_length", depth)
    doubled = widths[-1] != widths[0]
    if widths != [widths[0]] * (depth - shared) + [widths[0] * (1 + doubled)] * shared:
        raise keys.error("feed_forward_length", "may differ only by being doubled in the layers that share KV")
    first_full = kinds.index("full_attention") if "full_attention" in kinds else 0
    own |= {
        "model_type": "gemma4_text",
        "rope_parameters": own["rope_parameters"] | {"full_attention": proportional},
        "head_dim": head_dim,
        "global_head_dim": config["head_dim"],
        "num_key_value_heads": by_kind.get("sliding_attention", kv_heads[0]),
        "num_global_key_value_heads": kv_heads[first_full],
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in tensors,
        "num_kv_shared_layers": shared,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": doubled,
        "hidden_size_per_layer_input": keys.count("embedding_length_per_layer_input", 0, least=0),
        "vocab_size_per_layer_input": config["vocab_size"],
    }
    expert_width = keys.count("expert_feed_forward_length", 0, least=0)
    if not (experts := keys.count("expert_count", 0, least=0, most=_MAX_HEADS)):
        return own
    top_k = keys.count("expert_used_count")
    return own | {
        "enable_moe_block": True,
        "num_experts": experts,
        "top_k_experts": top_k,
        "moe_intermediate_size": expert_width,
    }


_READERS: dict[str, Callable[[Metadata, Config, Tensors], Config]] = {
    "deepseek2": _deepseek,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "glm4moe": _glm4_moe,
    "gpt-oss": _gpt_oss,
    "granite": _granite,
    "granitemoe": _granite_moe,
    "llama": _llama,
    "llama4": _llama4,
    "mistral3": _mistral3,
    "qwen2": _qwen2,
    "qwen2vl": _qwen2,
    "qwen3": _qwen3,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "qwen3moe": _qwen3_moe,
    "qwen3next": _qwen3_5_moe,
    "qwen3vl": _qwen3,
    "qwen3vlmoe": _qwen3_moe,
    "smollm3": _smollm3,
}
