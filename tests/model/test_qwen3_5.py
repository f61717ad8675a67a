"""Qwen3.5 and Qwen3-Next on the decoder: close to `transformers`, and the same bits however they are run."""

import json
import re
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from splitfire.errors import CheckpointError, ConfigError
from splitfire.kernels.batch import NO_PAGE, STATE_SNAPSHOT, STATE_TARGET
from splitfire.models.families import read_spec
from support.cli import invoke
from support.models import HYBRIDS, edited, log_softmax, oracle_logprobs, random_tokens, save_random_model
from support.native import each_isa, native, open_back_end
from support.pinned import PUBLISHED
from support.shards import logits_in_chunks, open_sharded, open_whole

TOKENS = random_tokens(150)

# Settings that no published model has, and a recurrent last layer.
UNUSUAL = {
    "num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 24, "linear_value_head_dim": 40, "linear_conv_kernel_dim": 2, "head_dim": 32,
    "attention_bias": True, "norm_topk_prob": False, "mlp_only_layers": [1], "rms_norm_eps": 0.01,
    "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "partial_rotary_factor": 0.5},
}  # fmt: skip
each_hybrid = pytest.mark.parametrize("name", HYBRIDS)


def in_full(*values):
    return [pytest.param(each, marks=pytest.mark.full) for each in values]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: save_random_model(name, tmp_path_factory.mktemp("model"), torch.bfloat16))


@cache
def truth(folder, dtype=torch.float32):
    return oracle_logprobs(folder, TOKENS, dtype)


def assert_exact(folder, tokens):
    """The reference computes in fp32 throughout."""
    ours = logits_in_chunks(open_whole(folder, open_back_end("reference")), tokens, [30, 1, 1, 2])
    np.testing.assert_allclose(log_softmax(ours), truth(folder)[: len(tokens)], atol=2e-3)


def with_tensors(original, folder, change):
    tensors = load_file(original / "model.safetensors")
    change(tensors)
    save_file(tensors, edited(original, folder) / "model.safetensors")
    return folder


@each_hybrid
def test_the_reference_matches_transformers(saved, name):
    assert_exact(saved(name), TOKENS[:40])


@pytest.mark.parametrize("name", ["qwen3.5-vision", "qwen3.5-moe-fp8"])
def test_the_published_forms_match_transformers(saved, name):
    assert_exact(saved(name), TOKENS[:8])


def test_unusual_settings_match_transformers(tmp_path):
    folder = save_random_model("qwen3-next", tmp_path, changes=UNUSUAL)
    assert_exact(folder, TOKENS[:40])
    runner, runs = open_whole(folder, native()), [(TOKENS, 0, 20, [0])]
    np.testing.assert_array_equal(runner.run(runs, output_rows=[7, 19]), runner.run(runs)[[7, 19]])


@each_isa
@pytest.mark.parametrize("name", [HYBRIDS[0], *in_full(*HYBRIDS[1:])])
def test_native_is_no_further_from_fp32_than_transformers_in_bf16(saved, name, isa):
    folder = saved(name)
    ours = log_softmax(logits_in_chunks(open_whole(folder, native(isa)), TOKENS, [100, *[1] * 50]))
    assert np.abs(ours - truth(folder)).mean() <= np.abs(truth(folder, torch.bfloat16) - truth(folder)).mean()


@pytest.mark.full
@pytest.mark.timeout(900)
def test_triton_is_close_to_transformers_with_the_same_bits_in_any_chunks(tmp_path):
    small = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "num_attention_heads": 2}
    small |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    folder = save_random_model("qwen3.5-moe", tmp_path, torch.bfloat16, small)
    runner = open_whole(folder, open_back_end("triton"), 8)
    whole = logits_in_chunks(runner, TOKENS[:6], [6])
    assert np.abs(log_softmax(whole) - truth(folder)[:6]).mean() < 0.02
    np.testing.assert_array_equal(logits_in_chunks(runner, TOKENS[:6], [4, 1, 1]), whole)


@each_hybrid
def test_chunks_threads_and_other_sequences_change_no_bit(saved, name):
    whole = logits_in_chunks(open_whole(saved(name), native(threads=1, packed=False)), TOKENS, [150])
    runner, other = open_whole(saved(name), native(threads=3)), random_tokens(9, seed=1)
    np.testing.assert_array_equal(logits_in_chunks(runner, TOKENS, [1, 2, 1, 37, 3, 64]), whole)
    runner.run([(other, 0, 8, [1]), (TOKENS, 0, 20, [0])])
    among = runner.run([(TOKENS, 20, 1, [0]), (other, 8, 1, [1]), (other, 0, 5, [2])])
    np.testing.assert_array_equal(among[0], whole[20])


