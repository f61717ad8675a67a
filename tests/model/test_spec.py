"""Reading config.json, and checking a checkpoint against it."""

import json
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from splitfire.config import WorkerConfig
from splitfire.engine.runner import load_runner
from splitfire.errors import SplitfireError
from splitfire.kernels.reference.backend import ReferenceKernels
from splitfire.models.families import read_spec
from splitfire.models.rope import Rope
from splitfire.models.rope_table import rope_table
from support.models import edited, log_softmax, oracle_logprobs, random_tokens, save_random_model
from support.shards import logits_in_chunks, open_whole


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_random_model("llama3", tmp_path_factory.mktemp("model"))


def test_transformers_4_and_5_write_the_same_model(original, tmp_path):
    scaling = json.loads((original / "config.json").read_text())["rope_parameters"]
    theta = int(scaling.pop("rope_theta"))
    old = read_spec(edited(original, tmp_path, rope_parameters=None, rope_theta=theta, rope_scaling=scaling))
    assert old.rope.scaling.factor == 8
    assert old.digest() == read_spec(original).digest()


def test_the_digest_follows_the_arithmetic_alone(original, tmp_path):
    assert read_spec(edited(original, tmp_path, initializer_range=1)).digest() == read_spec(original).digest()
    assert read_spec(edited(original, tmp_path, dtype=None)).digest() == read_spec(original).digest()
    assert read_spec(edited(original, tmp_path, rms_norm_eps=1e-3)).digest() != read_spec(original).digest()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2"}, "'gpt2' is not supported"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"model_type": ["llama"]}, "is not supported"),
        ({"model_type": "qwen2", "layer_types": ["linear_attention"] * 2}, "'linear_attention' is not supported"),
        ({"model_type": "qwen2", "layer_types": ["full_attention"]}, "layer_types must cover all 2"),
        ({"model_type": "qwen2", "dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ({"model_type": "kimi_k25", "text_config": {"model_type": "kimi_linear"}}, "text_config: model_type"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "72"}, "hidden_size must be a whole number"),
        ({"num_key_value_heads": 4}, "not a multiple of num_key_value_heads"),
        ({"vocab_size": 300}, "embed_tokens.weight has shape"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "has the tensor model.layers.1"),
        ({"tie_word_embeddings": False}, "no tensor lm_head.weight"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(original, tmp_path, changes, cause):
    with pytest.raises(SplitfireError, match=cause):
        load_runner(WorkerConfig(str(edited(original, tmp_path, **changes))), 16)


def test_a_bias_that_the_config_hides_is_refused(tmp_path):
    folder = edited(save_random_model("llama-biased", tmp_path / "a"), tmp_path / "b", mlp_bias=False)
    with pytest.raises(SplitfireError, match=r"mlp\.\w+\.bias"):
        load_runner(WorkerConfig(str(folder)), 16)


def test_a_stored_head_wins_over_tying(tmp_path):
    folder = edited(save_random_model("llama", tmp_path / "a"), tmp_path / "b", tie_word_embeddings=True)
    tokens = random_tokens(8)
    logits = logits_in_chunks(open_whole(folder, ReferenceKernels(1)), tokens, [8])
    np.testing.assert_allclose(log_softmax(logits), oracle_logprobs(folder, tokens), atol=1e-3)


def test_a_stored_copy_of_a_tied_head_takes_no_memory(original, tmp_path):
    path = edited(original, tmp_path) / "model.safetensors"
    tensors = load_file(path)
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].copy()}, path)
    plain, doubled = (load_runner(WorkerConfig(str(folder)), 16).own_status() for folder in (original, tmp_path))
    assert doubled.weight_bytes == plain.weight_bytes


@pytest.mark.parametrize(("original_positions", "context"), [(1024, 4096), (800, 3200), (64, 1024)])
def test_yarn_that_is_added_to_a_config_lengthens_the_context(original, tmp_path, original_positions, context):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": original_positions}
    assert read_spec(edited(original, tmp_path, rope_scaling=yarn)).max_positions == context


def test_a_long_rope_table_is_made_in_little_more_than_its_own_memory():
    tracemalloc.start()
    table = rope_table(Rope(16, 1e4, False, None), 200_000)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1.1 * table.nbytes
    np.testing.assert_allclose(table[:, 8], np.sin(np.arange(200_000)), atol=1e-6)  # the first pair turns by 1


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"max_model_len": 1025}, "limit of 1024"),
        ({"kv_cache_bytes": 100}, "too small"),
        ({"kv_cache_bytes": 1 << 50}, "too little memory"),
    ],
)
def test_sizes_that_cannot_work_are_refused(original, settings, cause):
    with pytest.raises(SplitfireError, match=cause):
        load_runner(WorkerConfig(str(original), **settings), 16)
