"""What the hand-over adds to a long prompt's first two tokens, and what the disk tier saves after SIGKILL."""

import argparse
import os
import random
import signal
import statistics
import tempfile
import time
from contextlib import ExitStack, suppress

from measure import print_table
from streams import arrivals

from splitfire.config import DEFAULT_MODEL
from support.stack import serve

SETUPS = {
    "`--prefill-workers 0`": ("--prefill-workers=0",),
    "Hand-over, `shm`": ("--kv-transport=shm",),
    "Hand-over, `grpc`": ("--kv-transport=grpc",),
}
# No more than is written at start-up, so that no setup pays for the first use of its memory.
SIZES = ("--kv-cache-memory=256MiB", "--kv-store-memory=256MiB")


def token_times_s(stack, tokens, seed=None):
    """Of the first token and the second."""
    random.seed(seed)
    start = time.perf_counter()
    times = [at - start for at in arrivals(stack, tokens, 2)][:2]
    time.sleep(0.3)  # the last blocks are still on their way
    return times


def hand_over(options):
    with ExitStack() as held:
        stacks = {
            name: held.enter_context(serve(*SIZES, *flags, model=options.model)) for name, flags in SETUPS.items()
        }
        names, times = list(stacks), {name: [] for name in stacks}
        for stack in stacks.values():
            token_times_s(stack, 100)
        for turn in range(options.rounds):
            for name in names[turn % len(names) :] + names[: turn % len(names)]:
                times[name].append(token_times_s(stacks[name], options.tokens))
        assert all(stacks[name].service("decode")["prompt_tokens_computed"] == 0 for name in names[1:])
    for name in names:
        row = [name]
        for token in (0, 1):
            own, base = ([pair[token] for pair in times[each]] for each in (name, names[0]))
            added = [mine / theirs - 1 for mine, theirs in zip(own, base, strict=True)]
            row += [f"{statistics.median(own) * 1000:.0f} ms", f"{statistics.median(added):+.1%}"]
        yield row


def restarts(options):
    """Each life's first request is the last life's cold prompt."""
    with tempfile.TemporaryDirectory() as folder:
        cold_s = None
        for life in range(1 + options.restarts):
            with serve(f"--kv-dir={folder}", model=options.model) as stack:
                if cold_s:
                    warm_s = token_times_s(stack, options.tokens, seed=life - 1)[0]
                    share = stack.service("gateway")["prompt_tokens_cached"] / options.tokens
                    yield (
                        life,
                        f"{cold_s * 1000:.0f} ms",
                        f"{warm_s * 1000:.0f} ms",
                        f"{cold_s / warm_s:.1f}x",
                        f"{share:.1%}",
                    )
                if life < options.restarts:
                    cold_s = token_times_s(stack, options.tokens, seed=life)[0]
                for pid in (stack.process.pid, *(service["pid"] for service in stack.status()["services"])):
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--restarts", type=int, default=3)
    options = parser.parse_args()
    if options.rounds:
        print_table(["Setup", "First token", "Added", "Second token", "Added"], hand_over(options))
    if options.restarts:
        print_table(["Restart", "Cold", "From disk", "Sooner", "Cached"], restarts(options))


if __name__ == "__main__":
    main()