def test_snapshots_and_drafts_change_no_bit(saved, monkeypatch):
    runner = open_whole(saved("qwen3.5-moe"), native())
    whole, forward, pages = runner.run([(TOKENS, 0, 30, [0])]), runner._forward, runner.batch.state_pages

    def snapshot_row_9_and_draft_from_row_20():
        pages[:, STATE_TARGET] = NO_PAGE
        pages[9, STATE_SNAPSHOT], pages[19, STATE_TARGET] = 5, 0
        forward()

    with monkeypatch.context() as patch:
        patch.setattr(runner, "_forward", snapshot_row_9_and_draft_from_row_20)
        runner.run([([*TOKENS[:20], 1, 2, 3], 0, 23, [0])])
    np.testing.assert_array_equal(runner.run([(TOKENS, 20, 10, [0])]), whole[20:])
    runner.caches[1].data[0] = runner.caches[1].data[5]
    np.testing.assert_array_equal(runner.run([(TOKENS, 10, 20, [0])]), whole[10:])


@pytest.mark.parametrize(
    ("name", "layout"),
    [("qwen3.5", (3, 1)), ("qwen3.5", (1, 4)), ("qwen3.5-moe", (2, 1, True)), ("qwen3-next", (3, 1))],
)
def test_any_parallel_layout_gives_the_same_bits(saved, name, layout):
    tokens = TOKENS[:20]
    sharded = open_sharded(saved(name), lambda: native(threads=1), *layout)
    whole = logits_in_chunks(open_whole(saved(name), native()), tokens, [20])
    np.testing.assert_array_equal(logits_in_chunks(sharded, tokens, [17, 1]), whole)


def test_more_ranks_than_key_heads_are_refused(saved):
    with pytest.raises(ConfigError, match="each rank needs a key head of the linear attention, and it has 3"):
        open_sharded(saved("qwen3.5-moe"), native, tp=4)


def test_fused_experts_fp32_vectors_and_mtp_load_as_published(saved, tmp_path):
    def publish(tensors):
        for prefix in {name.partition("experts.")[0] + "experts." for name in tensors if ".experts." in name}:
            gate, up, down = (
                torch.stack([tensors.pop(f"{prefix}{expert}.{part}_proj.weight") for expert in range(5)])
                for part in ("gate", "up", "down")
            )
            tensors |= {prefix + "gate_up_proj": torch.cat([gate, up], 1), prefix + "down_proj": down}
        tensors |= {
            name: each.float() for name, each in tensors.items() if name.endswith(("A_log", "attn.norm.weight"))
        }
        tensors["mtp.fc.weight"] = torch.zeros(72, 144)

    original, runs = saved("qwen3.5-moe-vision"), [(TOKENS, 0, 10, [0])]
    folder = with_tensors(original, tmp_path, publish)
    assert_exact(folder, TOKENS[:4])
    np.testing.assert_array_equal(open_whole(folder, native()).run(runs), open_whole(original, native()).run(runs))


@pytest.mark.parametrize("tensor", ["model.layers.1.linear_attn.dt_bias", "model.layers.0.linear_attn.conv1d.bias"])
def test_a_missing_or_unexpected_tensor_is_named(saved, tmp_path, tensor):
    def toggle(tensors):
        if tensors.pop(tensor, None) is None:
            tensors[tensor] = torch.zeros(1152)

    with pytest.raises(CheckpointError, match=re.escape(tensor)):
        open_whole(with_tensors(saved("qwen3.5"), tmp_path, toggle), native())


@pytest.mark.parametrize(
    "change",
    [
        {"attn_output_gate": False}, {"output_gate_type": "sigmoid"}, {"mamba_ssm_dtype": "bfloat16"},
        {"hidden_act": "gelu"}, {"norm_topk_prob": False}, {"mlp_only_layers": [0]}, {"decoder_sparse_step": 2},
        {"linear_num_value_heads": 4}, {"layer_types": ["sliding_attention"] * 8}, {"sliding_window": 64},
        {"layer_types": ["linear_attention"] * 8}, {"partial_rotary_factor": 0.5},
    ],
    ids=lambda change: next(iter(change)),
)  # fmt: skip
def test_a_setting_that_would_be_dropped_is_refused_by_name(saved, tmp_path, change):
    config = json.loads((saved("qwen3.5-moe") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(CheckpointError, match=next(iter(change))):
        read_spec(tmp_path)


@pytest.mark.parametrize("model", ["27B", *in_full("35B-A3B", "397B-A17B")])
def test_the_published_configs_plan(model):
    if not (folder := PUBLISHED / f"Qwen--Qwen3.5-{model}").exists():
        pytest.skip("needs the published configs")
    outcome = invoke("plan", str(folder), "--gpus", "8xH200")
    assert outcome.status == 0, outcome
