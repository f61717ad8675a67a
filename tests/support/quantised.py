"""Quantises a saved checkpoint the way that published ones are, and keeps the weights that it then stands for."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

DEQUANTISED = "dequantised"  # a subfolder, for `transformers`


def compressed_tensors(ignore, **weights):
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized" if weights["type"] == "int" else "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": {"symmetric": True, **weights}}},
        "ignore": ignore,
    }


def int4(group_size, ignore):
    return compressed_tensors(ignore, type="int", num_bits=4, strategy="group", group_size=group_size)


def fp8(strategy, ignore, **weights):
    return compressed_tensors(ignore, type="float", num_bits=8, strategy=strategy, **weights)


def quantise(folder, config, modules):
    """`modules` is a regular expression for those that `config` is meant to select."""
    path, twin = folder / "model.safetensors", folder / DEQUANTISED
    twin.mkdir()
    shutil.copy(folder / "config.json", twin)
    stored, exact = {}, {}

    def store(name, weight):
        if not (weight.ndim == 2 and re.search(modules, name)):
            stored[name] = weight.contiguous()
            return weight.float()
        tensors, meant = _quantised(weight, config)
        stored.update({name + suffix: tensor.contiguous() for suffix, tensor in tensors.items()})
        if config.get("activation_scheme") == "static":
            stored[name.removesuffix("weight") + "activation_scale"] = torch.tensor(0.02, dtype=torch.bfloat16)
        return meant

    def store_experts(prefix, module, stack):
        return torch.stack([store(f"{prefix}{i}.{module}.weight", each.T).T for i, each in enumerate(stack)])

    def store_stack(name, stack):
        values, scales, meant = zip(
            *(_rounded(each, config["weight_block_size"], False, torch.float32) for each in stack), strict=True
        )
        stored.update({name: torch.stack(values), name + "_scale_inv": torch.stack(scales)})
        return torch.stack(meant)

    settings = json.loads((folder / "config.json").read_text())
    keeps_stacks = settings["model_type"] == "qwen3_vl_moe" and config["quant_method"] == "fp8"
    for saved_name, tensor in load_file(path).items():
        name = saved_name.replace("language_model.model.blocks.", "language_model.model.layers.")  # as Kimi publishes
        if keeps_stacks and ".experts." in name:
            exact[name] = store_stack(name, tensor)
        elif name.endswith("experts.gate_up_proj"):  # Llama 4's, which are taken apart
            prefix, (gate, up) = name.removesuffix("gate_up_proj"), tensor.chunk(2, -1)
            exact[name] = torch.cat(
                (store_experts(prefix, "gate_proj", gate), store_experts(prefix, "up_proj", up)), -1
            )
        elif name.endswith("experts.down_proj"):
            exact[name] = store_experts(name.removesuffix("down_proj"), "down_proj", tensor)
        else:
            exact[name] = store(name, tensor)
    save_file({name: tensor.contiguous() for name, tensor in exact.items()}, twin / path.name)
    save_file(stored, folder / "new")  # the old file is still mapped
    (folder / "new").replace(path)
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": config}))


def _quantised(weight, config):
    rows, inputs = weight.shape
    if config.get("activation_scheme") == "static" and "weight_block_size" in config:  # Mistral's
        values, scales, meant = _rounded(weight, weight.shape, False, torch.bfloat16)
        return {"": values, "_scale_inv": scales.reshape(())}, meant
    if config["quant_method"] == "fp8" and not config.get("weight_block_size"):
        values, scales, meant = _rounded(weight, weight.shape, False, torch.float32)
        return {"": values, "_scale": scales.reshape(())}, meant
    if config["quant_method"] == "fp8":
        values, scales, meant = _rounded(weight, config["weight_block_size"], False, torch.float32)
        return {"": values, "_scale_inv": scales}, meant
    settings = config["config_groups"]["group_0"]["weights"]
    block = {
        "tensor": (rows, inputs),
        "channel": (1, inputs),
        "group": (1, settings.get("group_size")),
        "block": settings.get("block_structure"),
    }[settings["strategy"]]
    values, scales, meant = _rounded(weight, block, settings["type"] == "int", weight.dtype)
    if settings["type"] == "float":
        return {"": values, "_scale": scales.flatten() if settings["strategy"] == "tensor" else scales}, meant
    nibbles = torch.nn.functional.pad(values.long() + 8, (0, -inputs % 8)).unflatten(1, (-1, 8))
    words = (nibbles << 4 * torch.arange(8)).sum(-1).to(torch.int32)
    return {"_packed": words, "_scale": scales, "_shape": torch.tensor(weight.shape)}, meant


def _rounded(weight, block, integer, scale_dtype):
    """Scales differ widely between neighbouring blocks, so that one from the wrong block shows."""
    rows, inputs = weight.shape
    peaks = torch.nn.functional.max_pool2d(weight.float().abs()[None], tuple(block), ceil_mode=True)[0]
    scales = (peaks / (7.5 if integer else 448) * (1 + torch.rand(peaks.shape))).to(scale_dtype)
    each = scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:rows, :inputs]
    values = (weight / each).round().clamp(-8, 7) if integer else (weight / each).to(torch.float8_e4m3fn)
    return values, scales, values.float() * each
