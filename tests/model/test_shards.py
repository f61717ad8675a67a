"""Shards of every family and format add up to the model, on both back ends."""

from functools import cache, partial

import numpy as np
import pytest
import torch

from splitfire.kernels.reference.backend import ReferenceKernels
from splitfire.models.families import read_spec
from support.models import NAMES, log_softmax, oracle_logprobs, random_tokens, save_random_model
from support.native import native
from support.shards import logits_in_chunks, open_sharded

TOKENS, CHUNKS = random_tokens(110), [37, 1, 1, 64]
reference, one_thread = partial(ReferenceKernels, 1), partial(native, threads=1)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A model's folder, and the log-probabilities that it should give."""

    @cache
    def save(name):
        folder = save_random_model(name, tmp_path_factory.mktemp(name), torch.bfloat16)
        return folder, oracle_logprobs(folder, TOKENS)

    return save


def logprobs(folder, kernels, tokens=TOKENS, **shape):
    return log_softmax(logits_in_chunks(open_sharded(folder, kernels, **shape), tokens, CHUNKS))


@pytest.mark.parametrize("name", NAMES)
def test_tp_2_by_pp_2_matches_transformers(saved, name):
    folder, truth = saved(name)
    np.testing.assert_allclose(logprobs(folder, reference, tp=2, pp=2), truth, atol=2e-3)


@pytest.mark.parametrize(
    ("name", "tp", "expert_parallel"),
    [
        ("llama", 3, False),  # more ranks than KV heads, which they share unevenly
        ("llama-yarn", 4, False),  # one KV head, and 1, 1, 2 and 2 query heads
        ("llama-biased", 4, False),  # 1, 1, 2 and 2 KV heads
        ("qwen3-moe", 3, True),
        ("granite-moe", 4, True),
        ("llama4", 2, True),
        ("deepseek", 3, True),
        ("kimi-int4", 3, True),
        ("deepseek-fp8", 3, False),  # cuts inside blocks of scales
        ("qwen3-int4", 4, False),
        ("llama-fp8-block", 4, False),  # heads that end inside blocks of scales
    ],
)
def test_uneven_and_expert_parallel_shapes_match_transformers(saved, name, tp, expert_parallel):
    folder, truth = saved(name)
    np.testing.assert_allclose(logprobs(folder, reference, tp=tp, expert_parallel=expert_parallel), truth, atol=2e-3)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.full
def test_native_shards_are_no_further_from_fp32_than_transformers_in_bf16(saved, name):
    """Over many tokens, since on either side one rounding can send a token to another expert."""
    (folder, _), ours, theirs = saved(name), [], []
    experts = any(layer.mlp.has_experts for layer in read_spec(folder).layers)
    for seed, shape in enumerate([{}, {"tp": 2}, {"tp": 2, "pp": 2, "expert_parallel": experts}] * (1 + experts)):
        truth = oracle_logprobs(folder, tokens := random_tokens(600, seed))
        theirs.append(np.abs(oracle_logprobs(folder, tokens, torch.bfloat16) - truth).mean())
        ours.append(np.abs(logprobs(folder, one_thread, tokens, **shape) - truth).mean())
    assert np.mean(ours) <= np.mean(theirs), (ours, theirs)


@pytest.mark.parametrize("name", ["llama3", "qwen2", "granite-moe", "llama4", "kimi-int4"])
def test_stages_change_no_bit(saved, name):
    folder, _ = saved(name)
    for tp in (1, 2):
        np.testing.assert_array_equal(logprobs(folder, one_thread, tp=tp, pp=2), logprobs(folder, one_thread, tp=tp))


@pytest.mark.parametrize(
    ("name", "tp", "expert_parallel"),
    [("llama-biased", 4, False), ("qwen3-int4", 3, False), ("deepseek-fp8", 3, False), ("llama4", 2, True)],
)
def test_tp_and_ep_change_no_bit(saved, name, tp, expert_parallel):
    folder, _ = saved(name)
    sharded = logprobs(folder, one_thread, tp=tp, expert_parallel=expert_parallel)
    np.testing.assert_array_equal(sharded, logprobs(folder, one_thread))


def test_a_stage_takes_four_gathers_a_layer_and_adds_up_only_the_embedding(saved):
    sums, gathers = [], []

    class Counting(ReferenceKernels):
        def all_reduce(self, x):
            sums.append(self)
            super().all_reduce(x)

        def all_gather(self, *arguments):
            gathers.append(self)
            super().all_gather(*arguments)

    model = open_sharded(saved("llama")[0], partial(Counting, 1), tp=2, pp=2)
    model.run([(TOKENS, 0, 5, [0])])
    for rank in (rank for stage in model.stages for rank in stage):
        assert sums.count(rank.kernels) == rank.shard.is_first
        assert gathers.count(rank.kernels) == 4 * len(rank.shard.layers) + rank.shard.is_last
