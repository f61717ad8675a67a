"""Checks that a setting which changes the bits still gives one answer by every route through a stack."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

from support.cluster import SMALL_POOL
from support.completions import generate, request_of
from support.models import random_tokens, servable_model
from support.stack import serve, stressed, wait_for

PROMPT_TOKENS = (45, 96, 203)  # two end in partial blocks
REQUESTS = [request_of(random_tokens(length, length), 12, temperature=1, seed=1) for length in PROMPT_TOKENS]


def check_one_answer(folder, name, flags, other_flags=None, env=None):
    """Returns the name of the kernels that ran. A stack with `other_flags` must share no KV with those with `flags`."""
    model, disk = servable_model(name, folder / "model"), f"--kv-dir={folder / 'kv'}"
    with serve(SMALL_POOL, *flags, disk, "--prefill-tp=2", "--decode-pp=2", model=model, env=env) as stack:
        answers, decode = generate(stack, REQUESTS, at_once=1), stack.service("decode")
        assert (decode["prompt_tokens_computed"], decode["kv_tokens_received"]) == (0, sum(PROMPT_TOKENS))
        wait_for(lambda: (store := stack.service("kvstore"))["disk_blocks"] == store["blocks_cached"])

    if other_flags is not None:
        with serve(SMALL_POOL, *other_flags, disk, "--prefill-workers=0", model=model, env=env) as stack:
            others = generate(stack, REQUESTS)
            assert not any(each.cached_tokens for each in others)
            assert all(theirs != ours for theirs, ours in zip(others, answers, strict=True))

    with serve(SMALL_POOL, *flags, disk, "--decode-workers=2", model=model, env=(env or {}) | stressed()) as stack:
        assert (cached := generate(stack, REQUESTS)) == answers
        assert [each.cached_tokens for each in cached] == [32, 95, 192]
        assert stack.service("kvstore")["disk_blocks_read"] > 0
        assert generate(stack, REQUESTS, "computed again") == answers
        _check_failover(stack)
    return decode["kernels"]


def _check_failover(stack):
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
