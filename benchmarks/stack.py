"""What the whole stack costs beyond its kernels."""

import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measure import Machine, print_table, share_of, side_by_side
from streams import arrivals, default_stack, tokens_per_second

from splitfire.config import DEFAULT_MODEL
from splitfire.host import usable_cores
from splitfire.kernels.choice import instruction_set
from splitfire.kernels.cpu.backend import NativeKernels
from splitfire.loading.source import resolve_model
from splitfire.models.families import read_spec
from splitfire.models.shard import Shard, list_weights


def cpu_seconds(*pids):
    """To the nanosecond. Linux only."""
    threads = (path for pid in pids for path in Path(f"/proc/{pid}/task").glob("*/schedstat"))
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


def prompt_operations(tokens):
    """Counts only what is computed: the last layer runs for one token, apart from its keys and values."""
    spec = read_spec(resolve_model(DEFAULT_MODEL))
    last, attention = len(spec.layers) - 1, spec.layers[0].mixer
    weights = list_weights(Shard.whole(spec))
    sizes = {each.name: each.matrix.rows * each.matrix.inputs for each in weights if each.matrix}
    layer = sum(size for name, size in sizes.items() if name.startswith("0."))
    attended = tokens * attention.heads * attention.head_dim
    return 2 * tokens * (last * (layer + attended) + sizes[f"{last}.qkv"])


def limits(stack):
    machine = Machine(NativeKernels(instruction_set(), usable_cores(), packed=True))
    weight_bytes, operations = stack.service("decode")["weight_bytes"], prompt_operations(2000)
    share, limit = share_of(machine.bytes_per_s, lambda: weight_bytes * tokens_per_second(stack), rounds=9)
    yield "One stream's weights, of the bandwidth", f"{share:.0%} of {limit / 1e9:.1f} GB/s"

    def prompt_rate():
        start = time.perf_counter()
        rate = operations / (next(arrivals(stack, 2000, 1)) - start)
        time.sleep(0.3)  # its last blocks are still on their way to the store
        return rate

    share, limit = share_of(machine.operations_per_s, prompt_rate, rounds=5)
    yield "A prompt of 2,000, of the peak", f"{share:.0%} of {limit / 1e9:.0f} GFLOP/s"


def gateway_cost(stack):
    pid, marks = stack.service("gateway")["pid"], {}
    for count, _ in enumerate(arrivals(stack, 20, 4001)):
        if count in (0, 200, 3800, 4000):
            marks[count] = cpu_seconds(pid)
    for first in (0, 3800):
        yield (
            f"Gateway CPU a token, tokens {first} to {first + 200}",
            f"{(marks[first + 200] - marks[first]) / 200e-6:.0f} µs",
        )


def idle_cost(stack, seconds=10):
    pids = [stack.process.pid, *(service["pid"] for service in stack.status()["services"])]
    time.sleep(1)
    before = cpu_seconds(*pids)
    time.sleep(seconds)
    yield "Idle, of one core", f"{(cpu_seconds(*pids) - before) / seconds:.1%}"


def two_stacks(stack):
    with default_stack() as other, ThreadPoolExecutor(2) as pool:
        tokens_per_second(other, 8)
        alone = tokens_per_second(stack)
        together = min(pool.map(tokens_per_second, (stack, other)))
    yield "The slower of two stacks on the same cores, of its speed alone", f"{together / alone:.0%}"


def start_up():
    def first_token_s():
        start = time.perf_counter()
        with default_stack() as stack:
            return next(arrivals(stack, 20, 1)) - start

    (import_s,) = side_by_side(
        lambda: subprocess.run([sys.executable, "-c", "import torch, grpc"], check=True), rounds=3
    )
    yield "Start to first token", f"{statistics.median(first_token_s() for _ in range(3)):.2f} s"
    yield "`import torch, grpc`", f"{import_s:.2f} s"


def main():
    with default_stack() as stack:
        rows = [row for measure in (limits, gateway_cost, idle_cost, two_stacks) for row in measure(stack)]
    print_table(["Measure", "Result"], [*rows, *start_up()])


if __name__ == "__main__":
    main()
