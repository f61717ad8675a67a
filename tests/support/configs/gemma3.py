"""Gemma 3, with the published head widths and five sliding layers to each full one."""

from support.configs import COMMON, TOWER

GEMMA3 = COMMON | {"num_hidden_layers": 7, "intermediate_size": 100, "num_attention_heads": 4, "sliding_window": 40}
CONFIGS = {
    "gemma3": ("gemma3_text", GEMMA3 | {"num_key_value_heads": 1}),  # as the 1B
    "gemma3-large": (  # as the 27B
        "gemma3_text",
        GEMMA3 | {
            "num_key_value_heads": 2, "head_dim": 128, "query_pre_attn_scalar": 168,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
}  # fmt: skip
_SIGLIP = {"vision_config": TOWER | {"image_size": 28, "patch_size": 14}, "mm_tokens_per_image": 4}
WRAPPED = {"gemma3-vision": ("gemma3", "gemma3-large", _SIGLIP | {"tie_word_embeddings": True})}
QUICK = ["gemma3-vision"]


def distribution(tensor_name):
    """Norms scale by 1 + w. Those after a sublayer are smaller, or each would drown what came before."""
    if "norm" in tensor_name:
        return -0.5 if ".post_" in tensor_name else 0.0, 0.15
    return None
