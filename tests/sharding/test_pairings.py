"""The real model, with prefill and decode in any two shapes."""

import itertools
from contextlib import ExitStack, contextmanager
from functools import cache

import pytest

from support.cluster import OVER_GLOO, SMALL_POOL, address_of, gateway_of, shape_flags
from support.oracle import Oracle
from support.replies import generate, request_of, story_tokens
from support.stack import running

WHOLE, TP2, TP3, PP2, BOTH = SHAPES = (1, 1), (2, 1), (3, 1), (1, 2), (2, 2)
PAIRINGS = list(itertools.product(SHAPES, SHAPES))
PROMPT_TOKENS = 45
SALTS = map(str, itertools.count())


@pytest.fixture(scope="module")
def paired(model_folder):
    """Gives a gateway to a prefill and a decode worker of these shapes. Workers start when first needed, and stay."""
    with ExitStack() as held:
        store = address_of(held.enter_context(running("kvstore", "--port=0", "--kv-store-memory=256MiB")))

        @cache
        def worker(role, shape, gloo):
            flags = ("--port=0", f"--kvstore={store}", SMALL_POOL, *shape_flags(*shape))
            return held.enter_context(running(role, str(model_folder), *flags, env=OVER_GLOO if gloo else None))

        @contextmanager
        def pair(prefill_shape, decode_shape, gloo=False):
            prefill, decode = worker("prefill", prefill_shape, False), worker("decode", decode_shape, gloo)
            with gateway_of(model_folder, address_of(decode), address_of(prefill), store) as gateway:
                yield gateway

        yield pair


@pytest.fixture(scope="module")
def oracle(model_folder):
    return Oracle(model_folder)


def handed_over(gateway, requests, **options):
    """The replies, whose prompts' KV must all have come from prefill."""
    before = gateway.service("decode")
    replies = generate(gateway, requests, salt=next(SALTS), **options)
    after = gateway.service("decode")
    assert after["prompt_tokens_computed"] == before["prompt_tokens_computed"]
    assert after["kv_tokens_received"] - before["kv_tokens_received"] == len(requests) * PROMPT_TOKENS
    return replies


def mixed_requests(gateway):
    story = story_tokens(gateway)
    samplings = [
        {"temperature": 0},
        {"temperature": 0, "repetition_penalty": 1.3, "logit_bias": {40_000: 9, 300: 4}, "logprobs": 20},
        {"temperature": 1, "seed": 1},
        {"temperature": 0.8, "seed": 2, "top_p": 0.9, "presence_penalty": 1},
    ]
    return [request_of(story[10 * n :][:PROMPT_TOKENS], 8, **sampling) for n, sampling in enumerate(samplings)]


@pytest.mark.parametrize(("prefill", "decode"), PAIRINGS, ids=lambda shape: "tp{}pp{}".format(*shape))
@pytest.mark.full
def test_a_pairing_is_no_further_from_fp32_than_bf16_is(paired, oracle, prefill, decode):
    count, tokens = 8, 128
    with paired(prefill, decode) as gateway:
        story = story_tokens(gateway)
        requests = [
            request_of(story[10 * n :][:PROMPT_TOKENS], tokens, temperature=n % 2, seed=n) for n in range(count)
        ]
        replies = handed_over(gateway, requests)
        workers = [gateway.service(role) for role in ("prefill", "decode")]
    for worker, (tp, pp) in zip(workers, (prefill, decode), strict=True):
        assert [rank["stage"] for rank in worker["ranks"]] == [rank // tp for rank in range(tp * pp)]
        assert len({rank["pid"] for rank in worker["ranks"]}) == tp * pp
        assert worker["reductions"] == ("shm" if tp > 1 else "")
        assert worker["weight_bytes"] == sum(rank["weight_bytes"] for rank in worker["ranks"])
        assert 0.95 * (64 << 20) < worker["kv_bytes"] <= 64 << 20
    ours, theirs = oracle.distances(requests, replies)
    assert ours <= theirs


@pytest.mark.full
def test_pipeline_stages_change_no_bit(paired):
    with paired(WHOLE, WHOLE) as gateway:
        requests = mixed_requests(gateway)
        whole, whole_bytes = handed_over(gateway, requests), gateway.service("decode")["weight_bytes"]
    with paired(PP2, PP2) as gateway:
        assert handed_over(gateway, requests) == whole
        assert all(rank["weight_bytes"] < 0.8 * whole_bytes for rank in gateway.service("decode")["ranks"])


@pytest.mark.full
def test_three_ranks_give_the_same_bits_alone_batched_and_over_gloo(paired):
    runs = []
    for gloo in (False, True):
        with paired(TP3, TP3, gloo) as gateway:
            requests = mixed_requests(gateway)
            runs += [handed_over(gateway, requests, at_once=at_once) for at_once in (1, 4)]
            assert gateway.service("decode")["reductions"] == ("gloo" if gloo else "shm")
    assert runs[1:] == runs[:1] * 3
