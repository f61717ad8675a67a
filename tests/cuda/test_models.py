"""The decoder on the Triton kernels: close to the reference, and the same bits however it is run."""

import numpy as np
import pytest
import torch

from support.gpu import DEVICE
from support.models import log_softmax, oracle_logprobs, random_tokens, save_random_model
from support.native import open_back_end
from support.shards import logits_in_chunks, open_whole

TOKENS = random_tokens(52 if DEVICE == "cpu" else 600)


@pytest.mark.parametrize("name", ["llama-biased", "llama4", "deepseek", "gemma4-moe", "gemma4-e", "gpt-oss"])
@pytest.mark.full
def test_it_is_as_close_to_fp32_as_transformers_in_bf16_and_chunks_and_packing_change_no_bit(tmp_path, name):
    folder = save_random_model(name, tmp_path, torch.bfloat16)
    truth = oracle_logprobs(folder, TOKENS)
    whole = logits_in_chunks(open_whole(folder, open_back_end("triton"), 600), TOKENS, [600])
    theirs = oracle_logprobs(folder, TOKENS, torch.bfloat16)
    # The median, since either may choose another expert for a token or two.
    assert np.median(np.abs(log_softmax(whole) - truth)) <= np.median(np.abs(theirs - truth))
    chunks = logits_in_chunks(open_whole(folder, open_back_end("triton", packed=False)), TOKENS, [50, 2, 1, 97])
    np.testing.assert_array_equal(chunks, whole)
