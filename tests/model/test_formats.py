"""Checkpoints as they are published: their names, their quantisation, and what a rank reads of them."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from splitfire.config import ParallelLayout
from splitfire.errors import CheckpointError
from splitfire.loading import checkpoint as checkpoint_module
from splitfire.loading.checkpoint import open_checkpoint
from splitfire.loading.loader import load_weights
from splitfire.loading.matching import match_weights
from splitfire.loading.memos import remembered_digest
from splitfire.loading.tensor_file import TensorFile
from splitfire.models.families import read_spec
from splitfire.models.shard import Shard, list_weights
from splitfire.planning.stages import cut_model
from support.cli import invoke
from support.models import (
    BLOCK_FP8,
    NAMES,
    QUANTISED,
    edited,
    log_softmax,
    oracle_logprobs,
    random_tokens,
    save_random_model,
    servable_model,
)
from support.native import native, open_back_end
from support.quantised import fp8, int4, quantise
from support.shards import logits_in_chunks, open_sharded, open_whole

TOKENS = random_tokens(40)


@pytest.fixture(scope="module")
def kimi(tmp_path_factory):
    return servable_model("kimi-int4", tmp_path_factory.mktemp("kimi"))


def logits(folder, **layout):
    return logits_in_chunks(open_sharded(folder, lambda: native(threads=1), **layout), TOKENS, [40])


def rewrite(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(change(tensors), path)
    return folder


@pytest.mark.parametrize("name", ["qwen3-moe", "granite-moe", "kimi"])
def test_the_names_that_transformers_has_in_memory_load_too(name, tmp_path):
    published = save_random_model(name, tmp_path / "a")
    in_memory = save_random_model(name, tmp_path / "b", save_original_format=False)
    assert any(each.endswith("experts.gate_up_proj") for each in open_checkpoint(in_memory).tensors)
    assert not any(each.endswith("experts.gate_up_proj") for each in open_checkpoint(published).tensors)
    np.testing.assert_array_equal(logits(in_memory, tp=2), logits(published, tp=2))


def test_kimi_k2_is_deepseek_and_layers_for_multi_token_prediction_are_skipped(tmp_path):
    plain = save_random_model("deepseek", tmp_path / "a")
    other = edited(plain, tmp_path / "b", model_type="kimi_k2", num_nextn_predict_layers=1)
    rewrite(other, lambda tensors: tensors | {"model.layers.3.eh_proj.weight": torch.ones(3, 3)})
    np.testing.assert_array_equal(logits(other), logits(plain))
    with pytest.raises(CheckpointError, match=r"has the tensor model\.layers\.3\.eh_proj"):
        logits(edited(other, tmp_path / "c", num_nextn_predict_layers=0))


@pytest.mark.parametrize("name", [*(name for name in NAMES if name in QUANTISED), "llama4-vision", "granite-moe"])
def test_the_config_alone_tells_the_weights_and_their_stored_size(name, tmp_path):
    shard = Shard.whole(read_spec(save_random_model(name, tmp_path, torch.bfloat16)))
    checkpoint, foreseen = open_checkpoint(tmp_path), list_weights(shard)
    found = match_weights(checkpoint, shard)
    if name == "mistral3-fp8":  # its config does not say that each tensor's one scale is bf16
        assert {each.scale_dtype for each in found} == {"BF16"}
        found = [replace(each, scale_dtype="F32") for each in found]
    assert [each.matrix for each in foreseen] == [each.matrix for each in found]
    text = [key for key in checkpoint.tensors if key.startswith(("model.", "lm_head", "language_model"))]
    stored_bytes = sum(checkpoint.tensors[key].size_bytes for key in text if not key.startswith("model.visual."))
    assert sum(each.stored_bytes for each in foreseen) == pytest.approx(stored_bytes, rel=0.002)


@pytest.mark.parametrize(("name", "most_bits"), [("kimi-int4", 5), ("deepseek-fp8", 9), ("deepseek-fp8-channel", 9)])
def test_experts_stay_quantised_in_memory(name, most_bits, tmp_path):
    for rank in open_sharded(save_random_model(name, tmp_path, torch.bfloat16), native, tp=2).stages[0]:
        for part in ("up", "down"):
            matrix = rank.weights.matrices[f"1.experts.{part}"]
            assert 8 * matrix.data.nbytes <= most_bits * matrix.shape.count * matrix.shape.rows * matrix.shape.inputs


def test_latent_attention_keeps_block_scales_through_its_transposition(tmp_path):
    matrices = open_whole(save_random_model("deepseek-fp8", tmp_path), native()).weights.matrices
    assert all(matrices[f"0.{name}"].shape.quantisation for name in ("qkv", "query", "head_keys", "head_values", "out"))


def test_scales_that_are_wider_than_the_config_says_are_not_rounded(tmp_path):
    exact = save_random_model("kimi-int4", tmp_path / "a", torch.float32)
    config = json.loads((exact / "config.json").read_text())
    misleading = edited(exact, tmp_path / "b", text_config=config["text_config"] | {"dtype": "bfloat16"})
    assert read_spec(misleading).dtype == "BF16"
    np.testing.assert_array_equal(logits(misleading), logits(exact))


@pytest.mark.parametrize("name", ["kimi-int4", "deepseek-fp8"])
def test_a_quantised_checkpoint_packs_and_unpacks(name, tmp_path, monkeypatch):
    original, packed, unpacked = servable_model(name, tmp_path / "a"), tmp_path / "packed", tmp_path / "unpacked"
    assert invoke("pack", original, packed).status == invoke("unpack", packed, unpacked).status == 0
    assert (unpacked / "model.safetensors").read_bytes() == (original / "model.safetensors").read_bytes()
    expected = logits(original, tp=2)
    monkeypatch.setattr(checkpoint_module, "CHUNK_BYTES", 20_000)  # columns are gathered from several pieces
    np.testing.assert_array_equal(logits(packed, tp=2), expected)


def test_a_rank_reads_only_its_own_layers_and_experts(kimi, monkeypatch):
    checkpoint, names, read = open_checkpoint(kimi), [], TensorFile.read
    time.sleep(0.05)  # the digest of a file that has only just changed is not remembered
    content = checkpoint.digest()
    monkeypatch.setattr(TensorFile, "read", lambda file, name, *span: names.append(name) or read(file, name, *span))
    last = cut_model(read_spec(kimi), ParallelLayout(2, 2, expert_parallel=True))[3]
    assert load_weights(checkpoint, match_weights(checkpoint, last), native(), 0).digest == content
    assert {name.split(".experts.")[1][0] for name in names if ".experts." in name} == {"2", "3"}
    assert not [name for name in names if "layers.0." in name or "embed_tokens" in name or "vision" in name]


def test_of_ranks_that_start_together_one_hashes_the_checkpoint(tmp_path):
    (tmp_path / "weights").touch()
    status, barrier, calls = (tmp_path / "weights").stat(), threading.Barrier(4), []
    time.sleep(0.05)  # the digest of a file that has only just changed is not remembered

    def compute():
        calls.append(1)
        time.sleep(0.1)
        return bytes(32)

    def start(_):
        barrier.wait()
        return remembered_digest([status], compute)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(start, range(4))) == [bytes(32)] * 4
    assert len(calls) == 1


def test_every_rank_refuses_a_fault_in_any_shard(kimi, tmp_path):
    name = "language_model.model.layers.1.mlp.experts.3.down_proj.weight_scale"
    rewrite(edited(kimi, tmp_path), lambda tensors: tensors | {name: tensors[name][:, 1:].contiguous()})
    for shard in cut_model(read_spec(tmp_path), ParallelLayout(2, 2, expert_parallel=True)):
        with pytest.raises(CheckpointError, match=f"{name} has shape"):
            match_weights(open_checkpoint(tmp_path), shard)


@pytest.mark.parametrize(
    ("scale", "unused"), [("weight_scale", "input_scale"), ("weight_scale_inv", "activation_scale")]
)
def test_fp8_with_one_scale_a_tensor_under_either_name(tmp_path, scale, unused):
    config = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]}
    quantise(save_random_model("llama-biased", tmp_path), config, "_proj")
    extra = {f"model.layers.0.mlp.up_proj.{unused}": torch.ones(())}
    rewrite(
        tmp_path, lambda tensors: extra | {name.replace("weight_scale", scale): each for name, each in tensors.items()}
    )
    ours = logits_in_chunks(open_whole(tmp_path, open_back_end("reference")), TOKENS, [40])
    np.testing.assert_allclose(log_softmax(ours), oracle_logprobs(tmp_path, TOKENS), atol=1e-3)
    np.testing.assert_array_equal(logits(tmp_path, tp=2), logits(tmp_path))
    assert read_spec(tmp_path).names.method == "fp8"


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.base_model.model."])
def test_a_model_that_was_saved_inside_a_training_wrapper_is_the_same_model(tmp_path, prefix):
    expected = logits(save_random_model("llama-biased", tmp_path))
    rewrite(tmp_path, lambda tensors: {prefix + name: each for name, each in tensors.items()})
    np.testing.assert_array_equal(logits(tmp_path), expected)
    rewrite(tmp_path, lambda tensors: tensors | {f"{prefix}model.layers.0.mlp.up_proj.lora_A.weight": torch.ones(1)})
    with pytest.raises(CheckpointError, match="unmerged LoRA adapter"):
        logits(tmp_path)


def test_a_quantisation_that_is_described_elsewhere_is_refused_by_plan_and_workers(kimi, tmp_path):
    def plan():
        return invoke("plan", tmp_path, "--gpus", "1xH100")

    edited(kimi, tmp_path, quantization_config=None, quantization={"bits": 4})
    assert "quantization describes a quantisation that is not supported" in plan().error()
    path = edited(kimi, tmp_path, quantization_config=None) / "hf_quant_config.json"
    path.write_text(json.dumps({"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}))
    assert plan().status == 0
    path.write_text(json.dumps({"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}}))
    assert "hf_quant_config.json: ModelOpt's quantisation 'NVFP4' is not supported" in plan().error()
    with pytest.raises(CheckpointError, match="NVFP4"):
        open_whole(tmp_path, native())


def with_weights(**changes):
    config = int4(32, [])
    config["config_groups"]["group_0"]["weights"] |= changes
    return config


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "gptq"}, "quant_method 'gptq'"),
        ({"quant_method": "gguf"}, "give that file as the model"),
        (with_weights(symmetric=False), "symmetric = False"),
        (with_weights(actorder="group"), "actorder = 'group'"),
        (with_weights(num_bits=8), "num_bits = 8"),
        (with_weights(type="float"), "type 'float' with num_bits = 4"),
        (with_weights(strategy="tensor_group"), "strategy 'tensor_group'"),
        (with_weights(group_size=0), "group_size must be"),
        (int4(32, []) | {"format": "marlin-24"}, "format = 'marlin-24'"),
        (int4(32, []) | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config: format"),
        (int4(32, []) | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (int4(32, ["re:("]), "not a regular expression"),
        (int4(32, []), r"no tensor \S+q_a_proj\.weight_packed"),
        (fp8("block", [], block_structure=[128]), "block_structure must be"),
        (BLOCK_FP8 | {"fmt": "e5m2"}, "fmt = 'e5m2'"),
        (BLOCK_FP8, r"q_a_proj\.weight is BF16, but config.json implies F8_E4M3"),
        (None, r"no tensor \S+experts\.0\.gate_proj\.weight,"),
    ],
)
def test_a_quantisation_that_cannot_be_served_is_refused_by_name(kimi, tmp_path, config, cause):
    with pytest.raises(CheckpointError, match=cause):
        open_whole(edited(kimi, tmp_path, quantization_config=config), native())
