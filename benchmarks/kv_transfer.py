"""Publish and fetch rates through a store's shared memory, beside one thread's memcpy, and small transfers' cost."""

import argparse
import ctypes
import os
import queue
import statistics
import time
from contextlib import closing, contextmanager

import numpy as np
from measure import print_table

from splitfire.config import MIB, Transport
from splitfire.kernels.huge_pages import private_memory
from splitfire.kv.client.pages import Block, GroupPages
from splitfire.kv.client.store_cluster import StoreCluster
from splitfire.kv.client.transfers import TransferAgent
from splitfire.kv.keys import BLOCK_TOKENS
from splitfire.kv.spec import KvShape, StateShape
from support.native import native
from support.store import running_store

SHAPES = {
    "KV of Llama-3-8B": KvShape(32, 8, 128, 128, False),
    "State snapshots of 18 MiB": StateShape(18, 16, 128 * 128),
}
TINY = KvShape(1, 1, 64, 64, False)
SEQUENCES, TOKENS, STEP_S = 256, 200, 0.004


def pool_of(shape, size_bytes):
    """Returns a pool of about that size, full of random bytes, as a cache group, with its pages and their size."""
    kernels, units = native(threads=1), shape.layers * shape.heads
    sizes = (shape.token_bytes(2), 0) if isinstance(shape, KvShape) else (0, 4 * shape.values)
    page_bytes = units * (BLOCK_TOKENS * sizes[0] + sizes[1])
    pages = size_bytes // page_bytes
    cache = (kernels.kv_cache if isinstance(shape, KvShape) else kernels.state_cache)(shape, pages)
    data = cache.data.reshape(pages, -1).view(np.uint8)
    data[:] = np.frombuffer(os.urandom(data.shape[1]), np.uint8)
    return GroupPages(kernels.copier(cache), units, tuple(range(units)), *sizes), pages, page_bytes


@contextmanager
def mover_of(group, store_bytes, paced=False):
    with (
        running_store(memory_bytes=store_bytes) as store,
        closing(StoreCluster([store.address], Transport.SHM)) as client,
    ):
        assert client.connect(30)
        with closing(TransferAgent([group], client, paced=paced)) as mover:
            yield mover


def transfer(move, blocks):
    ends = queue.SimpleQueue()
    move(blocks, ends.put)
    assert ends.get() == []


def rates(name, size_bytes, rounds, clock):
    """A memcpy of as many other bytes runs between a chain's publish and its fetch, so that all bytes are cold."""
    group, pages, page_bytes = pool_of(SHAPES[name], size_bytes)
    source, target = private_memory(pages * page_bytes), private_memory(pages * page_bytes)
    source[:] = target[:] = 1

    def rate(action, *arguments):
        start = clock()
        action(*arguments)
        return source.size / (clock() - start)

    chains = [[Block(os.urandom(32), page, BLOCK_TOKENS) for page in range(pages)] for _ in range(rounds + 2)]
    with mover_of(group, 2 * pages * (page_bytes + MIB // 16)) as mover:
        first = [rate(transfer, mover.publish, chain) for chain in chains[:2]]
        samples = []
        for chain in chains[2:]:
            publish = rate(transfer, mover.publish, chain)
            memcpy = rate(ctypes.memmove, target.ctypes.data, source.ctypes.data, source.size)
            samples.append((memcpy, publish / memcpy, rate(transfer, mover.fetch, chain) / memcpy))
    memcpy, *shares = map(statistics.median, zip(*samples, strict=True))
    return name, f"{memcpy / 1e9:.1f}", *(f"{share:.2f}" for share in (*shares, first[1] / memcpy))


def decode_cost_us(together):
    """A decode worker's transfers, with no model: a fetch, four blocks on the way, and the whole chain at the end."""
    group, pages, _ = pool_of(TINY, 16 * MIB)
    chains = [[Block(os.urandom(32), (7 * n + i) % pages, BLOCK_TOKENS) for i in range(7)] for n in range(SEQUENCES)]
    starts = [n // together * together * TOKENS // SEQUENCES for n in range(SEQUENCES)]
    ends = queue.SimpleQueue()
    with mover_of(group, 256 * MIB, paced=True) as mover:
        transfer(mover.publish, [chain[6] for chain in chains])
        plan = [[] for _ in range(TOKENS)]
        for chain, step in zip(chains, starts, strict=True):
            plan[step].append((mover.fetch, chain[6:]))
            plan[step * 2 // 3].append((mover.publish, chain[:4]))
            plan[step].append((mover.publish, chain[:6]))
        start = time.process_time()
        for step in plan:
            for move, blocks in step:
                move(blocks, ends.put)
            start -= time.thread_time()  # the sleep stands in for the step, and its cost is not the transfers'
            time.sleep(STEP_S)
            start += time.thread_time()
        assert not any(ends.get() for _ in range(3 * SEQUENCES))
        return 1e6 * (time.process_time() - start) / (SEQUENCES * TOKENS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=512, help="the size of a chain; keep it well above the CPU's cache")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine; it leaves out the store's time")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    header = ("Blocks", "memcpy, GB/s", "Publish ÷ memcpy", "Fetch ÷ memcpy", "Publish to unused memory ÷ memcpy")
    print_table(header, [rates(name, options.mib * MIB, options.rounds, clock) for name in SHAPES])
    print()
    rows = [(together, f"{decode_cost_us(together):.2f}") for together in (1, 16, SEQUENCES)]
    print_table(("Sequences that start together", "The worker's CPU time for transfers, µs a token"), rows)


if __name__ == "__main__":
    main()
