"""The stack under too much load, over many requests, and when a decode worker is killed. Linux only."""

import argparse
import asyncio
import json
import os
import random
import signal
import statistics
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path
from urllib.parse import urlsplit

from measure import print_table
from streams import arrivals

from splitfire.config import DEFAULT_MODEL
from support.stack import serve, wait_for
from support.tiny_model import tiny_model

SEQS, QUEUED = 16, 32
PROMPT_TOKENS, COMPLETION_TOKENS = 64, 32


async def post(stack, prompt_tokens, completion_tokens, stream=False, hang_up=False):
    """The status, and the seconds to the response's end. It is bare, since it shares the server's cores."""
    prompt = [random.randrange(100, 40_000) for _ in range(prompt_tokens)]
    body = json.dumps(
        {"prompt": prompt, "max_tokens": completion_tokens, "ignore_eos": True, "stream": stream}
    ).encode()
    place, start = urlsplit(stack.url), time.perf_counter()
    reader, writer = await asyncio.open_connection(place.hostname, place.port)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: {place.netloc}\r\nContent-Type: application/json\r\n"
    writer.write(f"{head}Connection: close\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
    status = int((await reader.readline()).split()[1])
    if not hang_up:
        await reader.read()
    writer.close()
    return status, time.perf_counter() - start


async def usual(stack):
    """Replies of one length would start and end in waves, and a measurement would depend on where it cut them."""
    return await post(stack, PROMPT_TOKENS, random.randint(COMPLETION_TOKENS // 2, 3 * COMPLETION_TOKENS // 2))


async def tokens_per_s(stack, seconds):
    """Over `seconds`, after half as long for the queues to settle."""

    def reading():
        return sum(service["tokens_generated"] for service in stack.status()["services"]), time.perf_counter()

    await asyncio.sleep(seconds / 2)
    tokens, start = await asyncio.to_thread(reading)
    await asyncio.sleep(seconds)
    later, end = await asyncio.to_thread(reading)
    return (later - tokens) / (end - start)


async def at_peak(stack, seconds):
    """Enough clients to keep every place filled, and none turned away."""
    rate = asyncio.create_task(tokens_per_s(stack, seconds))

    async def client():
        while not rate.done():
            assert (await usual(stack))[0] == 200

    await asyncio.gather(*(client() for _ in range(2 * SEQS)))
    return rate.result()


async def overloaded(stack, seconds, requests_per_s):
    rate, sent, due = asyncio.create_task(tokens_per_s(stack, seconds)), [], time.perf_counter()
    while not rate.done():
        sent.append(asyncio.create_task(usual(stack)))
        due += random.expovariate(requests_per_s)
        await asyncio.sleep(due - time.perf_counter())
    return rate.result(), await asyncio.gather(*sent)


def load(options):
    shares, outcomes = [], []
    with serve("--max-num-seqs", str(SEQS), "--max-queued-requests", str(QUEUED), model=options.model) as stack:
        peaks = [asyncio.run(at_peak(stack, options.seconds))]
        for _ in range(options.rounds):
            rate, answers = asyncio.run(overloaded(stack, options.seconds, 10 * max(peaks[-1] / COMPLETION_TOKENS, 1)))
            peaks.append(asyncio.run(at_peak(stack, options.seconds)))
            shares.append(rate / statistics.mean(peaks[-2:]))
            outcomes += answers
    yield "The peak, before and after each round", ", ".join(f"{peak:.0f}" for peak in peaks) + " tok/s"
    each_round = ", ".join(f"{share:.0%}" for share in shares)
    yield "At ten times the load, of the peak", f"{statistics.mean(shares):.0%} (rounds: {each_round})"
    for status, count in sorted(Counter(status for status, _ in outcomes).items()):
        times_ms = sorted(1e3 * seconds for each, seconds in outcomes if each == status)
        yield f"Status {status}", f"{count}, median {times_ms[count // 2]:.0f} ms, slowest {times_ms[-1]:.0f} ms"


def resources(stack):
    wait_for(lambda: not any(service["requests"] for service in stack.status()["services"]))
    for service in stack.status()["services"]:
        folder = Path(f"/proc/{service['pid']}")
        fields = dict(line.split(":", 1) for line in (folder / "status").read_text().splitlines())
        memory_mib = int(fields["RssAnon"].split()[0]) / 1024
        descriptors = len(list((folder / "fd").iterdir()))
        yield service["role"], f"{memory_mib:.1f} MiB, {int(fields['Threads'])} threads, {descriptors} descriptors"


def leaks(options):
    """On a tiny model: what a request leaves behind does not depend on the weights."""

    async def send(stack, count):
        numbers = iter(range(count))

        async def client():
            for number in numbers:
                kind = number % 8  # 0 goes through prefill and the store, 1 is refused, 2 hangs up
                completion_tokens = {1: -1, 2: 100}.get(kind, 2)
                status, _ = await post(stack, 2 if kind else 33, completion_tokens, stream=kind < 5, hang_up=kind == 2)
                assert status == (400 if kind == 1 else 200)

        await asyncio.gather(*(client() for _ in range(32)))

    # Small pools, which the warm-up fills: pages that are touched for the first time would look like a leak.
    with tiny_model() as model, serve("--kv-cache-memory=2MiB", "--kv-store-memory=4MiB", model=model) as stack:
        readings = []
        for count in (options.requests // 5, options.requests // 2, options.requests - options.requests // 2):
            asyncio.run(send(stack, count))
            readings.append(dict(resources(stack)))
    for role in readings[0]:
        yield f"{role}, before, amid and after {options.requests:,} requests", "; ".join(at[role] for at in readings)


def kill(options):
    pauses_s = []
    with serve("--decode-workers", "2", model=options.model) as stack:
        for _ in range(options.rounds):
            wait_for(lambda: all(service["state"] == "ready" for service in stack.status()["services"]), 120)
            times = []
            for at in arrivals(stack, 100, 128):
                times.append(at)
                if len(times) == 32:
                    decodes = (service for service in stack.status()["services"] if service["role"] == "decode")
                    os.kill(next(service["pid"] for service in decodes if service["requests"]), signal.SIGKILL)
            assert len(times) == 128
            pauses_s.append(max(later - earlier for earlier, later in pairwise(times)))
        assert stack.service("gateway")["failovers"] == options.rounds
    yield "A stream's pause at a kill", f"median {statistics.median(pauses_s):.2f} s, longest {max(pauses_s):.2f} s"


def main():
    parts = {part.__name__: part for part in (load, leaks, kill)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=20, help="of each measurement, after half as long to settle")
    parser.add_argument("--requests", type=int, default=10_000)
    options = parser.parse_args()
    chosen = [parts[options.only]] if options.only else parts.values()
    print_table(["Measure", "Result"], [row for part in chosen for row in part(options)])


if __name__ == "__main__":
    main()
