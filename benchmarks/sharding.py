"""What sharding costs on one host: each parallel layout's speed, as a share of a baseline's just before and after.

The baseline is an unsharded stack, or with `--against`, another installation of Splitfire in the same layout.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from unittest import mock

from measure import print_table, share_of
from streams import arrivals, default_stack, tokens_per_second

import support.stack


def batch_tokens_per_second(stack, tokens, streams=16):
    start = time.perf_counter()
    with ThreadPoolExecutor(streams) as pool:
        list(pool.map(lambda _: list(arrivals(stack, 100, tokens)), range(streams)))
    return streams * tokens / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=96, help="in each completion")
    parser.add_argument("--against", metavar="PYTHON", help="the interpreter of the other installation")
    options, rows = parser.parse_args(), []
    cases = [
        ("TP 2, one stream", "--tensor-parallel-size=2", tokens_per_second),
        ("PP 2, 16 streams", "--pipeline-parallel-size=2", batch_tokens_per_second),
    ]
    for name, flag, measure in cases:
        command = (options.against, "-P", "-m", "splitfire") if options.against else support.stack.COMMAND
        with ExitStack() as running:
            with mock.patch.object(support.stack, "COMMAND", command):
                baseline = running.enter_context(default_stack(flag) if options.against else default_stack())
            stacks = baseline, running.enter_context(default_stack(flag))
            for stack in stacks:
                measure(stack, 4)
            share, rate = share_of(*(partial(measure, stack, options.tokens) for stack in stacks), options.rounds)
        rows.append((name, f"{rate:.0f}", f"{share:.2f}"))
    print_table(["Layout and load", "Baseline, tokens/s", "This, of that"], rows)


if __name__ == "__main__":
    main()
