"""Timing on a noisy machine, and the machine's own limits."""

import statistics
import time
from functools import partial

from rich.console import Console
from rich.markdown import Markdown

from splitfire.kernels.cpu.backend import NativeKernels
from splitfire.kernels.huge_pages import private_memory


def side_by_side(*actions, rounds=7):
    """Each action's median time in seconds. They take turns, so that drift hits them all."""
    times = [[] for _ in actions]
    for _ in range(rounds + 1):
        for action, samples in zip(actions, times, strict=True):
            time.sleep(0.02)  # until the last action's threads have stopped spinning
            start = time.perf_counter()
            action()
            samples.append(time.perf_counter() - start)
    return [statistics.median(samples[1:]) for samples in times]


class Machine:
    """Its limits drift from second to second on a shared host, so they are measured beside each result."""

    def __init__(self, kernels: NativeKernels):
        memory = private_memory(1 << 30)
        memory[:] = 1
        self.read, self.read_bytes = partial(kernels.stream, memory), memory.size
        self.burn = partial(kernels.burn, 50_000)
        self.burn_operations = self.burn()

    def bytes_per_s(self):
        return self.read_bytes / side_by_side(self.read, rounds=5)[0]

    def operations_per_s(self):
        return self.burn_operations / side_by_side(self.burn, rounds=5)[0]


def share_of(limit, rate, rounds):
    """The median of `rate()` over the mean of `limit()` just before and after it, and the median limit."""
    limits, shares = [limit()], []
    for _ in range(rounds):
        achieved = rate()
        limits.append(limit())
        shares.append(achieved / statistics.mean(limits[-2:]))
    return statistics.median(shares), statistics.median(limits)


def print_table(header, rows):
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows)]
    console = Console()
    console.print(Markdown("\n".join(lines))) if console.is_terminal else print(*lines, sep="\n")
