"""gpt-oss, in bf16 and in MXFP4. The tests of every family compare it with `transformers` on the reference too."""

import json
from functools import cache, partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from splitfire.errors import CheckpointError, ConfigError
from splitfire.models.families import read_spec
from splitfire.models.shard import Shard, list_weights
from support.cli import invoke
from support.configs.gpt_oss import GPT_OSS, MXFP4
from support.models import edited, log_softmax, oracle_logprobs, random_tokens, save_random_model, servable_model
from support.native import each_isa, native, open_back_end
from support.one_answer import check_one_answer
from support.pinned import PUBLISHED
from support.quantised import DEQUANTISED
from support.shards import logits_in_chunks, open_sharded

TOKENS, CHUNKS = random_tokens(300), (140, 1, 1, 1, 64)  # a prompt that is longer than the window, then decoded tokens
ONE_THREAD, REFERENCE = partial(native, threads=1), partial(open_back_end, "reference")
each_format = pytest.mark.parametrize("name", ["gpt-oss", "gpt-oss-mxfp4"])
needs_published = pytest.mark.skipif(not PUBLISHED.exists(), reason="needs the published configs")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: servable_model(name, tmp_path_factory.mktemp(name)))


def logits(folder, kernels=ONE_THREAD, chunks=CHUNKS, tokens=TOKENS, **layout):
    return logits_in_chunks(open_sharded(folder, kernels, **layout), tokens, chunks)


def rewritten(original, folder, change):
    tensors = {name: each.clone() for name, each in load_file(original / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, edited(original, folder) / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def oracle(saved):
    return cache(lambda name: [oracle_logprobs(saved(name), TOKENS, each) for each in (torch.float32, torch.bfloat16)])


@each_format
@each_isa
def test_it_is_no_further_from_fp32_than_transformers_in_bf16(saved, oracle, name, isa):
    (truth, rounded), ours = oracle(name), log_softmax(logits(saved(name), partial(native, isa)))
    assert np.abs(ours - truth).mean() <= np.abs(rounded - truth).mean()


@each_format
def test_chunks_threads_and_layouts_change_no_bit(saved, name):
    whole = logits(saved(name), partial(native, threads=3), (256,))
    for layout in ({}, {"tp": 3}, {"tp": 2, "pp": 2}, {"tp": 3, "expert_parallel": True}):
        np.testing.assert_array_equal(logits(saved(name), **layout), whole, err_msg=str(layout))


@each_isa
def test_mxfp4_gives_the_bits_of_the_weights_that_transformers_makes_of_it(saved, isa):
    folder, kernels = saved("gpt-oss-mxfp4"), partial(native, isa)
    np.testing.assert_array_equal(logits(folder, kernels), logits(folder / DEQUANTISED, kernels))


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_the_triton_kernels_agree_with_transformers_and_widen_mxfp4_exactly(tmp_path):
    folder, tokens = save_random_model("gpt-oss-mxfp4", tmp_path, torch.bfloat16, {"sliding_window": 8}), TOKENS[:14]
    run = partial(logits, kernels=partial(open_back_end, "triton"), tokens=tokens)
    ours, truth = run(folder, chunks=(13, 1)), oracle_logprobs(folder, tokens)
    rounded = oracle_logprobs(folder, tokens, torch.bfloat16)
    assert np.median(np.abs(log_softmax(ours) - truth)) <= np.median(np.abs(rounded - truth))
    np.testing.assert_array_equal(run(folder / DEQUANTISED, chunks=(14,)), ours)


@pytest.mark.full
def test_a_stack_gives_one_answer(tmp_path):
    check_one_answer(tmp_path, "gpt-oss-mxfp4", ["--max-model-len=1024"])


def test_mxfp4_packs_unpacks_and_is_not_rounded_again(saved, tmp_path):
    original, packed, unpacked = saved("gpt-oss-mxfp4"), tmp_path / "packed", tmp_path / "unpacked"
    assert invoke("pack", original, packed).status == invoke("unpack", packed, unpacked).status == 0
    assert (unpacked / "model.safetensors").read_bytes() == (original / "model.safetensors").read_bytes()
    np.testing.assert_array_equal(logits(packed, tp=2), logits(original))
    assert read_spec(original, "mxfp4") == read_spec(original)
    with pytest.raises(ConfigError, match="already in mxfp4"):
        read_spec(original, "int8")


def test_bf16_is_rounded_alike_at_load_by_pack_and_in_any_layout(saved, tmp_path):
    folder = saved("gpt-oss")
    rounded, exact = logits(folder, quantisation="int8"), logits(folder)
    assert 0 < np.median(np.linalg.norm(rounded - exact, axis=1) / np.linalg.norm(exact, axis=1)) < 0.08
    np.testing.assert_array_equal(logits(folder, quantisation="int8", tp=3), rounded)
    assert invoke("pack", folder, tmp_path / "packed", "--quantization=int8").status == 0
    for expert_parallel in (False, True):
        np.testing.assert_array_equal(logits(tmp_path / "packed", tp=2, expert_parallel=expert_parallel), rounded)


def test_a_layer_that_is_not_converted_keeps_its_bf16_experts(saved, tmp_path):
    original, prefix = saved("gpt-oss-mxfp4"), "model.layers.1.mlp.experts."
    plain = load_file(original / DEQUANTISED / "model.safetensors")

    def restore(tensors):
        for name in (prefix + "gate_up_proj", prefix + "down_proj"):
            del tensors[f"{name}_blocks"], tensors[f"{name}_scales"]
            tensors[name] = plain[name]

    section = MXFP4 | {"modules_to_not_convert": ["model.layers.1"]}
    mixed = edited(rewritten(original, tmp_path / "a", restore), tmp_path / "b", quantization_config=section)
    np.testing.assert_array_equal(logits(mixed), logits(original))


@pytest.mark.parametrize(
    ("tensor", "change", "message"),
    [
        ("self_attn.sinks", None, "has no tensor {}"),
        ("mlp.experts.down_proj_bias", None, "has no tensor {}"),
        ("mlp.experts.gate_up_proj_blocks", lambda each: each.flatten(2), "{} has shape"),
        ("mlp.experts.down_proj_scales", lambda each: each.float(), "{} is F32"),
        ("mlp.experts.down_proj_scales", lambda each: each.fill_(255), "{} holds a NaN"),
    ],
)
def test_a_faulty_tensor_is_named(saved, tmp_path, tensor, change, message):
    name = f"model.layers.1.{tensor}"

    def spoil(tensors):
        stored = tensors.pop(name)
        tensors |= {name: change(stored)} if change else {}

    with pytest.raises(CheckpointError, match=message.format(name)):
        logits(rewritten(saved("gpt-oss-mxfp4"), tmp_path, spoil))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"experts_per_token": 2}, "experts_per_token = 2"),
        ({"intermediate_size": 100}, "intermediate_size to be a multiple of 32"),
        ({"sliding_window": None}, "sliding_window is missing"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quant_method = 'fp8'"),
        ({"quantization_config": MXFP4 | {"block_size": 16}}, "'block_size' is not supported"),
        ({"model_type": "llama", "architectures": None, "swiglu_limit": 0}, "'mxfp4' is not supported for llama"),
    ],
)
def test_a_setting_that_would_be_dropped_is_refused(saved, tmp_path, changes, message):
    with pytest.raises(CheckpointError, match=message):
        read_spec(edited(saved("gpt-oss-mxfp4"), tmp_path, **changes))


