"""Refuses settings that change the arithmetic in `transformers` or vLLM, where a family's reader would drop them.

Real configs carry all manner of keys from training tools, so at their top level an unknown key is no error.
"""

from collections.abc import Collection

from splitfire.files import INDEX, WEIGHTS
from splitfire.kv.spec import KvSpec
from splitfire.models.settings import Settings
from splitfire.models.spec import ModelSpec

# The values at which each setting changes nothing, beside null.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "hidden_activation": ("silu", "swish"),
    "transformers_weights": (WEIGHTS, INDEX),
    "per_layer_config": ({},),
    "no_rope_layers": ([],),
    "is_causal": (True,),
    **dict.fromkeys(
        ("use_bidirectional_attention", "is_encoder_decoder", "add_cross_attention", "alibi", "parallel_attn",
         "use_parallel_residual", "rope_interleave", "rope_interleaved", "rope_traditional"),
        (False,),
    ),
    **dict.fromkeys(
        ("rotary_pct", "rope_pct", "rotary_emb_fraction", "rope_ratio", "logit_scale", "logits_scaling",
         "embedding_multiplier", "residual_multiplier", "scale_emb", "routed_scaling_factor"),
        (1,),
    ),
    **dict.fromkeys(
        ("final_logit_softcapping", "attn_logit_softcapping", "clip_qkv", "swiglu_limit", "num_kv_shared_layers"), (0,)
    ),
    **dict.fromkeys(
        ("dual_chunk_attention_config", "attention_chunk_size", "attention_multiplier", "query_pre_attn_scalar",
         "llama_4_scaling", "rope_local_base_freq", "index_topk", "scale_depth"),
        (),
    ),
}  # fmt: skip


def refuse_foreign_settings(config: Settings, spec: ModelSpec, read: Collection[str]) -> None:
    """Raises for a setting that would be dropped. `read` lists those that the family's reader handles."""
    for name, neutral in _NEUTRAL.items():
        if name not in read:
            config.require(name, *neutral)
    if "layer_types" not in read:
        for kind, layer in zip(config.items("layer_types"), spec.layers, strict=False):
            cache = layer.mixer.cache_spec
            if kind != ("sliding_attention" if isinstance(cache, KvSpec) and cache.window else "full_attention"):
                raise config.error(f"layer_types: {kind!r} is not supported for {spec.family} with these settings")
    if "sliding_window" not in read and config.flag("use_sliding_window", True):
        window = config.values.get("sliding_window")
        if window and not (isinstance(window, int) and not 0 < window < spec.max_positions):
            raise config.error(f"sliding_window = {window!r} is not supported for {spec.family}")
