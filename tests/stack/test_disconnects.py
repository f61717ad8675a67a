"""Clients that leave at any moment leave nothing behind."""

import http.client
import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urlsplit

import grpc
import pytest

from splitfire.v1.gateway_pb2_grpc import GatewayServiceStub
from support.completions import generate, request_of, story_tokens, wait_until_idle
from support.stack import fetch, serve

SHORT_TOKENS = 4
ENDLESS_TOKENS = 4000  # a completion that outlived its client would still be running when the test looks


def body_of(stack, prompt, max_tokens, stream):
    return {"model": stack.model, "prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "stream": stream}


def leave_http(stack, prompt, pieces, delay_s):
    with closing(http.client.HTTPConnection(urlsplit(stack.url).netloc, timeout=120)) as link:
        body = body_of(stack, prompt, ENDLESS_TOKENS, stream=bool(pieces or len(prompt) % 2))
        link.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        if pieces:
            events = (line for line in link.getresponse() if line.startswith(b"data:"))
            for _ in range(pieces):
                assert b'"choices"' in next(events)
        time.sleep(delay_s)


def leave_grpc(stack, prompt, pieces, delay_s):
    with grpc.insecure_channel(stack.grpc_address) as channel:
        call = GatewayServiceStub(channel).Generate(request_of(prompt, ENDLESS_TOKENS))
        for _ in range(pieces):
            next(call)
        time.sleep(delay_s)
        if len(prompt) % 2:  # the others just close their connection
            assert call.cancel()


def one_client(stack, story, seed):
    chance = random.Random(seed)
    prompt = story[chance.randrange(60) :][: chance.randrange(8, 64)]
    over_http = chance.random() < 0.5
    if seed % 2:
        # Prefill sends the first token as the KV sets out, so leaving just after it is leaving in mid-transfer.
        moments = {"before a token": (0, 0.03), "in transfer": (1, 0.002), "in decode": (chance.randint(2, 4), 0.02)}
        moment, (pieces, longest_s) = chance.choice(list(moments.items()))
        (leave_http if over_http else leave_grpc)(stack, prompt, pieces, chance.uniform(0, longest_s))
        return moment, over_http
    if over_http:
        status, body = fetch(f"{stack.url}/v1/completions", body_of(stack, prompt, SHORT_TOKENS, stream=False))
        assert status == 200 and json.loads(body)["usage"]["completion_tokens"] == SHORT_TOKENS
    else:
        generate(stack, [request_of(prompt, SHORT_TOKENS)])
    return "never", over_http


@pytest.mark.parametrize("transport", ["shm", "grpc"])
@pytest.mark.full
def test_200_requests_of_which_half_hang_up(transport):
    with serve(f"--kv-transport={transport}") as stack:
        story = story_tokens(stack)
        probe = [request_of(story[:70], 8, temperature=0)]
        expected = generate(stack, probe, "before")
        with ThreadPoolExecutor(12) as threads:
            kinds = Counter(threads.map(lambda seed: one_client(stack, story, seed), range(200)))
        assert len(kinds) == 8 and min(kinds.values()) >= 5

        wait_until_idle(stack, timeout_s=5)  # well before the store's leases would run out by themselves
        assert {service["state"] for service in stack.status()["services"]} == {"ready"}
        decode = stack.service("decode")
        assert decode["transport"] == transport and decode["kv_tokens_received"] > 1000
        assert decode["tokens_generated"] < ENDLESS_TOKENS
        assert generate(stack, probe) == expected
        assert "Traceback" not in stack.log()
