"""No setting of config.json that changes the arithmetic is dropped: it is applied, or refused by name."""

import json
import math

import numpy as np
import pytest

from splitfire.errors import CheckpointError
from splitfire.kernels.reference.backend import ReferenceKernels
from splitfire.models.families import read_spec
from support.models import log_softmax, oracle_logprobs
from support.pinned import CHECKPOINTS, PROMPT, pinned_model
from support.shards import logits_in_chunks, open_whole

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
THETA = {"rope_type": "default", "rope_theta": 1e6}  # as `transformers` 5 saves it
GAIN = 1 + 0.1 * math.log(4)
DEEPSEEK_ROPE = CHECKPOINTS["deepseek"]["config"]["rope_parameters"]


def changed(config, changes):
    """A name may be a path with dots."""
    for path, value in changes.items():
        name, _, rest = path.partition(".")
        config = config | {name: changed(config[name], {rest: value}) if rest else value}
    return config


def configured(folder, name, changes):
    (folder / "config.json").write_text(json.dumps(changed(CHECKPOINTS[name]["config"], changes)))
    return folder


@pytest.mark.parametrize(
    ("name", "written", "meant"),
    [
        ("qwen3", {"rope_parameters": THETA, "rope_scaling": YARN}, {"rope_parameters": THETA | YARN}),
        (
            "qwen3",
            {"rope_parameters": THETA, "rope_scaling": {"type": "linear", "factor": 2.0, "rope_theta": None}},
            {"rope_parameters": THETA | {"rope_type": "linear", "factor": 2.0}},
        ),
        ("llama3", {"rope_scaling": YARN}, {"rope_parameters": YARN | {"rope_theta": 5e5}}),
        ("llama-yarn", {"rope_scaling": {"factor": 8.0}}, {"rope_parameters.factor": 8.0}),
        ("deepseek", {"rope_scaling": {"type": "yarn", "factor": 32.0}}, {"rope_parameters.factor": 32.0}),
        ("qwen3", {"rope_scaling": YARN | {"attn_factor": 1 / GAIN}}, {"rope_scaling": YARN | {"attention_factor": 1}}),
        ("deepseek", {"rope_parameters.attn_factor": 0.5}, {"rope_parameters.attention_factor": 0.5}),
        ("llama-yarn", {"rope_parameters.apply_yarn_scaling": False}, {"rope_parameters.attention_factor": 1.0}),
        ("llama-yarn", {"original_max_position_embeddings": 512}, None),
        ("deepseek", {"norm_topk_prob": None, "rope_interleave": None}, None),
    ],
)  # fmt: skip
def test_a_setting_is_applied(tmp_path, name, written, meant):
    """`meant` is the same model in a form that `transformers` reads whole, if it does not read `written` so."""
    folder = configured(pinned_model(name, tmp_path), name, written)
    logprobs = log_softmax(logits_in_chunks(open_whole(folder, ReferenceKernels(1)), PROMPT, [len(PROMPT)]))
    np.testing.assert_allclose(logprobs, oracle_logprobs(configured(folder, name, meant or written), PROMPT), atol=1e-3)


