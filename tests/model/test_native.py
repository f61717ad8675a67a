"""The decoder on the native kernels: close to `transformers`, and the same bits however it is run."""

import numpy as np
import pytest
import torch

from splitfire.kv.keys import BLOCK_TOKENS
from support.models import log_softmax, oracle_logprobs, random_tokens, save_random_model
from support.native import each_isa, native
from support.shards import PAGES, logits_in_chunks, open_whole

TOKENS = random_tokens(600)  # more than one span of attention


@pytest.fixture(
    scope="module", params=["llama", "llama3", "llama-biased", "llama-yarn", "llama4", "deepseek", "deepseek-plain"]
)
def folder(request, tmp_path_factory):
    return save_random_model(request.param, tmp_path_factory.mktemp("model"), torch.bfloat16)


def error(logprobs, truth):
    return np.abs(logprobs - truth).mean()


@each_isa
def test_no_further_from_fp32_than_transformers_in_bf16(folder, isa):
    truth = oracle_logprobs(folder, TOKENS)
    ours = log_softmax(logits_in_chunks(open_whole(folder, native(isa)), TOKENS, [256]))
    assert error(ours, truth) <= error(oracle_logprobs(folder, TOKENS, torch.bfloat16), truth)


@each_isa
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_weight_types_in_shards(tmp_path, isa, dtype):
    folder = save_random_model("llama-biased", tmp_path, dtype, max_shard_size="50KB")
    truth = oracle_logprobs(folder, TOKENS)
    ours = log_softmax(logits_in_chunks(open_whole(folder, native(isa)), TOKENS, [256, 1, 3]))
    assert error(ours, truth) <= error(oracle_logprobs(folder, TOKENS, torch.bfloat16), truth) / 2


@each_isa
def test_chunks_threads_and_packing_change_no_bit(folder, isa):
    whole = logits_in_chunks(open_whole(folder, native(isa, 1, packed=False), 600), TOKENS, [600])
    for threads, chunks in [(2, [1]), (3, [2, 3, 5, 7, 13, 16, 97])]:
        np.testing.assert_array_equal(logits_in_chunks(open_whole(folder, native(isa, threads)), TOKENS, chunks), whole)


@each_isa
def test_other_sequences_in_the_batch_change_no_bit(folder, isa):
    runner, other = open_whole(folder, native(isa)), random_tokens(50, seed=1)
    alone = runner.run([(TOKENS, 0, 40, [0, 1])])
    among = runner.run([(other, 0, 50, [1, 0]), (TOKENS, 0, 40, [3, 2]), (other, 0, 1, [4])])
    np.testing.assert_array_equal(among[50:90], alone)


def test_rows_without_logits_change_no_bit(folder):
    runner, runs = open_whole(folder, native()), [(TOKENS, 0, 40, [0, 1])]
    np.testing.assert_array_equal(runner.run(runs, output_rows=[7, 39]), runner.run(runs)[[7, 39]])


def test_exported_pages_carry_a_sequence_to_another_runner(folder):
    source, target = open_whole(folder, native()), open_whole(folder, native())
    source.run([(TOKENS, 0, 45, [0, 1])])
    kv = source.shard.page_shapes[0]
    for first in range(0, len(source.shard.group_layers) * PAGES, PAGES):
        for theirs, ours, tokens in [(0, 8, BLOCK_TOKENS), (1, 3, 45 - BLOCK_TOKENS)]:
            unit_bytes = tokens * kv.stored_dim * source.kernels.kv_value_bytes
            block = np.zeros((kv.layers * kv.heads, unit_bytes + 8), np.uint8)[:, :-8]
            source.kernels.copier(source.cache).export_page(first + theirs, tokens, block)
            target.kernels.copier(target.cache).import_page(first + ours, tokens, block)
    expected = source.run([(TOKENS, 45, 5, [0, 1])])
    np.testing.assert_array_equal(target.run([(TOKENS, 45, 5, [8, 3])]), expected)
