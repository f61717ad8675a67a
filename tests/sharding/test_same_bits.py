"""Every parallel layout gives the bits of a single rank: in the decoder, through real workers, and after a failover."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, partial

import numpy as np
import pytest
import torch

from splitfire.models.families import read_spec
from support import shards
from support.cluster import FULL, OVER_GLOO, SMALL_POOL, address_of, gateway_of
from support.completions import generate, request_of
from support.models import HYBRIDS, NAMES, random_tokens, save_random_model, servable_model
from support.native import ThreadPeers, each_isa, native, open_back_end
from support.stack import running, wait_for

DENSE, MOE, MLA = "llama-biased", "llama4", "deepseek"
TOKENS, PROMPT_TOKENS = random_tokens(110), 45
SAMPLINGS = [
    {"temperature": 0, "logprobs": 20},
    {"temperature": 0, "repetition_penalty": 1.3, "logit_bias": {200: 2, 3: 1}},
    {"temperature": 1, "seed": 1},
    {"temperature": 0.8, "seed": 2, "top_p": 0.9, "presence_penalty": 1},
]
CLIENTS = 8  # enough that each decode worker always has some
EP = "--enable-expert-parallel"


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: servable_model(name, tmp_path_factory.mktemp(name)))


def has_experts(folder):
    return any(layer.mlp.has_experts for layer in read_spec(folder).layers)


def share_no_memory(monkeypatch):
    """These peers also take tensors on a GPU, which the ranks then share."""
    monkeypatch.setattr(
        shards, "ThreadPeers", lambda rank, _, barrier, posted: ThreadPeers(rank, barrier, posted, None)
    )


def check_decoder(folder, kernels, tokens=TOKENS, chunks=(37, 1, 1, 64), sizes=(2, 3)):
    """`Sharded.run` also checks that all ranks end with the same logits."""
    whole = shards.logits_in_chunks(shards.open_whole(folder, kernels()), tokens, [len(tokens)])
    assert np.isfinite(whole).all() and whole.std() > 0.1
    for tp in sizes:
        for expert_parallel in {False, has_experts(folder)}:
            model = shards.open_sharded(folder, kernels, tp=tp, expert_parallel=expert_parallel)
            logits = shards.logits_in_chunks(model, tokens, chunks)
            np.testing.assert_array_equal(logits.view(np.int32), whole.view(np.int32), f"TP {tp}, {expert_parallel=}")
    return model.stages[0][0].kernels


@pytest.mark.parametrize("transport", ["shm", "gloo"])
@pytest.mark.parametrize("name", [*NAMES, *HYBRIDS] if FULL else [DENSE, MOE, MLA, "kimi-int4", "deepseek-fp8"])
def test_the_decoder_gives_one_ranks_logits_at_tp_2_and_3_with_and_without_ep(saved, monkeypatch, name, transport):
    if transport == "gloo":
        share_no_memory(monkeypatch)
    assert check_decoder(saved(name), partial(native, threads=1)).reductions == transport


@each_isa
@pytest.mark.parametrize("name", [DENSE, MOE, MLA, "kimi-int4", "deepseek-fp8"])
@pytest.mark.full
def test_so_it_does_on_every_instruction_set_over_several_spans_of_attention(saved, isa, name):
    folder, tokens = saved(name), random_tokens(600)
    one, three = (shards.open_sharded(folder, partial(native, isa), tp=tp) for tp in (1, 3))
    np.testing.assert_array_equal(*(shards.logits_in_chunks(each, tokens, [255, 1, 3]) for each in (one, three)))


@pytest.mark.parametrize("name", [DENSE, MOE, MLA, "kimi-int4", "deepseek-fp8"])
@pytest.mark.timeout(1800)
@pytest.mark.full
def test_so_it_does_on_the_triton_kernels(tmp_path, monkeypatch, name):
    share_no_memory(monkeypatch)
    folder = save_random_model(name, tmp_path, torch.bfloat16, {"num_hidden_layers": 2})
    check_decoder(folder, partial(open_back_end, "triton", graphs=False), TOKENS[:7], chunks=(6, 1))


def worker(held, role, model, store, *flags, env=None):
    return held.enter_context(running(role, str(model), "--port=0", f"--kvstore={store}", SMALL_POOL, *flags, env=env))


def tp(size, *flags):
    return f"--tensor-parallel-size={size}", *flags


@pytest.mark.parametrize(
    ("name", "prefill", "decodes", "env"),
    [
        (MLA, (), [tp(2, EP), ()], None),
        full(DENSE, tp(3), [tp(2), tp(3, "--pipeline-parallel-size=2")], None),
        full(MOE, tp(3, EP), [tp(2), tp(2, EP)], OVER_GLOO),
        full("kimi-int4", tp(2), [tp(3, EP), tp(3)], None),
    ],
    ids=[MLA, DENSE, MOE, "kimi-int4"],
)
def test_workers_in_any_layouts_give_one_ranks_completions_also_across_a_failover(saved, name, prefill, decodes, env):
    model = saved(name)
    requests = [
        request_of(random_tokens(PROMPT_TOKENS, seed), 100, **sampling) for seed, sampling in enumerate(SAMPLINGS)
    ]
    with ExitStack() as held:
        store = address_of(held.enter_context(running("kvstore", "--port=0", "--kv-store-memory=64MiB")))
        alone, first = worker(held, "decode", model, "none"), worker(held, "prefill", model, store, *prefill, env=env)
        doomed, survivor = (worker(held, "decode", model, store, *flags, env=env) for flags in decodes)
        with gateway_of(model, address_of(alone)) as gateway:
            expected = generate(gateway, requests)

        addresses = f"{address_of(doomed)},{address_of(survivor)}"
        with gateway_of(model, addresses, address_of(first), store) as gateway, ThreadPoolExecutor(CLIENTS) as threads:

            def counters():
                return next(each for each in gateway.status()["services"] if each["pid"] == doomed.process.pid)

            def ask_until_the_kill(client):
                index, salts = client % len(requests), (f"{client}-{turn}" for turn in itertools.count())
                while doomed.process.poll() is None:
                    assert generate(gateway, [requests[index]], next(salts)) == [expected[index]]

            clients = [threads.submit(ask_until_the_kill, client) for client in range(CLIENTS)]
            try:
                wait_for(lambda: any(each.done() for each in clients) or counters()["tokens_generated"] > 200, 120)
                before = counters()
            finally:
                doomed.process.kill()
            for each in clients:
                each.result()
            assert before["kv_tokens_received"] and not before["prompt_tokens_computed"]
            assert gateway.service("gateway")["failovers"]
