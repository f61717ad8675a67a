"""GLM, Mistral 3, Mixtral, Granite, SmolLM3 and Qwen-VL: the forms of their checkpoints, and their settings."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from splitfire.errors import CheckpointError
from splitfire.kernels.reference.backend import ReferenceKernels
from splitfire.loading.checkpoint import open_checkpoint
from splitfire.models.families import read_spec
from support import published
from support.cli import invoke
from support.models import edited, log_softmax, oracle_logprobs, random_tokens, save_random_model, servable_model
from support.native import native
from support.shards import logits_in_chunks, open_sharded, open_whole

TOKENS = random_tokens(70)
TEXT, VL_TEXT = "language_model.model.layers.1.", "model.language_model.layers.1."
# A tensor as it is published, and as `transformers` holds it.
FORMS = {
    "mixtral": ("model.layers.1.block_sparse_moe.experts.3.w3.weight", "model.layers.1.mlp.experts.gate_up_proj"),
    "glm4-moe": ("model.layers.1.mlp.experts.5.up_proj.weight", "model.layers.1.mlp.experts.gate_up_proj"),
    "mistral3": (TEXT + "mlp.up_proj.weight", VL_TEXT + "mlp.up_proj.weight"),
    "qwen2.5-vl": ("model.layers.1.self_attn.q_proj.bias", VL_TEXT + "self_attn.q_proj.bias"),
}


def logits(folder, **layout):
    return logits_in_chunks(open_sharded(folder, lambda: native(threads=1), **layout), TOKENS, [70])


def assert_matches_transformers(folder):
    ours = logits_in_chunks(open_whole(folder, ReferenceKernels(1)), TOKENS, [45, 1, 1])
    np.testing.assert_allclose(log_softmax(ours), oracle_logprobs(folder, TOKENS), atol=1e-3)


def rewrite(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path, {"format": "pt"})
    return folder


@pytest.mark.parametrize("name", FORMS)
def test_the_published_names_and_those_of_transformers_give_the_same_bits(name, tmp_path):
    folders = (
        save_random_model(name, tmp_path / "a"),
        save_random_model(name, tmp_path / "b", save_original_format=False),
    )
    for folder, tensor in zip(folders, FORMS[name], strict=True):
        assert tensor in open_checkpoint(folder).tensors
    np.testing.assert_array_equal(*(logits(folder, tp=2) for folder in folders))
    assert read_spec(folders[0]).digest() == read_spec(folders[1]).digest()


@pytest.mark.parametrize("width", [96, 72, 36], ids=["oblong", "square down", "square gate and up"])
def test_qwen3_vl_has_its_experts_transposed_or_not(width, tmp_path):
    plain = save_random_model(
        "qwen3-vl-moe", tmp_path / "a", changes={"moe_intermediate_size": width}, save_original_format=False
    )
    assert open_checkpoint(plain).tensors[VL_TEXT + "mlp.experts.gate_up_proj"].shape == (5, 2 * width, 72)
    as_published = rewrite(
        edited(plain, tmp_path / "b"),
        lambda tensors: {name: each.mT.contiguous() if ".experts." in name else each for name, each in tensors.items()},
    )
    assert_matches_transformers(plain)
    np.testing.assert_array_equal(logits(as_published), logits(plain))


def test_a_wrapper_alone_may_tie_the_head(tmp_path):
    folder = save_random_model("mistral3", tmp_path, changes={"tie_word_embeddings": False})
    assert not any("lm_head" in name for name in open_checkpoint(folder).tensors)
    assert_matches_transformers(folder)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mixtral", {"sliding_window": 20}),
        ("ministral3", {"sliding_window": 20}),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 20, "no_rope_layers": [0, 1, 1, 0]}),
        ("smollm3", {"attention_bias": True, "mlp_bias": True, "no_rope_layer_interval": 2}),
        ("granite", {"attention_bias": True, "mlp_bias": True}),
        ("glm4-moe", {"n_group": 3, "topk_group": 2, "norm_topk_prob": False, "n_shared_experts": 2}),
        ("glm4-flash", {"mlp_layer_types": ["sparse", "dense", "sparse"], "rope_interleave": False}),
        ("qwen2.5-vl", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
        ("qwen3-vl-moe", {"mlp_only_layers": [0]}),
    ],
)
@pytest.mark.full
def test_a_setting_that_no_published_model_has_is_applied(name, changes, tmp_path):
    assert_matches_transformers(save_random_model(name, tmp_path, changes=changes))


@pytest.mark.parametrize(
    ("config", "changes"),
    [
        (published.GLM_4_7, {"scoring_func": "softmax"}),
        (published.GLM_4_7, {"rope_interleave": True}),
        (published.GLM_4_7, {"sliding_window": 128}),
        (published.GLM_4_7_FLASH, {"attention_bias": True}),
        (published.GLM_4_7_FLASH, {"partial_rotary_factor": 0.5}),
        (published.GLM_4_7_FLASH, {"mlp_layer_types": ["dense"]}),
        (published.GLM_4_7_FLASH, {"index_topk": 2048}),
        (published.MINISTRAL_3_3B, {"model_type": "mistral4"}),
        (published.MINISTRAL_3_3B, {"rope_parameters": None}),
        (published.MINISTRAL_3_3B, {"is_causal": False}),
        (published.MINISTRAL_3_3B, {"layer_types": ["sliding_attention"] * 26}),
        (published.MINISTRAL_3_3B, {"llama_4_scaling": {"beta": 0.2}}),
        (published.GRANITE_3_8B, {"hidden_act": "gelu"}),
        (published.SMOLLM3_3B, {"layer_types": ["sliding_attention"] * 36}),
        (published.SMOLLM3_3B, {"no_rope_layers": [1, 0]}),
    ],
    ids=lambda each: each["model_type"] if "architectures" in each else next(iter(each)),
)
def test_a_setting_that_is_not_applied_is_refused_by_name(config, changes, tmp_path):
    with pytest.raises(CheckpointError, match=next(iter(changes))):
        read_spec(published.write_config(tmp_path, config, **changes))


@pytest.mark.parametrize("changes", [{"norm_topk_prob": False}, {"use_sliding_window": True}])
def test_qwen3_vl_refuses_the_settings_of_qwen3_that_it_lacks(changes, tmp_path):
    config = json.loads((save_random_model("qwen3-vl-moe", tmp_path) / "config.json").read_text())
    with pytest.raises(CheckpointError, match=next(iter(changes))):
        read_spec(published.write_config(tmp_path, config, **changes))


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("mixtral", "model.layers.1.block_sparse_moe.experts.2.w2.weight"),
        ("glm4-moe", "model.layers.2.mlp.gate.e_score_correction_bias"),
        ("qwen2.5-vl", "lm_head.weight"),
        ("mistral3-small", "language_model.lm_head.weight"),
        ("mistral3-fp8", TEXT + "mlp.up_proj.weight_scale_inv"),
    ],
)
def test_a_missing_or_unexpected_tensor_is_named(name, tensor, tmp_path):
    folder = save_random_model(name, tmp_path / "a")
    lacking = rewrite(edited(folder, tmp_path / "b"), lambda tensors: {k: v for k, v in tensors.items() if k != tensor})
    with pytest.raises(CheckpointError, match=f"has no tensor {tensor},"):
        logits(lacking)
    with pytest.raises(CheckpointError, match=f"has the tensor {tensor}_2,"):
        logits(rewrite(folder, lambda tensors: tensors | {tensor + "_2": torch.ones(1)}))


def test_the_layer_of_glm_for_multi_token_prediction_is_skipped(tmp_path):
    plain = save_random_model("glm4-flash", tmp_path / "a")
    whole = rewrite(
        edited(plain, tmp_path / "b"), lambda tensors: tensors | {"model.layers.3.hnorm.weight": torch.ones(72)}
    )
    np.testing.assert_array_equal(logits(whole), logits(plain))


@pytest.mark.parametrize("name", ["mistral3-fp8", "qwen3-vl-moe-fp8"])
def test_fp8_stays_quantised_and_packs(name, tmp_path):
    folder = servable_model(name, tmp_path / "a")
    matrices = open_whole(folder, native()).weights.matrices
    assert all(each.shape.quantisation for key, each in matrices.items() if key[0].isdigit() and "router" not in key)
    assert invoke("pack", folder, tmp_path / "packed").status == 0
    np.testing.assert_array_equal(logits(tmp_path / "packed", tp=2), logits(folder))


@pytest.mark.full
@pytest.mark.parametrize("name", ["mixtral", "glm4-flash", "mistral3", "qwen2.5-vl", "qwen3-vl-moe"])
def test_pack_rounds_as_a_worker_does(name, tmp_path):
    folder = servable_model(name, tmp_path / "a")
    assert invoke("pack", folder, tmp_path / "packed", "--quantization", "int4").status == 0
    np.testing.assert_array_equal(logits(tmp_path / "packed", tp=2), logits(folder, quantisation="int4"))
