"""What sharding costs on one host: each shape's speed, as a share of an unsharded stack's just before and after."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from measure import print_table, share_of
from streams import arrivals, default_stack, tokens_per_second


def batch_tokens_per_second(stack, tokens, streams=16):
    start = time.perf_counter()
    with ThreadPoolExecutor(streams) as pool:
        list(pool.map(lambda _: list(arrivals(stack, 100, tokens)), range(streams)))
    return streams * tokens / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=96, help="in each reply")
    options, rows = parser.parse_args(), []
    cases = [
        ("TP 2, one stream", "--tensor-parallel-size=2", tokens_per_second),
        ("PP 2, 16 streams", "--pipeline-parallel-size=2", batch_tokens_per_second),
    ]
    with default_stack() as whole:
        for name, flag, measure in cases:
            with default_stack(flag) as sharded:
                for stack in (whole, sharded):
                    measure(stack, 4)
                rates = (partial(measure, stack, options.tokens) for stack in (whole, sharded))
                share, unsharded = share_of(*rates, options.rounds)
            rows.append((name, f"{unsharded:.0f}", f"{share:.2f}"))
    print_table(["Shape and load", "Unsharded, tokens/s", "Sharded, of that"], rows)


if __name__ == "__main__":
    main()
