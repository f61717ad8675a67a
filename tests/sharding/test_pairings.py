"""The real model, with prefill and decode in any two parallel layouts."""

import itertools
from contextlib import ExitStack, contextmanager
from functools import cache

import pytest

from support.cluster import OVER_GLOO, SMALL_POOL, address_of, gateway_of, layout_flags
from support.completions import generate, request_of, story_tokens
from support.stack import running

WHOLE, TP2, TP3, PP2, BOTH = SHAPES = (1, 1), (2, 1), (3, 1), (1, 2), (2, 2)
PAIRINGS = list(itertools.product(SHAPES, SHAPES))
PROMPT_TOKENS = 45
SALTS = map(str, itertools.count())


@pytest.fixture(scope="module")
def paired(model_folder):
    """Gives a gateway to a prefill and a decode worker of these layouts. Workers start when first needed, and stay."""
    with ExitStack() as held:
        store = address_of(held.enter_context(running("kvstore", "--port=0", "--kv-store-memory=256MiB")))

        @cache
        def worker(role, shape, gloo):
            flags = ("--port=0", f"--kvstore={store}", SMALL_POOL, *layout_flags(*shape))
            return held.enter_context(running(role, str(model_folder), *flags, env=OVER_GLOO if gloo else None))

        @contextmanager
        def pair(prefill_shape, decode_shape, gloo=False):
            prefill, decode = worker("prefill", prefill_shape, False), worker("decode", decode_shape, gloo)
            with gateway_of(model_folder, address_of(decode), address_of(prefill), store) as gateway:
                yield gateway

        yield pair


def handed_over(gateway, requests, **options):
    """Returns the completions, whose prompts' KV must all have come from prefill."""
    before = gateway.service("decode")
    completions = generate(gateway, requests, salt=next(SALTS), **options)
    after = gateway.service("decode")
    assert after["prompt_tokens_computed"] == before["prompt_tokens_computed"]
    assert after["kv_tokens_received"] - before["kv_tokens_received"] == len(requests) * PROMPT_TOKENS
    return completions


def mixed_requests(gateway):
    story = story_tokens(gateway)
    samplings = [
        {"temperature": 0},
        {"temperature": 0, "repetition_penalty": 1.3, "logit_bias": {40_000: 9, 300: 4}, "logprobs": 20},
        {"temperature": 1, "seed": 1},
        {"temperature": 0.8, "seed": 2, "top_p": 0.9, "presence_penalty": 1},
    ]
    return [request_of(story[10 * n :][:PROMPT_TOKENS], 48, **sampling) for n, sampling in enumerate(samplings)]


@pytest.fixture(scope="module")
def unsharded(paired):
    """Gives requests, their completions on single ranks, and the decode worker's bytes of weights."""
    with paired(WHOLE, WHOLE) as gateway:
        requests = mixed_requests(gateway)
        return requests, handed_over(gateway, requests), gateway.service("decode")["weight_bytes"]


@pytest.mark.parametrize(("prefill", "decode"), PAIRINGS, ids=lambda shape: "tp{}pp{}".format(*shape))
@pytest.mark.full
def test_a_pairing_gives_the_bits_of_single_ranks(paired, unsharded, prefill, decode):
    requests, expected, whole_bytes = unsharded
    with paired(prefill, decode) as gateway:
        assert handed_over(gateway, requests) == expected
        workers = [gateway.service(role) for role in ("prefill", "decode")]
    for worker, (tp, pp) in zip(workers, (prefill, decode), strict=True):
        assert [rank["stage"] for rank in worker["ranks"]] == [rank // tp for rank in range(tp * pp)]
        assert len({rank["pid"] for rank in worker["ranks"]}) == tp * pp
        assert worker["reductions"] == ("shm" if tp > 1 else "")
        assert worker["weight_bytes"] == sum(rank["weight_bytes"] for rank in worker["ranks"])
        assert 0.95 * (64 << 20) < worker["kv_bytes"] <= 64 << 20
        assert tp * pp == 1 or all(rank["weight_bytes"] < 0.8 * whole_bytes for rank in worker["ranks"])


@pytest.mark.full
def test_three_ranks_give_those_bits_alone_and_over_gloo(paired, unsharded):
    requests, expected, _ = unsharded
    with paired(TP3, TP3, gloo=True) as gateway:
        for at_once in (1, 4):
            assert handed_over(gateway, requests, at_once=at_once) == expected
        assert gateway.service("decode")["reductions"] == "gloo"
