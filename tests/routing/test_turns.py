"""Conversations on a real stack with two workers of each kind. Sessions steer each turn to the pair under test."""

import itertools
import json
import random

import grpc
import pytest

from splitfire.v1.gateway_pb2_grpc import GatewayServiceStub
from support.cluster import SMALL_POOL, gateway_of
from support.completions import generate, request_of, wait_until_idle
from support.stack import fetch, serve

TOKEN = {"SPLITFIRE_CLUSTER_TOKEN": "for-a-second-gateway"}  # or `serve` would keep its own to itself
SEEDS = itertools.count()
PAIRS = list(itertools.product(range(2), repeat=2))


@pytest.fixture(scope="module")
def cluster():
    with serve("--prefill-workers=2", "--decode-workers=2", SMALL_POOL, env=TOKEN) as stack:
        yield stack


def fresh(tokens):
    return random.Random(next(SEEDS)).choices(range(100, 40_000), k=tokens)


def counters(stack, name):
    services = stack.status()["services"]
    return [[each[name] for each in services if each["role"] == role] for role in ("prefill", "decode")]


def growth(stack, name, action):
    """What the action returns, and what it adds to the counter of each prefill and each decode worker."""
    before, result = counters(stack, name), action()
    roles = zip(before, counters(stack, name), strict=True)
    return result, [[new - old for old, new in zip(*role, strict=True)] for role in roles]


def turn(stack, token_ids, completion_tokens, session):
    """The completion's tokens, and the prompt's cached ones."""
    with grpc.insecure_channel(stack.grpc_address) as channel:
        request, metadata = request_of(token_ids, completion_tokens, temperature=0), [("x-session-affinity", session)]
        pieces = list(GatewayServiceStub(channel).Generate(request, metadata=metadata, timeout=120))
    return [token for piece in pieces for token in piece.token_ids], pieces[-1].usage.cached_tokens


def pair_of(stack, action):
    _, generated = growth(stack, "tokens_generated", action)
    return tuple(role.index(max(role)) for role in generated)


@pytest.fixture(scope="module")
def sessions(cluster):
    found = {}
    for session in map(str, range(100)):
        found[pair_of(cluster, lambda: turn(cluster, fresh(33), 2, session))] = session  # noqa: B023
        if len(found) == len(PAIRS):
            return found
    pytest.fail(f"sessions reached only {list(found)}")


@pytest.mark.parametrize("second", PAIRS)
@pytest.mark.parametrize("first", PAIRS)
@pytest.mark.full
def test_a_second_turn_is_cached_and_only_what_is_lacking_moves(cluster, sessions, first, second):
    def converse():
        completion, _ = turn(cluster, prompt, 36, sessions[first])
        return turn(cluster, prompt + completion + fresh(40), 2, sessions[second])[1]  # with no pause

    prompt = fresh(62)
    cached, received = growth(cluster, "kv_tokens_received", converse)
    assert cached == 96
    prefill, decode = [0, 0], [0, 0]
    prefill[second[0]] = 96 - (32 if second[0] == first[0] else 0)
    decode[first[1]] = 62
    decode[second[1]] += 138 - (96 if second[1] == first[1] else 0)
    assert received == [prefill, decode]


@pytest.mark.parametrize(("completion_tokens", "cached"), [(4, 32), (5, 64)])
def test_the_last_token_has_no_kv(cluster, sessions, completion_tokens, cached):
    prompt = fresh(60)
    completion, _ = turn(cluster, prompt, completion_tokens, sessions[0, 0])
    assert turn(cluster, prompt + completion + fresh(5), 2, sessions[1, 1])[1] == cached


def test_a_completion_that_is_cut_short_is_published_too(cluster, sessions):
    prompt, completion = fresh(70), []
    with grpc.insecure_channel(cluster.grpc_address) as channel:
        call = GatewayServiceStub(channel).Generate(request_of(prompt, 900, temperature=0))
        while len(completion) < 30:
            completion += next(call).token_ids
        call.cancel()
    wait_until_idle(cluster)
    assert turn(cluster, prompt + completion[:30] + fresh(40), 2, sessions[1, 1])[1] == 96


def test_a_burst_computes_its_shared_prefix_once(cluster):
    shared = fresh(256)
    requests = [request_of(shared + fresh(40), 2) for _ in range(4)]
    _, computed = growth(cluster, "prompt_tokens_computed", lambda: generate(cluster, requests))
    assert sum(map(sum, computed)) == 256 + 4 * 40


def test_another_gateway_keeps_sessions_over_http(cluster, model_folder, sessions):
    def complete(session):
        body = {"prompt": fresh(33), "max_tokens": 2, "ignore_eos": True}
        status, answer = fetch(f"{other.url}/v1/completions", body, {"X-Session-Affinity": session})
        assert status == 200, json.loads(answer)

    services = cluster.status()["services"]
    places = {
        role: ",".join(each["address"] for each in services if each["role"] == role)
        for role in ("prefill", "decode", "kvstore")
    }
    with gateway_of(model_folder, **places, env=TOKEN) as other:
        for pair, session in sessions.items():
            assert pair_of(cluster, lambda: complete(session)) == pair  # noqa: B023
