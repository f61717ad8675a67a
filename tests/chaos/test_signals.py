"""Workers, ranks and stores are killed and stopped under load, and `serve` brings them back."""

import json
import os
import random
import signal
import threading
import time
from contextlib import suppress
from functools import partial

import psutil
import pytest

from support.completions import wait_until_idle
from support.processes import children_of, is_alive
from support.stack import START_LIMIT_S, serve, wait_for
from support.traffic import Traffic, seeded_requests, stream

SEED = int(os.environ.get("CHAOS_SEED", "1"))
REQUESTS, ROUNDS_OF_FAULTS, LEAST_MOVED = 500, 5, 50
AT_ONCE = 16
# Stages change no bit, so the two roles can differ.
FLAGS = ("--decode-workers=2", "--decode-pp=2", "--kv-stores=2", "--kv-cache-memory=256MiB", "--kv-store-memory=256MiB")
FAULTS = [(part, number) for part in ("prefill", "decode", "rank", "kvstore") for number in ("SIGKILL", "SIGSTOP")]


def processes_of(stack, part):
    ready = [service for service in stack.status()["services"] if service["state"] == "ready"]
    if part == "rank":
        return [rank["pid"] for service in ready for rank in service["ranks"][1:]]
    return [service["pid"] for service in ready if service["role"] == part]


def resume(process):
    with suppress(psutil.NoSuchProcess):  # it was taken for hung
        process.resume()


def strike(stack, part, name, choice, pause_s):
    """The process, or None if no such part is up."""
    with suppress(psutil.NoSuchProcess):
        if pids := processes_of(stack, part):
            victim = psutil.Process(pids[choice % len(pids)])
            victim.send_signal(signal.Signals[name])
            print(time.strftime("%X"), name, part, victim.pid, f"for {pause_s:.1f} s" * (name == "SIGSTOP"))
            if name == "SIGSTOP":
                threading.Timer(pause_s, resume, [victim]).start()
            return victim


def count_processes(stack):
    """All but the gateway's grammar checkers, which start when they are needed."""
    with suppress(psutil.NoSuchProcess):
        return sum("splitfire.grammar.check" not in child.cmdline() for child in children_of(stack))


def is_whole(stack):
    return all(service["state"] == "ready" for service in stack.status()["services"])


@pytest.mark.timeout(1800)
@pytest.mark.full
def test_no_request_is_lost_and_no_text_changes():
    draw, requests = random.Random(SEED), seeded_requests(REQUESTS, SEED)
    faults = [fault for _ in range(ROUNDS_OF_FAULTS) for fault in draw.sample(FAULTS, len(FAULTS))]
    with serve(*FLAGS, env={"SPLITFIRE_LOG_FORMAT": "json"}) as stack:
        send, processes = partial(stream, stack.url), count_processes(stack)
        with Traffic(send, requests, AT_ONCE) as calm:
            pass
        assert stack.service("gateway")["failovers"] == 0

        victims, texts, started_s = [], [], time.monotonic()

        def faults_due():
            return min(len(texts) * (len(faults) + 1) // (REQUESTS - AT_ONCE), len(faults))

        def send_in_step(request):
            """Faults and load wait for each other, so that on any machine every fault meets requests."""
            wait_for(lambda: len(victims) + 1 >= faults_due(), START_LIMIT_S)
            texts.append(text := send(request))
            return text

        with Traffic(send_in_step, requests, AT_ONCE) as stormy:
            for part, name in faults:
                stormy.wait_for(lambda: len(victims) < faults_due())
                # Some pauses end before anyone notices, some after the failover, and some after the restart.
                hit = partial(strike, stack, part, name, draw.getrandbits(8), draw.uniform(1, 10))
                victims.append(wait_for(hit, START_LIMIT_S))
        stormy_s = time.monotonic() - started_s
        assert len(stormy.texts) == REQUESTS
        assert dict(stormy.texts) == dict(calm.texts)

        lines = [json.loads(line) for line in stack.log().splitlines() if line.startswith("{")]
        moves = [line for line in lines if line["event"] == "worker lost under a request"]
        assert stack.service("gateway")["failovers"] == len(moves)
        # A completion's first token may come from prefill, so only from the second on was it surely being decoded.
        in_mid_stream = {move["request_id"] for move in moves if move["tokens"] > 1}
        print(f"{len(faults)} faults in {stormy_s:.0f} s, {len(moves)} moves, {len(in_mid_stream)} streams moved")
        assert len(in_mid_stream) >= LEAST_MOVED

        wait_for(lambda: is_whole(stack) and count_processes(stack) == processes, START_LIMIT_S)
        wait_until_idle(stack, 60)
    assert not any(map(is_alive, victims))
