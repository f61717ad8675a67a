"""GLM, Mistral 3, Mixtral, Granite, SmolLM3 and Qwen-VL, with the published head dims, layer patterns and settings."""

import json

from safetensors.torch import load_file, save_file

from support.configs import BLOCK_FP8, LLAMA, QWEN_TOWER, TOWER


def rope(theta, **others):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta} | others}


HEADS_OF_128 = LLAMA | {"head_dim": 128, "rms_norm_eps": 1e-5, "pad_token_id": None}
NO_HEAD_DIM = LLAMA | {"hidden_size": 384, "num_attention_heads": 3, "num_key_value_heads": 1}  # so it is 128
GLM = {"num_hidden_layers": 3, "moe_intermediate_size": 96, "n_routed_experts": 6, "num_experts_per_tok": 3}
QWEN3_VL = LLAMA | {"head_dim": 128} | rope(5e6, mrope_section=[24, 20, 20], mrope_interleaved=True)
CONFIGS = {
    "glm4-moe": (
        "glm4_moe",
        HEADS_OF_128 | GLM | rope(1e6) | {"attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 2.5},
    ),
    "glm4-moe-air": ("glm4_moe", HEADS_OF_128 | GLM | rope(1e6) | {"attention_bias": True}),
    "glm4-flash": (
        "glm4_moe_lite",
        LLAMA | GLM | rope(1e6) | {
            "num_attention_heads": 5, "num_key_value_heads": 5, "q_lora_rank": 96, "first_k_dense_replace": 1,
        },
    ),
    "ministral3": (
        "ministral3",
        HEADS_OF_128 | {"tie_word_embeddings": True} | rope(
            1e6, rope_type="yarn", factor=16.0, original_max_position_embeddings=32, beta_fast=32.0, beta_slow=1.0,
            mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1,
        ),
    ),
    "mistral-small": ("mistral", HEADS_OF_128 | rope(1e9) | {"sliding_window": None}),
    "mixtral": ("mixtral", HEADS_OF_128 | rope(1e6) | {"num_local_experts": 4, "intermediate_size": 96}),
    "granite": (
        "granite",
        NO_HEAD_DIM | rope(1e7) | {
            "tie_word_embeddings": True, "attention_multiplier": 1 / 128, "embedding_multiplier": 12.0,
            "residual_multiplier": 0.22, "logits_scaling": 16.0, "rms_norm_eps": 1e-5,
        },
    ),
    "smollm3": ("smollm3", HEADS_OF_128 | rope(5e6) | {"num_hidden_layers": 4, "rms_norm_eps": 1e-6}),
}  # fmt: skip
# `transformers` builds these only inside their wrappers.
TEXT_CONFIGS = {
    "qwen2.5-vl-text": ("qwen2_5_vl_text", NO_HEAD_DIM | rope(1e6, mrope_section=[16, 24, 24])),
    "qwen3-vl-text": ("qwen3_vl_text", QWEN3_VL),
    "qwen3-vl-moe-text": (
        "qwen3_vl_moe_text",
        QWEN3_VL | {"moe_intermediate_size": 96, "num_experts": 5, "num_experts_per_tok": 2},
    ),
}
PIXTRAL = {"vision_config": TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 28, "patch_size": 14}}
QWEN_VL_TOWER = {"vision_config": QWEN_TOWER["vision_config"] | {"out_hidden_size": 16}}
QWEN3_VL_TOWER = {"vision_config": QWEN_VL_TOWER["vision_config"] | {"deepstack_visual_indexes": [0]}}
WRAPPED = {
    "mistral3": ("mistral3", "ministral3", PIXTRAL | {"tie_word_embeddings": True}),
    "mistral3-small": ("mistral3", "mistral-small", PIXTRAL),
    "qwen2.5-vl": ("qwen2_5_vl", "qwen2.5-vl-text", QWEN_VL_TOWER),
    "qwen3-vl": ("qwen3_vl", "qwen3-vl-text", QWEN3_VL_TOWER | {"tie_word_embeddings": True}),
    "qwen3-vl-moe": ("qwen3_vl_moe", "qwen3-vl-moe-text", QWEN3_VL_TOWER),
}
MISTRAL_FP8 = {
    "quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None, "dequantize": False,
    "modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"],
}  # fmt: skip
QUANTISED = {
    "mistral3-fp8": ("mistral3", {"hidden_size": 96, "intermediate_size": 96}, MISTRAL_FP8, "language_model.*_proj"),
    "qwen3-vl-moe-fp8": (
        "qwen3-vl-moe",
        {"hidden_size": 384, "moe_intermediate_size": 256, "num_experts": 3, "num_attention_heads": 4},
        BLOCK_FP8 | {"ignored_layers": ["lm_head", "model.visual"]},
        "language_model.*_proj",
    ),
}
QUICK = ("glm4-moe", "glm4-flash", "mistral3-fp8", "mixtral", "granite", "smollm3", "qwen2.5-vl", "qwen3-vl-moe")


def distribution(tensor_name):
    """The heads are wide, so the usual values would make attention one-hot and drown the other terms."""
    return (0.0, 0.05) if tensor_name.endswith(("o_proj.weight", "q_proj.weight", "kv_b_proj.weight")) else None


def publish(name, folder):
    path = folder / "config.json"
    config = json.loads(path.read_text())
    if name == "qwen3-vl-moe":  # with experts of [expert, inputs, rows]
        tensors = load_file(folder / "model.safetensors")
        tensors |= {key: each.mT.contiguous() for key, each in tensors.items() if ".experts." in key}
        save_file(tensors, folder / "new", {"format": "pt"})  # the old file is still mapped
        (folder / "new").replace(folder / "model.safetensors")
    if name == "qwen2.5-vl":  # with no text_config
        text = config.pop("text_config")
        section = text.pop("rope_parameters")
        scaling = {"type": "mrope", "mrope_section": section["mrope_section"]}
        path.write_text(json.dumps(text | config | {"rope_theta": section["rope_theta"], "rope_scaling": scaling}))
