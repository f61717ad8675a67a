"""Gemma 4, with the published head widths of 256 and 512, and each size's layer pattern."""

import json

import torch
from safetensors.torch import load_file, save_file

from support.configs import COMMON, TOWER

GEMMA4 = COMMON | {
    "num_hidden_layers": 6, "intermediate_size": 100, "num_attention_heads": 4, "num_key_value_heads": 2,
    "sliding_window": 40, "final_logit_softcapping": 30.0, "use_bidirectional_attention": "vision",
}  # fmt: skip
_LARGE = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_NO_PLE = {"hidden_size_per_layer_input": 0}
_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 72}
CONFIGS = {
    "gemma4": ("gemma4_text", _LARGE | _NO_PLE),  # as the 31B
    "gemma4-moe": ("gemma4_text", _LARGE | _NO_PLE | _EXPERTS),  # as the 26B-A4B
    "gemma4-unified": ("gemma4_unified_text", _LARGE),  # as the 12B
    "gemma4-e": (  # as E2B and E4B: layers 6 to 8 read layer 5's KV, and layer 9 reads layer 4's
        "gemma4_text",
        GEMMA4 | {
            "hidden_size": 256, "num_hidden_layers": 10, "num_key_value_heads": 1, "num_kv_shared_layers": 4,
            "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 2, "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": COMMON["vocab_size"],
        },
    ),
}  # fmt: skip
_TIED = {"tie_word_embeddings": True}
_TOWER = {"vision_config": TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}} | _TIED
_EMBEDDER = {"vision_config": {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 16, "output_proj_dims": 16}}
WRAPPED = {
    "gemma4-moe-vision": ("gemma4", "gemma4-moe", _TOWER),
    "gemma4-e-vision": ("gemma4", "gemma4-e", _TOWER),
    "gemma4-unified-vision": ("gemma4_unified", "gemma4-unified", _EMBEDDER | _TIED),
}
QUICK = ["gemma4-moe-vision", "gemma4-e-vision"]

_DISTRIBUTIONS = {
    "k_norm": (0.1, 0.02),  # nothing else scales the scores
    "layer_scalar": (0.85, 0.1),
    "router.scale": (12.0, 2.0),  # it is divided by sqrt(hidden)
    "per_expert_scale": (1.0, 0.3),
    "per_layer_model_projection": (0.0, 0.0005),  # so small that the epsilon of its norm matters
    ".post_": (0.4, 0.1),  # the norms after a sublayer, or each would drown what came before
}


def distribution(tensor_name):
    return next((each for part, each in _DISTRIBUTIONS.items() if part in tensor_name), None)


def publish(name, folder):
    """Google's configs have two global settings for `per_layer_config`, and layers that share KV keep dead weights."""
    config = json.loads((folder / "config.json").read_text())
    if not (text := config.get("text_config")):
        return
    full = next(iter(text.pop("per_layer_config").values()))
    text |= {"global_head_dim": full["head_dim"], "num_global_key_value_heads": full.get("num_key_value_heads")}
    (folder / "config.json").write_text(json.dumps(config))

    tensors, depth = load_file(folder / "model.safetensors"), text["num_hidden_layers"]
    for index in range(depth - text["num_kv_shared_layers"], depth):
        prefix = f"model.language_model.layers.{index}.self_attn."
        head_dim = len(tensors[prefix + "q_norm.weight"])
        matrix = (text["num_key_value_heads"] * head_dim, text["hidden_size"])
        for module, shape in (("k_proj", matrix), ("v_proj", matrix), ("k_norm", (head_dim,))):
            tensors[f"{prefix}{module}.weight"] = torch.ones(shape, dtype=tensors[prefix + "q_norm.weight"].dtype)
    save_file(tensors, folder / "new", {"format": "pt"})  # the old file is still mapped
    (folder / "new").replace(folder / "model.safetensors")
