"""Real pipeline stages under cancels, preemption and the store's death."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from splitfire.v1.gateway_pb2_grpc import GatewayServiceStub
from support.cluster import SMALL_POOL
from support.completions import generate, request_of, wait_until_idle
from support.models import random_tokens, servable_model
from support.stack import fetch, serve, wait_for

SHARED = random_tokens(96)
REQUESTS = [
    request_of(SHARED[: 32 * (n % 4)] + random_tokens(33 + n, n), 160, temperature=n % 2, seed=n) for n in range(8)
]
# The model, TP, prefill's and decode's PP, and a pool that admits more requests than can finish together.
CASES = [("llama4", 1, 2, 2, "512KiB"), ("qwen2", 2, 3, 2, "256KiB"), ("deepseek", 2, 1, 3, "300KiB")]


def hang_up_on_each(stack):
    with grpc.insecure_channel(stack.grpc_address) as channel:
        for request in REQUESTS:
            call = GatewayServiceStub(channel).Generate(request, timeout=120)
            next(call)
            call.cancel()


def outgrow_the_pool(stack):
    """Whether REQUESTS preempt each other depends on when each arrives. Completions that each fill the pool must."""
    capacity = json.loads(fetch(f"{stack.url}/v1/models")[1])["data"][0]["max_model_len"]
    pair = [request_of(random_tokens(33, seed), capacity - 40, temperature=1, seed=seed) for seed in (100, 101)]
    assert generate(stack, pair, "together") == generate(stack, pair, "alone", at_once=1)


@pytest.mark.parametrize(("name", "tp", "prefill_pp", "decode_pp", "pool"), CASES)
@pytest.mark.full
def test_no_bit_changes_and_no_page_leaks(tmp_path, name, tp, prefill_pp, decode_pp, pool):
    model, shape = servable_model(name, tmp_path), f"--tensor-parallel-size={tp}"
    with serve("--prefill-workers=0", SMALL_POOL, model=model) as stack:
        expected = generate(stack, REQUESTS)
    stages = f"--prefill-pp={prefill_pp}", f"--decode-pp={decode_pp}"
    with serve(shape, *stages, f"--kv-cache-memory={pool}", model=model) as stack, ThreadPoolExecutor() as threads:
        hanging_up = threads.submit(hang_up_on_each, stack)
        assert generate(stack, REQUESTS) == expected
        hanging_up.result()
        outgrow_the_pool(stack)
        before = stack.service("decode")
        assert before["preemptions"] and before["kv_tokens_received"]

        store_pid, completions = stack.service("kvstore")["pid"], threads.submit(generate, stack, REQUESTS, "again")
        wait_for(lambda: stack.service("decode")["tokens_generated"] > before["tokens_generated"])
        os.kill(store_pid, signal.SIGKILL)
        assert completions.result() == expected
        wait_until_idle(stack, 30)
        assert stack.service("decode")["pid"] == before["pid"] and "Traceback" not in stack.log()
