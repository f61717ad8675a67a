"""Each kind of layer and weight through the whole stack on the Triton kernels: on a GPU, or else interpreted."""

import os
import re
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import triton

from splitfire.v1.gateway_pb2 import Logprobs
from support.cluster import layout_flags
from support.completions import generate, request_of
from support.gpu import DEVICE
from support.models import oracle_logprobs, random_tokens, servable_model
from support.stack import run, serve, wait_for

ON_GPU = DEVICE != "cpu"
PROMPT_TOKENS, COMPLETION_TOKENS = 50, 40 if ON_GPU else 2  # beyond Mistral's window, and Llama 4's first chunk
FLAGS = ("--kernels=triton", f"--device={'cuda' if ON_GPU else 'cpu'}", "--max-num-seqs=4", "--max-model-len=128")
FLAGS += (f"--kernel-tuning-time={5 * ON_GPU}",)
KERNELS = "triton-{}-sm{}{}".format(triton.__version__, *torch.cuda.get_device_capability()) if ON_GPU else "triton"
SMALL_POOL = "--kv-cache-memory=4MiB"
# The interpreter's time goes by the tile, so there most matrices have only one.
NARROW = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 2}
SMALL = {
    "mistral": NARROW | {"head_dim": 16, "num_key_value_heads": 1},
    "kimi-int4": NARROW | {
        "num_key_value_heads": 2, "moe_intermediate_size": 32, "kv_lora_rank": 32, "q_lora_rank": 24,
        "qk_nope_head_dim": 16, "v_head_dim": 16, "num_experts_per_tok": 2,
    },
    "llama4-fp8": NARROW | {"intermediate_size": 64, "intermediate_size_mlp": 64, "num_local_experts": 2},
}  # fmt: skip
STAND_INS = Path(__file__).parents[1] / "support/stand_ins"


def small_model(name, folder):
    return servable_model(name, folder, None if ON_GPU else SMALL[name])


def check_completions(stack, folder, temperatures=(0,), prompt_tokens=PROMPT_TOKENS):
    """The likeliest tokens' log-probabilities are about as close to `transformers` in fp32 as its bf16 ones are."""
    requests = [
        request_of(
            random_tokens(3 if n else prompt_tokens, n), COMPLETION_TOKENS, temperature=each, seed=1, logprobs=20
        )
        for n, each in enumerate(temperatures)
    ]
    for request, completion in zip(requests, completions := generate(stack, requests), strict=True):
        tokens, first = [*request.token_ids, *completion.token_ids], len(request.token_ids) - 1
        exact, rounded = (oracle_logprobs(folder, tokens, dtype)[first:-1] for dtype in (torch.float32, torch.bfloat16))
        tops = [Logprobs.FromString(position).top for position in completion.logprob_bytes]
        chosen = np.arange(COMPLETION_TOKENS)[:, None], [[each.token_id for each in top] for top in tops]
        errors = np.abs([[each.logprob for each in top] for top in tops] - exact[chosen])
        # Medians, since one rounding can send a token to another expert.
        assert np.median(errors) <= 1.25 * np.median(np.abs(rounded - exact)[chosen])
        assert np.median(errors, axis=1).max() < 0.25
    return requests, completions


@pytest.mark.full
def test_grouped_sliding_dense_packed_from_prefill_to_decode(tmp_path, monkeypatch):
    folder, flags = small_model("mistral", tmp_path), (SMALL_POOL, "--prefill-workers=1")
    if not ON_GPU:
        monkeypatch.setenv("PYTHONPATH", str(STAND_INS), prepend=os.pathsep)
        flags += ("--attention-backend=flash-attn",)
    with serve(*FLAGS, *flags, model=folder) as stack:
        check_completions(stack, folder)
        decode = stack.service("decode")
    assert decode["kernels"] == (KERNELS if ON_GPU else "triton+flash-attn")
    assert (decode["kv_tokens_received"], decode["prompt_tokens_computed"]) == (PROMPT_TOKENS, 0)


@pytest.mark.full
def test_latent_experts_int4(tmp_path):
    folder = small_model("kimi-int4", tmp_path)
    # On a GPU, the pool is measured. Other tests may be running beside this one.
    pool = "--gpu-memory-utilization=0.2" if ON_GPU else SMALL_POOL
    with serve(*FLAGS, pool, "--prefill-workers=0", "--weight-cache-size=0", model=folder) as stack:
        requests, completions = (
            check_completions(stack, folder, (0, 1)) if ON_GPU else check_completions(stack, folder, (0,), 6)
        )
        decode = stack.service("decode")
        if ON_GPU:
            assert generate(stack, requests, salt="alone", at_once=1) == completions
            assert 0.6 < decode["kv_bytes"] / (0.2 * torch.cuda.mem_get_info()[1]) < 1
    assert decode["kernels"] == KERNELS and decode["tokens_generated"] >= COMPLETION_TOKENS


@pytest.mark.full
def test_sharded_chunked_experts_fp8_and_a_rank_that_dies(tmp_path):
    folder, gpus = small_model("llama4-fp8", tmp_path), torch.cuda.device_count() if ON_GPU else 4
    tp, pp = min(gpus, 2), 2 if gpus >= 4 else 1
    with serve(*FLAGS, SMALL_POOL, "--prefill-workers=0", *layout_flags(tp, pp), model=folder) as stack:
        check_completions(stack, folder, temperatures=(0, 1))
        decode = stack.service("decode")
        assert (len(decode["ranks"]), decode["kernels"]) == (tp * pp, KERNELS)
        if tp == 1:
            pytest.skip("the completions are right, but NCCL needs two GPUs")
        assert decode["reductions"] == ("nccl" if ON_GPU else "gloo")
        ranks = [psutil.Process(rank["pid"]) for rank in decode["ranks"]]
        ranks[-1].send_signal(signal.SIGKILL)
        wait_for(lambda: not any(rank.is_running() for rank in ranks))


@pytest.mark.full
def test_ranks_that_tune_together_and_add_up_partial_sums(tmp_path):
    if ON_GPU and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs two GPUs")
    folder = small_model("llama4-fp8", tmp_path)
    flags = ("--no-batch-invariant", "--kernel-tuning-time=60", "--max-num-batched-tokens=8", *layout_flags(2, 1))
    with serve(*FLAGS, SMALL_POOL, "--prefill-workers=0", "--weights=dense", *flags, model=folder) as stack:
        check_completions(stack, folder, prompt_tokens=PROMPT_TOKENS if ON_GPU else 7)
        assert not stack.service("decode")["batch_invariant"]
    report = run("doctor", *FLAGS[:2], "--no-batch-invariant").stdout
    assert all(text in report for text in ("experts ", "decode attention", "cublas", "gather-and-add")), report
    lacking = set() if ON_GPU else {"pytorch"}  # its FlashAttention has no code for a CPU
    assert set(re.findall(r"dropped (\S+):", report)) <= lacking, report
