"""What the hand-over adds to a long prompt's first two tokens, and what the disk tier saves after SIGKILL."""

import argparse
import os
import random
import signal
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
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
SLICE_S = 0.05


def token_times(stack, tokens, seed):
    """Of the first token and the second."""
    random.seed(seed)
    return list(arrivals(stack, tokens, 2))[:2]


def first_token_s(stack, tokens, seed):
    start = time.perf_counter()
    first, _ = token_times(stack, tokens, seed)
    time.sleep(0.3)  # the last blocks are still on their way
    return first - start


def pids_of(stack):
    return [service["pid"] for service in stack.status()["services"]]


def send(number, pids):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def race(stacks, tokens, seed):
    """Each stack's times to its first two tokens, on a clock that runs only while it does.

    A shared machine's speed drifts by more than 3% from one prompt to the next. So all stacks read the prompt at once,
    taking turns with the whole machine, while the others are stopped.
    """
    pids = {name: pids_of(stack) for name, stack in stacks.items()}
    everyone, slices, replies = [pid for some in pids.values() for pid in some], {name: [] for name in stacks}, {}
    with ThreadPoolExecutor(len(stacks)) as threads:
        try:
            send(signal.SIGSTOP, everyone)
            while unfinished := [name for name in stacks if name not in replies or not replies[name].done()]:
                for name in unfinished:
                    start = time.perf_counter()
                    send(signal.SIGCONT, pids[name])
                    if name not in replies:
                        replies[name] = threads.submit(token_times, stacks[name], tokens, seed)
                    wait([replies[name]], SLICE_S)
                    send(signal.SIGSTOP, pids[name])
                    slices[name].append((start, time.perf_counter()))
        finally:
            send(signal.SIGCONT, everyone)
    time.sleep(0.3)
    return {
        name: [sum(min(at, end) - start for start, end in slices[name] if start < at) for at in reply.result()]
        for name, reply in replies.items()
    }


def hand_over(options):
    with ExitStack() as held:
        stacks = {
            name: held.enter_context(serve(*SIZES, *flags, model=options.model)) for name, flags in SETUPS.items()
        }
        names = list(stacks)
        for stack in stacks.values():
            first_token_s(stack, 100, seed=-1 - options.rounds)
        rounds = []
        for turn in range(options.rounds):
            order = names[turn % len(names) :] + names[: turn % len(names)]
            rounds.append(race({name: stacks[name] for name in order}, options.tokens, seed=turn))
        assert all(stack.service("gateway")["prompt_tokens_cached"] == 0 for stack in stacks.values())
        assert all(stacks[name].service("decode")["prompt_tokens_computed"] == 0 for name in names[1:])
    for name in names:
        row = [name]
        for token in (0, 1):
            own, base = ([times[each][token] for times in rounds] for each in (name, names[0]))
            added = [mine / theirs - 1 for mine, theirs in zip(own, base, strict=True)]
            spread = f"{statistics.median(added):+.1%} ({min(added):+.1%} to {max(added):+.1%})"
            row += [f"{statistics.median(own) * 1000:.0f} ms", spread]
        yield row


def restarts(options):
    """Each life's first request is the last life's cold prompt. The files are still in the page cache."""
    with tempfile.TemporaryDirectory() as folder:
        cold_s = None
        for life in range(1 + options.restarts):
            with serve(f"--kv-dir={folder}", model=options.model) as stack:
                if cold_s:
                    warm_s = first_token_s(stack, options.tokens, seed=life - 1)
                    share = stack.service("gateway")["prompt_tokens_cached"] / options.tokens
                    yield (
                        life,
                        f"{cold_s * 1000:.0f} ms",
                        f"{warm_s * 1000:.0f} ms",
                        f"{cold_s / warm_s:.1f}x",
                        f"{share:.1%}",
                    )
                if life < options.restarts:
                    cold_s = first_token_s(stack, options.tokens, seed=life)
                send(signal.SIGKILL, [stack.process.pid, *pids_of(stack)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--restarts", type=int, default=2)
    options = parser.parse_args()
    if options.rounds:
        print_table(["Setup", "First token", "Added", "Second token", "Added"], hand_over(options))
    if options.restarts:
        print_table(["Restart", "Cold", "From disk", "Sooner", "Cached"], restarts(options))


if __name__ == "__main__":
    main()
