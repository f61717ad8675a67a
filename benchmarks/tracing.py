"""What tracing every request costs a batch of 16, with a collector that listens and with one that hangs.

A real batch's time varies by more than that cost. But a request has the same spans on any model, so their CPU time is
also measured on a tiny one, where it stands out. As a share of the real batch's time it is an upper bound: it would be
reached if nothing else ran beside it.
"""

import argparse
import socket
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise

import psutil
from measure import print_table
from streams import arrivals

from splitfire.config import DEFAULT_MODEL
from support.collector import Collector
from support.stack import serve, wait_for
from support.tiny_model import tiny_model

BATCH, PROMPT_TOKENS, COMPLETION_TOKENS = 16, 100, 96
FLAGS = ("--kv-cache-memory=256MiB", "--kv-store-memory=256MiB")
# A short delay makes each stack export during its own turn, and not during another's.
PROMPTLY = {"OTEL_BSP_SCHEDULE_DELAY": "500"}


def batch_s(stack):
    start = time.perf_counter()
    with ThreadPoolExecutor(BATCH) as clients:
        counts = set(clients.map(lambda _: len(list(arrivals(stack, PROMPT_TOKENS, COMPLETION_TOKENS))), range(BATCH)))
    assert counts == {COMPLETION_TOKENS}
    return time.perf_counter() - start


def cpu_s(stack):
    return sum(sum(each.cpu_times()[:2]) for each in psutil.Process(stack.process.pid).children(recursive=True))


def race(model, flags, rounds, hanging):
    """For each setting, the seconds that each batch took, and the CPU seconds. The first round only warms up."""
    with ExitStack() as held:
        collector = held.enter_context(Collector())
        settings = {"Off": {}, "On": PROMPTLY | collector.variables("http/protobuf")}
        if hanging:
            port = held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            settings["Hanging"] = PROMPTLY | {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}"}
        stacks = {name: held.enter_context(serve(*flags, model=model, env=env)) for name, env in settings.items()}
        times, readings = ({name: [] for name in stacks} for _ in range(2))
        for turn in range(1 + rounds):
            for name in list(stacks)[:: 1 if turn % 2 else -1]:
                times[name].append(batch_s(stacks[name]))
            time.sleep(0.6)  # for the last spans to leave
            for name, stack in stacks.items():
                readings[name].append(cpu_s(stack))
        wait_for(lambda: len({span.service for span in collector.spans()}) == 4)
    used = {name: [later - earlier for earlier, later in pairwise(each)] for name, each in readings.items()}
    return {name: each[1:] for name, each in times.items()}, used


def excess(samples, name, whole):
    """The mean difference from "Off" in the same round, as a share of `whole`, with its standard error."""
    shares = [(on - off) / whole for on, off in zip(samples[name], samples["Off"], strict=True)]
    return f"{statistics.mean(shares):+.2%} ± {statistics.stdev(shares) / len(shares) ** 0.5:.2%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=4, help="at least 2; the tiny model gets four times as many")
    options = parser.parse_args()
    times, _ = race(options.model, FLAGS, options.rounds, hanging=False)
    with tiny_model() as model:  # on one thread, since spinning would count as work
        _, used = race(model, (*FLAGS, "--threads=1"), 4 * options.rounds, hanging=True)
    whole_s = statistics.mean(times["Off"])
    rows = [
        ("A batch without tracing", f"{whole_s:.2f} s"),
        ("Tracing's CPU time, of that", excess(used, "On", whole_s)),
        ("The same with a collector that hangs", excess(used, "Hanging", whole_s)),
        ("A batch with tracing, timed directly", excess(times, "On", whole_s)),
    ]
    print_table(["Measure", "Result, ± its standard error"], rows)


if __name__ == "__main__":
    main()
