"""The text models of Qwen2.5-VL and Qwen3-VL. On text, M-RoPE is plain RoPE, so they are Qwen2, Qwen3 and Qwen3-MoE."""

from dataclasses import replace

from splitfire.models.families.common import Family
from splitfire.models.families.qwen import qwen2, qwen3, qwen3_moe
from splitfire.models.settings import Settings
from splitfire.models.spec import ModelSpec
from splitfire.models.tensor_names import FUSED_EXPERTS, TensorNames


def qwen2_5_vl(config: Settings) -> ModelSpec:
    return qwen2(config.with_defaults(rms_norm_eps=1e-5, max_window_layers=80), default_theta=1_000_000)


def qwen3_vl(config: Settings) -> ModelSpec:
    config.require("use_sliding_window", False)
    return qwen3(config, default_theta=500_000)


def qwen3_vl_moe(config: Settings) -> ModelSpec:
    # These are Qwen3-MoE's settings, which `transformers` would ignore here.
    config.require("use_sliding_window", False)
    config.require("norm_topk_prob", True)
    spec = qwen3_moe(replace(config, values=config.values | {"norm_topk_prob": True}), default_theta=500_000)
    # compressed-tensors takes the experts apart into linear modules. Qwen's own FP8 checkpoints keep them stacked.
    method = config.section("quantization_config").values.get("quant_method")
    stacks = None if method == "compressed-tensors" else FUSED_EXPERTS
    names = TensorNames(stacks=stacks, stacks_transposed=True, stacks_in_fp8=method == "fp8", may_tie=spec.tied_head)
    # `transformers` saves this text_config with tie_word_embeddings set, although the model has a head of its own.
    return replace(spec, tied_head=False, names=names)


FAMILIES = [
    Family(
        "qwen2_5_vl_text",
        qwen2_5_vl,
        aliases=("qwen2_5_vl",),
        wrappers=("qwen2_5_vl",),
        settings=("sliding_window", "layer_types"),
    ),
    Family("qwen3_vl_text", qwen3_vl, wrappers=("qwen3_vl",)),
    Family("qwen3_vl_moe_text", qwen3_vl_moe, wrappers=("qwen3_vl_moe",)),
]
