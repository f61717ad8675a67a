"""The time of one all-gather through shared memory. Ranks are threads here, as the library releases the GIL."""

import mmap
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from measure import print_table

from splitfire.kernels.batch import Batch, Rows
from splitfire.kernels.choice import instruction_set
from splitfire.kernels.cpu.backend import NativeKernels

WIDTH, GATHERS, ROUNDS = 960, 64, 20


@dataclass
class SharingPeers:
    rank: int
    size: int
    memory: mmap.mmap

    def shared_memory(self, size_bytes):
        return memoryview(self.memory)[:size_bytes]


def best_time_s(peers, rows):
    kernels, batch = NativeKernels(instruction_set(), 1, True), Batch(rows, 1, 1, 1)
    kernels.join(peers, rows, WIDTH)
    batch.tokens.count[0] = rows
    x = Rows(kernels.zeros(rows, WIDTH), batch.tokens)
    columns = tuple(range(WIDTH * rank // peers.size, WIDTH * (rank + 1) // peers.size) for rank in range(peers.size))
    step, times_s = kernels.capture(lambda: [kernels.all_gather(x, columns) for _ in range(GATHERS)]), []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        step()
        times_s.append(time.perf_counter() - start)
    return min(times_s) / GATHERS


def measure(size, rows):
    memory = mmap.mmap(-1, size << 22)
    with ThreadPoolExecutor(size) as pool:
        return max(pool.map(lambda rank: best_time_s(SharingPeers(rank, size, memory), rows), range(size)))


if __name__ == "__main__":
    counts = (1, 16, 128)
    table = [[size, *(f"{measure(size, rows) * 1e6:.1f}" for rows in counts)] for size in (2, 3, 6)]
    print_table(["Ranks", *(f"{rows} x {WIDTH}, µs" for rows in counts)], table)
