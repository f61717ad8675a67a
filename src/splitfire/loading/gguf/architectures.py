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
# M-RoPE is plain RoPE on text, `finetuned` matters only to dynamic YaRN, and the embedding gives the vocabulary's size.
_HARMLESS_KEYS = ("rope.dimension_sections", "rope.scaling.finetuned", "vocab_size")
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
    config["rope_parameters"] = _rope(keys, rope_factors)
    config |= _READERS[architecture](keys, config, tensors)
    for key, neutral in _NEUTRAL.items():
        keys.require(key, *neutral)
    if "num_experts_per_tok" not in config:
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
        "intermediate_size": keys.count("feed_forward_length", 0, least=0) or None,
        "num_attention_heads": heads,
        "num_key_value_heads": keys.count("attention.head_count_kv", heads, most=heads),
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
    return _grouped_attention(keys, config, tensors) | {"model_type": "llama", "mlp_bias": mlp_bias}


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


def _granite_moe(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    keys.require("expert_shared_feed_forward_length", 0)
    keys.require("rope.scaling.finetuned", True)  # here it says whether there is RoPE at all
    return {
        **_grouped_attention(keys, config, tensors),
        **_experts(keys, _SOFTMAX, normalised=True),
        "model_type": "granitemoe",
        "attention_multiplier": keys.number("attention.scale", config["head_dim"] ** -0.5),
        "embedding_multiplier": keys.number("embedding_scale", 1),
        "residual_multiplier": keys.number("residual_scale", 1),
        "logits_scaling": keys.number("logit_scale"),
    }


def _llama4(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    experts, pattern = _experts(keys, _SIGMOID, normalised=False), "attention.rope_pattern"
    return {
        **_grouped_attention(keys, config, tensors),
        **experts,
        "model_type": "llama4_text",
        "intermediate_size": keys.count("expert_feed_forward_length"),
        "intermediate_size_mlp": config["intermediate_size"],
        "interleave_moe_layer_step": keys.count("interleave_moe_layer_step"),
        "no_rope_layers": keys.items(pattern, bool) if keys.has(pattern) else None,
        "use_qk_norm": experts["num_experts"] != 128,  # which only Maverick lacks
    }


def _qwen3_5(keys: Metadata, config: Config, tensors: Tensors) -> Config:
    keys.require("attention.value_length", config["head_dim"])
    value_heads, key = keys.count("ssm.time_step_rank", most=_MAX_HEADS), "attention.recurrent_layers"
    recurrent = keys.items(key, bool) if keys.has(key) else []
    # Half a column more keeps the product with head_dim from being rounded down.
    rotated = (keys.count("rope.dimension_count") + 0.5) / config["head_dim"]
    return {
        "model_type": "qwen3_5_text",
        "partial_rotary_factor": min(rotated, 1),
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
    if keys.count("expert_gating_func", _SOFTMAX, least=0) != _SIGMOID:
        raise keys.error("expert_gating_func", "must be 2 (sigmoid): DeepSeek-V2's softmax routing is not supported")
    rope_dim, rope = keys.count("rope.dimension_count"), config["rope_parameters"]
    # Files from before llama.cpp absorbed the latent's projections have the heads' sizes under the plain keys.
    key_dim = keys.count("attention.key_length_mla", config["head_dim"])
    value_dim = keys.count("attention.value_length_mla", keys.count("attention.value_length"))
    width, shared = keys.count("expert_feed_forward_length"), keys.count("expert_shared_count", least=0)
    keys.require("expert_shared_feed_forward_length", width * shared)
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


_READERS: dict[str, Callable[[Metadata, Config, Tensors], Config]] = {
    "deepseek2": _deepseek,
    "granitemoe": _granite_moe,
    "llama": _llama,
    "llama4": _llama4,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "qwen3moe": _qwen3_moe,
    "qwen3next": _qwen3_5_moe,
}
