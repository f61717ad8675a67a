"""Writes a saved checkpoint as a GGUF, with the gguf package, arranged as llama.cpp's converter arranges it."""

import json
import re
from collections import defaultdict

import gguf
import numpy as np
import tokenizers
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Value
from safetensors.numpy import load_file

ARCHITECTURES = {
    "llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3_moe": "qwen3moe",
    "granitemoe": "granitemoe", "llama4_text": "llama4", "deepseek_v3": "deepseek2", "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe", "qwen3_next": "qwen3next", "mixtral": "llama", "ministral3": "mistral3",
    "granite": "granite", "smollm3": "smollm3", "glm4_moe": "glm4moe", "glm4_moe_lite": "deepseek2",
    "qwen2_5_vl": "qwen2vl", "qwen3_vl_text": "qwen3vl", "qwen3_vl_moe_text": "qwen3vlmoe", "gemma3_text": "gemma3",
    "gemma4_text": "gemma4", "gpt_oss": "gpt-oss",
}  # fmt: skip
_KEYS = {
    "num_hidden_layers": "block_count", "max_position_embeddings": "context_length", "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length", "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv", "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon", "num_local_experts": "expert_count",
    "num_experts": "expert_count", "n_routed_experts": "expert_count", "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length", "n_shared_experts": "expert_shared_count",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length", "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count", "routed_scaling_factor": "expert_weights_scale",
    "first_k_dense_replace": "leading_dense_block_count", "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank", "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale", "residual_multiplier": "residual_scale", "logits_scaling": "logit_scale",
    "interleave_moe_layer_step": "interleave_moe_layer_step", "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size", "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank", "top_k_experts": "expert_used_count",
    "final_logit_softcapping": "final_logit_softcapping", "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
}  # fmt: skip
_OWN_NAMES = {
    "experts.down_proj": "ffn_down_exps.weight", "e_score_correction_bias": "exp_probs_b.bias",
    "w1.weight": "ffn_gate_exps.weight", "w3.weight": "ffn_up_exps.weight", "w2.weight": "ffn_down_exps.weight",
    "down_proj_bias": "ffn_down_exps.bias", "sinks": "attn_sinks.weight", "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale", "per_expert_scale": "ffn_down_exps.scale",
}  # fmt: skip
_PAIRED = ("llama", "granite", "granitemoe", "mistral3", "smollm3")
_VALUES = {bool: Value.BOOL, int: Value.UINT32, float: Value.FLOAT32, str: Value.STRING, list: Value.ARRAY}


