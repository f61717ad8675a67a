"""The decoder on the native kernels: close to `transformers`, and the same bits however it is run."""

import numpy as np
import pytest
import torch

from splitfire.spec.keys import BLOCK_TOKENS
from support.models import (
    CONFIGS,
    log_softmax,
    logits_in_chunks,
    open_runner,
    oracle_logprobs,
    plan_of,
    random_tokens,
    save_random_model,
)
from support.native import each_isa, native

TOKENS = random_tokens(600)  # more than one span of attention


@pytest.fixture(scope="module", params=CONFIGS)
def folder(request, tmp_path_factory):
    return save_random_model(request.param, tmp_path_factory.mktemp("model"), torch.bfloat16)


def error(logprobs, truth):
    return np.abs(logprobs - truth).mean()


@each_isa
def test_no_further_from_fp32_than_transformers_in_bf16(folder, isa):
    truth = oracle_logprobs(folder, TOKENS)
    ours = log_softmax(logits_in_chunks(open_runner(folder, native(isa)), TOKENS, [256]))
    assert error(ours, truth) <= error(oracle_logprobs(folder, TOKENS, torch.bfloat16), truth)


@each_isa
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_weight_types_in_shards(tmp_path, isa, dtype):
    folder = save_random_model("llama-biased", tmp_path, dtype, max_shard_size="50KB")
    truth = oracle_logprobs(folder, TOKENS)
    ours = log_softmax(logits_in_chunks(open_runner(folder, native(isa)), TOKENS, [256, 1, 3]))
    assert error(ours, truth) <= error(oracle_logprobs(folder, TOKENS, torch.bfloat16), truth) / 2


@each_isa
def test_chunks_threads_and_packing_change_no_bit(folder, isa):
    whole = logits_in_chunks(open_runner(folder, native(isa, 1, packed=False), 600), TOKENS, [600])
    for threads, chunks in [(2, [1]), (3, [2, 3, 5, 7, 13, 16, 97])]:
        np.testing.assert_array_equal(
            logits_in_chunks(open_runner(folder, native(isa, threads)), TOKENS, chunks), whole
        )


@each_isa
def test_other_sequences_in_the_batch_change_no_bit(folder, isa):
    runner, other = open_runner(folder, native(isa)), random_tokens(50, seed=1)
    alone = runner.logits(plan_of((TOKENS, 0, 40, [0, 1])))
    among = runner.logits(plan_of((other, 0, 50, [1, 0]), (TOKENS, 0, 40, [3, 2]), (other, 0, 1, [4])))
    np.testing.assert_array_equal(among[50:90], alone)


def test_rows_without_logits_change_no_bit(folder):
    runner, plan = open_runner(folder, native()), plan_of((TOKENS, 0, 40, [0, 1]))
    every = runner.logits(plan)
    plan.output_rows[:] = [7, 39]
    np.testing.assert_array_equal(runner.logits(plan), every[[7, 39]])


def test_exported_pages_carry_a_sequence_to_another_runner(folder):
    source, target = open_runner(folder, native()), open_runner(folder, native(), pages=9)
    source.logits(plan_of((TOKENS, 0, 45, [0, 1])))
    for theirs, ours, tokens in [(0, 8, BLOCK_TOKENS), (1, 3, 45 - BLOCK_TOKENS)]:
        block = np.zeros((source.kv_units, tokens * source.kv_unit_token_bytes + 8), np.uint8)[:, :-8]
        source.export_page(theirs, tokens, block)
        target.import_page(ours, tokens, block)
    expected = source.logits(plan_of((TOKENS, 45, 5, [0, 1])))
    np.testing.assert_array_equal(target.logits(plan_of((TOKENS, 45, 5, [8, 3]))), expected)
