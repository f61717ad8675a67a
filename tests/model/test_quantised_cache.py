"""The decoder with an 8-bit KV cache: close to `transformers`, and the same bits however it is run."""

from functools import cache, partial

import numpy as np
import pytest
import torch

from splitfire.config import KvCacheDtype
from support.models import log_softmax, oracle_logprobs, random_tokens, save_random_model
from support.native import native, open_back_end
from support.shards import logits_in_chunks, open_sharded

TOKENS = random_tokens(600)  # more than one span of attention
INT8, FP8 = KvCacheDtype.INT8, KvCacheDtype.FP8
SLOW_CASES = [("llama4", FP8), ("deepseek", INT8), ("qwen3.5-moe", INT8)]
CASES = [("llama-biased", INT8), ("deepseek", FP8)]
CASES += [pytest.param(*each, marks=pytest.mark.full) for each in SLOW_CASES]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: save_random_model(name, tmp_path_factory.mktemp(name), torch.bfloat16))


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_chunks_batches_threads_and_layouts_change_no_bit(saved, name, dtype):
    def opened(threads=1, kv_dtype=dtype, **layout):
        return open_sharded(saved(name), partial(native, threads=threads), kv_dtype=kv_dtype, **layout)

    model, other = opened(), random_tokens(50, seed=1)
    whole = logits_in_chunks(model, TOKENS, [256])
    assert not np.array_equal(whole, logits_in_chunks(opened(kv_dtype=KvCacheDtype.AUTO), TOKENS, [256]))
    np.testing.assert_array_equal(logits_in_chunks(opened(3), TOKENS, [1, 2, 5, 13, 97]), whole)
    np.testing.assert_array_equal(logits_in_chunks(opened(tp=2, pp=2), TOKENS, [255, 1, 3]), whole)
    among = model.run([(other, 0, 50, [1, 0]), (TOKENS, 0, 40, [3, 2]), (other, 0, 1, [4])])
    np.testing.assert_array_equal(among[50:90], whole[:40])


@pytest.mark.parametrize("back_end", ["reference", "portable", pytest.param("triton", marks=pytest.mark.full)])
@pytest.mark.parametrize(("name", "dtype"), CASES[:4])
def test_it_stays_close_to_transformers(saved, back_end, name, dtype):
    """Of the median token, since one rounding can send a token to another expert."""
    tokens = TOKENS[:70]
    truth = oracle_logprobs(saved(name), tokens)
    model = open_sharded(saved(name), partial(open_back_end, back_end, graphs=False), kv_dtype=dtype)
    ours = log_softmax(logits_in_chunks(model, tokens, [69, 1]))
    divergence = np.median((np.exp(truth) * (truth - ours)).sum(-1))
    assert divergence < (1e-3 if dtype is INT8 else 1e-2)