def write_gguf(path, metadata, tensors, **options):
    """Each tensor is fp32 values, or (a type, its bytes by row). A key whose value is None is left out."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key != "general.architecture" and value is not None:
            writer.add_key_value(key, value, _VALUES[type(value)])
    for name, tensor in tensors.items():
        kind, data = tensor if isinstance(tensor, tuple) else (None, tensor)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def random_blocks(kind, shape, seed=0, deviation=0.1):
    """Bytes of a quantised type in which every field varies. The gguf package cannot quantise to most types."""
    rng, (inputs, size) = np.random.default_rng(seed), gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(256, size=(np.prod(shape) // inputs, size), dtype=np.uint8)
    mean = {Type.Q4_1: -7.5, Type.Q5_1: -15.5, Type.Q4_K: 7.5, Type.Q5_K: 15.5}.get(kind)
    halves = (blocks[:, -2:] if kind == Type.Q6_K else blocks[:, : 4 if mean else 2]).view(np.float16)
    halves[:] = (
        rng.uniform(0.5, 1, (len(blocks), 1)) * rng.choice([-1, 1], (len(blocks), 1)) * [1, mean][: 1 + bool(mean)]
    )
    halves *= np.float16(deviation / gguf.dequantize(blocks[:64], kind).std())
    return blocks.reshape(*shape[:-1], -1)


def quantised(tensors, choose):
    """Returns tensors of the types that `choose(name)` gives, and the values that the gguf package reads in them."""
    stored, meant = dict(tensors), dict(tensors)
    for seed, (name, values) in enumerate(tensors.items()):
        if values.ndim > 1 and (kind := choose(name)) and values.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] == 0:
            is_float = kind in (Type.F16, Type.BF16, Type.MXFP4)
            data = gguf.quantize(values, kind) if is_float else random_blocks(kind, values.shape, seed, values.std())
            stored[name], meant[name] = (kind, data), gguf.dequantize(data, kind)
    return stored, meant


def byte_vocabulary(size):
    """A byte-level tokeniser with one merge, cut to this size. The printable ASCII characters come first."""
    tokens = ["<|end|>", "\u0120", "ab", *sorted(set(tokenizers.pre_tokenizers.ByteLevel.alphabet()) - {"\u0120"})][
        :size
    ]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3] + [1] * (len(tokens) - 1),
        "tokenizer.ggml.merges": ["a b"],
        "tokenizer.ggml.eos_token_id": 0,
        "tokenizer.chat_template": "{% for each in messages %}[{{ each.content }}]{{ eos_token }}{% endfor %}",
    }


def converted(folder):
    """The metadata and the tensors of an fp32 checkpoint."""
    config = json.loads((folder / "config.json").read_text())
    config |= config.get("text_config", {})
    config.setdefault("rope_parameters", {"rope_type": "default", "rope_theta": config.get("rope_theta")})
    architecture = ARCHITECTURES[config["model_type"]]
    number = next(each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(number, config["num_hidden_layers"]), {}
    for original, values in _stacked(_text_tensors(folder)).items():
        for name, part in _arranged(original, values, architecture, config):
            tensors[name if name.startswith("blk.") else names.get_name(name, (".weight", ".bias"))] = part
    keys, rope = _settings(architecture, config), config["rope_parameters"]
    if architecture == "gemma4":
        pairs = keys["attention.key_length"] // 2
        turns = np.arange(pairs) < pairs * rope["full_attention"]["partial_rotary_factor"]
        tensors["rope_freqs.weight"] = np.where(turns, 1, 1e30).astype(np.float32)
    if rope.get("rope_type") == "llama3":
        tensors["rope_freqs.weight"] = _rope_factors(rope, config["head_dim"])
    metadata = {"general.architecture": architecture} | {f"{architecture}.{key}": value for key, value in keys.items()}
    return metadata | byte_vocabulary(config["vocab_size"]), tensors


def _text_tensors(folder):
    tensors = load_file(folder / "model.safetensors")
    others = "visual|vision|audio|multi_modal"
    return {name.replace("language_model.", ""): each for name, each in tensors.items() if not re.search(others, name)}


def _settings(architecture, config):
    rope, keys = config["rope_parameters"], {key: config[name] for name, key in _KEYS.items() if name in config}
    if architecture in ("gemma3", "gemma4", "gpt-oss"):
        keys["attention.sliding_window"] = config["sliding_window"]
    if "full_attention" in rope:
        keys["rope.freq_base_swa"], rope = float(rope["sliding_attention"]["rope_theta"]), rope["full_attention"]
    keys["rope.freq_base"] = float(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        keys["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    if architecture == "llama4":
        keys["feed_forward_length"] = config["intermediate_size_mlp"]
        keys["expert_feed_forward_length"] = config["intermediate_size"]
    if architecture == "deepseek2":
        keys |= {
            "attention.head_count_kv": 1,
            "attention.key_length": config["kv_lora_rank"] + config["qk_rope_head_dim"],
            "attention.value_length": config["kv_lora_rank"],
            "attention.key_length_mla": config["qk_nope_head_dim"] + config["qk_rope_head_dim"],
            "attention.value_length_mla": config["v_head_dim"],
            "rope.dimension_count": config["qk_rope_head_dim"],
            "rope.scaling.yarn_log_multiplier": 0.1 * rope["mscale_all_dim"] if "mscale" in rope else None,
            "expert_gating_func": 2 if config["model_type"] == "deepseek_v3" else None,
            "expert_weights_norm": config["norm_topk_prob"],
        }
    if architecture == "glm4moe":
        keys |= {"rope.dimension_count": config["head_dim"] // 2, "expert_weights_norm": config["norm_topk_prob"]}
    if architecture == "mistral3":
        keys["rope.scaling.yarn_log_multiplier"] = rope["mscale_all_dim"]
        keys["attention.temperature_scale"] = rope["llama_4_scaling_beta"]
    if architecture == "gpt-oss":
        keys["expert_feed_forward_length"] = config["intermediate_size"]
    if architecture == "gemma4":
        keys |= _gemma4_settings(config)
    if "linear_value_head_dim" in config:
        keys["ssm.inner_size"] = config["linear_value_head_dim"] * config["linear_num_value_heads"]
        keys["rope.dimension_count"] = config["head_dim"] // 4
    return keys


def _gemma4_settings(config):
    depth, own = config["num_hidden_layers"], {int(at): each for at, each in config["per_layer_config"].items()}
    layers = [config | own.get(at, {}) for at in range(depth)]
    doubled = config["num_kv_shared_layers"] * config["use_double_wide_mlp"]
    return {
        "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config["layer_types"]],
        "attention.key_length": layers[-1]["head_dim"],
        "attention.key_length_swa": config["head_dim"],
        "attention.head_count_kv": [layer["num_key_value_heads"] for layer in layers],
        "feed_forward_length": [config["intermediate_size"] * (1 + (at >= depth - doubled)) for at in range(depth)],
    }


def _rope_factors(rope, head_dim):
    plain = rope["rope_theta"] ** -(np.arange(0, head_dim, 2) / head_dim)
    turns, (low, high) = (
        plain * rope["original_max_position_embeddings"] / (2 * np.pi),
        (rope[f"{end}_freq_factor"] for end in ("low", "high")),
    )
    kept = np.clip((turns - low) / (high - low or 1e-9), 0, 1)
    return (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)


def _stacked(tensors):
    stacks = defaultdict(dict)
    for name in list(tensors):
        if expert := re.fullmatch(r"(.*\.experts)\.(\d+)(\..*)", name):
            stacks[expert[1] + expert[3]][int(expert[2])] = tensors.pop(name)
    return tensors | {name: np.stack([each[at] for at in range(len(each))]) for name, each in stacks.items()}


def _arranged(name, values, architecture, config):
    """Yields what the converter makes of one tensor."""
    block = re.sub(r"model\.layers\.(\d+)\..*", r"blk.\1.", name)
    if architecture in ("llama4", "qwen3vlmoe", "gpt-oss") and name.endswith(("gate_up_proj", "experts.down_proj")):
        values = values.swapaxes(1, 2)
    if own := next((own for ending, own in _OWN_NAMES.items() if name.endswith(ending)), None):
        yield block + own, values
    elif architecture == "gpt-oss" and "gate_up_proj" in name:
        kind = "bias" if name.endswith("bias") else "weight"
        yield from ((f"{block}ffn_{part}_exps.{kind}", values[:, at::2]) for at, part in enumerate(("gate", "up")))
    elif architecture == "gemma4" and name.endswith("gate_up_proj"):
        yield block + "ffn_gate_up_exps.weight", values
    elif architecture == "gemma3" and name.endswith("norm.weight"):
        yield name, values + 1
    elif name.endswith(("gate_up_proj", "input_linear.weight")):
        yield from zip(
            (block + "ffn_gate_exps.weight", block + "ffn_up_exps.weight"), np.split(values, 2, 1), strict=True
        )
    elif name.endswith("kv_b_proj.weight"):
        by_head = values.reshape(config["num_attention_heads"], -1, values.shape[1])
        yield block + "attn_k_b.weight", by_head[:, : config["qk_nope_head_dim"]].swapaxes(1, 2)
        yield block + "attn_v_b.weight", by_head[:, config["qk_nope_head_dim"] :]
    elif architecture in _PAIRED and (match := re.search(r"([qk])_proj", name)):
        heads = config["num_attention_heads" if match[1] == "q" else "num_key_value_heads"]
        yield name, values.reshape(heads, 2, -1, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
    elif ".linear_attn." in name:
        yield from _deltanet(block, name.split(".")[4], values, architecture, config)
    elif "linear_num_key_heads" in config and name.endswith("norm.weight"):
        yield block + "post_attention_norm.weight" if "post_attention" in name else name, values + 1
    else:
        yield name, values[0] if "shared_expert_gate" in name else values


def _deltanet(block, module, values, architecture, config):
    key_heads, value_heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    key_dim, each = config["linear_key_head_dim"], value_heads // key_heads

    def tiled(rows, start=0):
        if architecture == "qwen3next":
            return rows
        rest = rows[start:].reshape(key_heads, each, -1).swapaxes(0, 1).reshape(rows[start:].shape)
        return np.concatenate([rows[:start], rest])

    if module == "in_proj_qkvz":
        ends = np.cumsum([key_dim, key_dim, each * config["linear_value_head_dim"]])
        *qkv, z = (
            part.reshape(-1, values.shape[1])
            for part in np.split(values.reshape(key_heads, -1, values.shape[1]), ends, 1)
        )
        yield from ((block + "attn_qkv.weight", np.concatenate(qkv)), (block + "attn_gate.weight", z))
        return
    name, arrange = {
        "in_proj_qkv": ("attn_qkv.weight", lambda: tiled(values, 2 * key_heads * key_dim)),
        "in_proj_z": ("attn_gate.weight", lambda: tiled(values)),
        "in_proj_b": ("ssm_beta.weight", lambda: tiled(values)),
        "in_proj_a": ("ssm_alpha.weight", lambda: tiled(values)),
        "in_proj_ba": ("ssm_ba.weight", lambda: values),
        "conv1d": ("ssm_conv1d.weight", lambda: tiled(values[:, 0], 2 * key_heads * key_dim)),
        "A_log": ("ssm_a", lambda: -np.exp(tiled(values))),
        "dt_bias": ("ssm_dt.bias", lambda: tiled(values)),
        "norm": ("ssm_norm.weight", lambda: values),
        "out_proj": ("ssm_out.weight", lambda: tiled(values.T).T),
    }[module]
    yield block + name, arrange()


def tiny_llama(width=32, layers=1, vocab_size=128):
    """The metadata and the tensors of a random Llama, made without `transformers`."""
    rng = np.random.default_rng(0)
    shapes = {"token_embd": (vocab_size, width), "output_norm": (width,)}
    for layer in range(layers):
        matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
        shapes |= {f"blk.{layer}.{name}": (width, width) for name in matrices}
        shapes |= {f"blk.{layer}.{name}_norm": (width,) for name in ("attn", "ffn")}
    metadata = {
        "general.architecture": "llama",
        "llama.block_count": layers,
        "llama.context_length": 1024,
        "llama.embedding_length": width,
        "llama.feed_forward_length": width,
        "llama.attention.head_count": 2,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
    }
    tensors = {
        f"{name}.weight": rng.normal(len(shape) == 1, 0.1, shape).astype(np.float32) for name, shape in shapes.items()
    }
    return metadata | byte_vocabulary(vocab_size), tensors
