"""gpt-oss, with the published head width, window, layer pattern and RoPE."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support.configs import COMMON
from support.quantised import DEQUANTISED

GPT_OSS = COMMON | {
    "hidden_size": 96, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2,
    "num_local_experts": 5, "num_experts_per_tok": 4, "max_position_embeddings": 131_072,
    "swiglu_limit": 2.0,  # which random activations pass as often as trained ones pass 7
}  # fmt: skip
MXFP4 = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}
CONFIGS = {"gpt-oss": ("gpt_oss", GPT_OSS)}
QUANTISED = {"gpt-oss-mxfp4": ("gpt-oss", {}, MXFP4, r"\.experts\.")}
QUICK = ["gpt-oss-mxfp4"]


def distribution(tensor_name):
    return (3.0, 2.0) if tensor_name.endswith(".sinks") else None


def quantise(folder, config, modules):
    """Gives the experts random codes and scales. `transformers`' own conversion makes the weights of its twin."""
    path, twin = folder / "model.safetensors", folder / DEQUANTISED
    twin.mkdir()
    shutil.copy(folder / "config.json", twin)
    stored, exact = {}, {}
    for name, tensor in load_file(path).items():
        if not (tensor.ndim == 3 and re.search(modules, name)):
            stored[name] = exact[name] = tensor.clone()
            continue
        count, inputs, rows = tensor.shape
        blocks = stored[f"{name}_blocks"] = torch.randint(256, (count, rows, inputs // 32, 16), dtype=torch.uint8)
        scales = stored[f"{name}_scales"] = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        exact[name] = convert_moe_packed_tensors(blocks, scales, dtype=tensor.dtype)
    save_file(exact, twin / path.name)
    save_file(stored, folder / "new")  # the old file is still mapped
    (folder / "new").replace(path)
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": config}))
