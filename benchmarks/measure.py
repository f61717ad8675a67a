"""Timing on a noisy machine, and the machine's own limits."""

import statistics
import time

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


def machine_limits(kernels: NativeKernels):
    """Bytes read, and operations done, in a second."""
    memory = private_memory(1 << 30)
    memory[:] = 1
    read_s, burn_s = side_by_side(lambda: kernels.stream(memory), lambda: kernels.burn(50_000))
    return memory.size / read_s, kernels.burn(50_000) / burn_s


def print_table(header, rows):
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows)]
    console = Console()
    console.print(Markdown("\n".join(lines))) if console.is_terminal else print(*lines, sep="\n")
