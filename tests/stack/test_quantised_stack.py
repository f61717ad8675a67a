"""Real stacks with an 8-bit KV cache: the hand-over, the disk tier, failover, and no sharing between types."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from support.cluster import SMALL_POOL, address_of, logged
from support.completions import generate, request_of
from support.fake_worker import gateway_for
from support.models import random_tokens, servable_model
from support.stack import running, serve, stressed, wait_for

pytestmark = pytest.mark.full
PROMPT_TOKENS = (45, 96, 203)  # two end in partial blocks
REQUESTS = [request_of(random_tokens(length, length), 12, temperature=1, seed=1) for length in PROMPT_TOKENS]


@pytest.mark.parametrize(("name", "dtype", "other"), [("llama-biased", "int8", "fp8"), ("deepseek", "fp8", "auto")])
def test_one_answer_through_the_store_its_disk_and_a_failover(tmp_path, name, dtype, other):
    model, disk = servable_model(name, tmp_path / "model"), f"--kv-dir={tmp_path / 'kv'}"
    flags = (SMALL_POOL, f"--kv-cache-dtype={dtype}")
    with serve(*flags, disk, "--prefill-tp=2", "--decode-pp=2", model=model) as stack:
        answers, decode = generate(stack, REQUESTS, at_once=1), stack.service("decode")
        assert (decode["prompt_tokens_computed"], decode["kv_tokens_received"]) == (0, sum(PROMPT_TOKENS))
        wait_for(lambda: (store := stack.service("kvstore"))["disk_blocks"] == store["blocks_cached"])

    with serve(SMALL_POOL, f"--kv-cache-dtype={other}", disk, "--prefill-workers=0", model=model) as stack:
        others = generate(stack, REQUESTS)
        assert not any(each.cached_tokens for each in others)
        assert all(theirs != ours for theirs, ours in zip(others, answers, strict=True))

    with serve(*flags, disk, "--decode-workers=2", model=model, env=stressed()) as stack:
        assert (cached := generate(stack, REQUESTS)) == answers
        assert [each.cached_tokens for each in cached] == [32, 95, 192]
        assert stack.service("kvstore")["disk_blocks_read"] > 0
        assert generate(stack, REQUESTS, "computed again") == answers

        def busy():
            return [each for each in stack.status()["services"] if each["role"] == "decode" and each["requests"]]

        def generated(worker):
            return next(each for each in stack.status()["services"] if each["pid"] == worker["pid"])["tokens_generated"]

        long = [request_of(random_tokens(70), 900, temperature=1, seed=2)]
        wait_for(lambda: not busy())
        with ThreadPoolExecutor(1) as thread:
            moved, victim = thread.submit(generate, stack, long), wait_for(busy)[0]
            wait_for(lambda: generated(victim) > victim["tokens_generated"] + 40)
            os.kill(victim["pid"], signal.SIGKILL)
            assert moved.result() == generate(stack, long, "undisturbed")
        assert stack.service("gateway")["failovers"] == 1


def test_a_gateway_refuses_a_worker_of_another_type(tmp_path, monkeypatch):
    monkeypatch.setenv("SPLITFIRE_CLUSTER_TOKEN", "token")
    model, listing = servable_model("llama", tmp_path / "model"), tmp_path / "workers"
    command = ("decode", str(model), "--port=0", "--kvstore=none", SMALL_POOL)
    with (
        running(*command, "--kv-cache-dtype=int8") as first,
        running(*command, env={"SPLITFIRE_KV_CACHE_DTYPE": "fp8_e4m3"}) as second,
    ):
        listing.write_text(address_of(first))
        with gateway_for(SimpleNamespace(role="decode", address=f"@{listing}"), model=model):
            listing.write_text(f"{address_of(first)} {address_of(second)}")
            logged(second, r"differs from the first decode worker in kv_dtype \(fp8, not int8\)")
