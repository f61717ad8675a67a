"""What tracing every request costs a batch of 16, with a collector that listens and with one that hangs."""

import argparse
import socket
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from measure import print_table
from streams import arrivals

from splitfire.config import DEFAULT_MODEL
from support.collector import Collector
from support.stack import serve, wait_for

BATCH, PROMPT_TOKENS = 16, 100


def batch_s(stack, reply_tokens):
    start = time.perf_counter()
    with ThreadPoolExecutor(BATCH) as clients:
        list(clients.map(lambda _: list(arrivals(stack, PROMPT_TOKENS, reply_tokens)), range(BATCH)))
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--reply-tokens", type=int, default=96)
    options = parser.parse_args()
    with ExitStack() as held:
        collector = held.enter_context(Collector())
        hanging = held.enter_context(socket.create_server(("127.0.0.1", 0)))
        # A short delay makes each stack export during its own turn, and not during another's.
        prompt = {"OTEL_BSP_SCHEDULE_DELAY": "500"}
        settings = {
            "Off": {},
            "On": prompt | collector.variables("http/protobuf"),
            "On, hanging": prompt | {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{hanging.getsockname()[1]}"},
        }
        flags = ("--kv-cache-memory=256MiB", "--kv-store-memory=256MiB")
        stacks = {
            name: held.enter_context(serve(*flags, model=options.model, env=env)) for name, env in settings.items()
        }
        times = {name: [] for name in stacks}
        for turn in range(1 + options.rounds):  # the first warms up
            for name in list(stacks)[:: 1 if turn % 2 else -1]:
                times[name].append(batch_s(stacks[name], options.reply_tokens))
        wait_for(lambda: len({span.service for span in collector.spans()}) == 4)
    rows = []
    for name, samples in times.items():
        costs = [on / off - 1 for on, off in zip(samples[1:], times["Off"][1:], strict=True)]
        rate = BATCH * options.reply_tokens / statistics.median(samples[1:])
        rows.append(
            [name, f"{rate:.0f}", f"{statistics.median(costs):+.1%}", f"{min(costs):+.1%} to {max(costs):+.1%}"]
        )
    print_table(["Tracing", "Tokens a second", "Median cost", "Range"], rows)


if __name__ == "__main__":
    main()