@pytest.mark.parametrize(
    ("name", "path", "value"),
    [
        *((name, "is_causal", False) for name in ("llama", "qwen3", "deepseek", "kimi")),
        ("kimi", "text_config.is_causal", False),
        ("qwen2", "use_bidirectional_attention", True),
        ("llama", "per_layer_config", {"1": {"rms_norm_eps": 0.1}}),
        ("llama", "transformers_weights", "other.safetensors"),
        ("llama", "sliding_window", 40),
        ("llama", "attention_chunk_size", 40),
        ("llama", "layer_types", ["full_attention", "sliding_attention"]),
        ("qwen3-moe", "layer_types", ["sliding_attention"] * 4),
        ("llama", "logit_scale", 0.5),
        ("llama", "residual_multiplier", 0.5),
        ("llama", "rope_interleaved", True),
        ("llama", "rotary_pct", 0.5),
        ("llama", "rotary_dim", 4),
        ("mistral", "llama_4_scaling", {"beta": 0.1, "original_max_position_embeddings": 64}),
        ("qwen3", "final_logit_softcapping", 30.0),
        ("deepseek", "index_topk", 16),
        ("llama", "rope_parameters.full_attention", YARN),
        ("llama", "rope_parameters.type", "yarn"),
        ("llama", "rope_scaling", {"factor": 4.0}),
        ("llama-yarn", "rope_parameters.llama_4_scaling_beta", 0.1),
        ("llama-yarn", "rope_parameters.extrapolation_factor", 0.5),
        ("llama-yarn", "rope_parameters.mscale", 0.7),
        ("llama-yarn", "rope_parameters.rope_dim", 8),
        ("llama-yarn", "rope_parameters.beta_fats", 16),
        ("llama4-vision", "rope_scaling", YARN),
        ("kimi", "rms_norm_eps", 0.1),
        ("deepseek-fp8", "quantization_config.expert_dtype", "fp4"),
        ("deepseek-fp8", "quantization_config.rotation", "hadamard"),
        ("qwen3-int4", "quantization_config.smoothing", 0.5),
        ("qwen3-int4", "quantization_config.config_groups.group_0.weights.offset", 1),
    ],
)
def test_a_setting_that_is_not_applied_is_refused_by_name(tmp_path, name, path, value):
    with pytest.raises(CheckpointError, match=path.rpartition(".")[2]):
        read_spec(configured(tmp_path, name, {path: value}))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rope_parameters.partial_rotary_factor": 0.5, "rope_scaling": YARN}, "partial_rotary_factor"),
        ({"rope_scaling": YARN | {"attn_factor": 0.5, "attention_factor": 1.0}}, "attn_factor"),
        ({"rope_parameters": THETA, "rope_theta": 5e6}, "rope_theta"),
    ],
)
def test_settings_that_cannot_both_hold_are_refused(tmp_path, changes, cause):
    with pytest.raises(CheckpointError, match=cause):
        read_spec(configured(tmp_path, "qwen3", changes))


def test_scaling_that_is_pasted_above_a_null_one_is_not_lost(tmp_path):
    path = configured(tmp_path, "qwen3", {"rope_scaling": None}) / "config.json"
    text = path.read_text()
    path.write_text(f'{{"use_cache": false, {text[1:-1]}, "rope_scaling": {json.dumps(YARN)}}}')
    assert read_spec(path).rope.scaling.factor == 4
    path.write_text(f'{{"rope_scaling": {json.dumps(YARN)}, {text[1:]}')
    with pytest.raises(CheckpointError, match="rope_scaling is given twice"):
        read_spec(path)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"is_causal": True, "rope_interleaved": False, "is_llama_config": True, "unsloth_version": "2025.3"}),
        ("llama", {"sliding_window": 1024, "layer_types": ["full_attention"] * 2, "rope_scaling": {}}),
        ("llama", {"sliding_window": 40, "use_sliding_window": False}),
        ("qwen3-moe", {"use_qk_norm": True, "qkv_bias": False, "shared_expert_intermediate_size": 0}),
        ("qwen2", {"rope_scaling": {"type": "mrope", "rope_type": "default", "mrope_section": [2, 2, 2]}}),
        ("llama-yarn", {"rope_parameters.finetuned": True, "rope_parameters.mscale": 1}),
        ("deepseek", {"rope_scaling": DEEPSEEK_ROPE}),
        ("kimi", {"hidden_size": 4096, "rms_norm_eps": 1e-6, "ignore_index": -100}),
        ("deepseek-fp8", {"quantization_config.scale_fmt": "ue8m0", "quantization_config.dequantize": False}),
        ("qwen3-int4", {"quantization_config.version": "0.13.0", "quantization_config.sparsity_config": {}}),
    ],
)  # fmt: skip
def test_harmless_settings_change_nothing(tmp_path, name, changes):
    plain = read_spec(configured(tmp_path, name, {}))
    assert read_spec(configured(tmp_path, name, changes)) == plain