def test_missing_settings_mean_what_they_do_to_transformers_and_alpha_is_applied(saved, tmp_path):
    folder = edited(saved("gpt-oss"), tmp_path)
    (folder / "config.json").write_text(json.dumps(GPT_OSS | {"model_type": "gpt_oss", "swiglu_alpha": 0.6}))
    np.testing.assert_allclose(log_softmax(logits(folder, REFERENCE)), oracle_logprobs(folder, TOKENS), atol=1e-3)


@needs_published
def test_the_published_config_with_smaller_counts_matches_transformers(saved, tmp_path):
    config = json.loads((PUBLISHED / "openai--gpt-oss-20b/config.json").read_text()) | GPT_OSS
    config |= {"layer_types": config["layer_types"][:2], "swiglu_limit": 7.0, "pad_token_id": 0, "eos_token_id": 1}
    folder = edited(saved("gpt-oss-mxfp4"), tmp_path)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / DEQUANTISED / "config.json").write_text(json.dumps(config | {"quantization_config": None}))
    np.testing.assert_allclose(log_softmax(logits(folder, REFERENCE)), oracle_logprobs(folder, TOKENS), atol=1e-3)


@needs_published
@pytest.mark.parametrize(("size", "gibibytes"), [("20b", 12.8), ("120b", 60.8)])
def test_the_published_models_have_the_size_on_their_model_card_and_fit_one_h100(size, gibibytes):
    folder = PUBLISHED / f"openai--gpt-oss-{size}"
    stored_bytes = sum(each.stored_bytes for each in list_weights(Shard.whole(read_spec(folder))))
    assert round(stored_bytes / 2**30, 1) == gibibytes
    outcome = invoke("plan", str(folder), "--gpus=1xH100", "--weights=dense", "--json")
    assert json.loads(outcome.stdout)["weight_bytes_per_gpu"] == pytest.approx(stored_bytes, rel=0.01)
