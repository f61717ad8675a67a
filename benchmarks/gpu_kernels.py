"""The Triton kernels at Llama-3-8B's shapes, beside PyTorch's attention and cuBLAS. An H100 must meet targets."""

import sys
from dataclasses import dataclass

import numpy as np
import torch
from measure import print_table, side_by_side
from ml_dtypes import bfloat16
from torch.nn.functional import linear, scaled_dot_product_attention

from splitfire.config import Device, KernelChoice, WorkerConfig
from splitfire.kernels.batch import Rows
from splitfire.kernels.checks.rig import batch_of
from splitfire.kernels.choice import open_kernels
from splitfire.kernels.shapes import MatrixShape
from splitfire.kv.spec import KvShape


@dataclass(frozen=True)
class Size:
    hidden: int = 4096
    mlp: int = 14336
    heads: int = 32
    kv_heads: int = 8
    width: int = 128
    layers: int = 8  # each with memory of its own, so that the GPU's cache does not help
    decodes: tuple = ((16, 8192), (64, 2048))  # sequences, and tokens of context
    prefills: tuple = (2048, 8192)
    rows: tuple = (1, 4, 16)
    repeats: int = 10
    rounds: int = 7


TINY = Size(64, 64, 2, 1, 32, layers=1, decodes=((2, 40),), prefills=(33,), rows=(2,), repeats=1, rounds=1)


class Bench:
    def __init__(self, size, device):
        self.size, self.kernels = size, open_kernels(WorkerConfig(device=device, kernels=KernelChoice.TRITON))
        self.on_gpu = device is Device.CUDA

    def seconds(self, *actions):
        def repeated(action):
            for _ in range(self.size.repeats):
                action()
            if self.on_gpu:
                torch.cuda.synchronize()

        times = side_by_side(*(lambda each=each: repeated(each) for each in actions), rounds=self.size.rounds)
        return [each / self.size.repeats for each in times]

    def graphed(self, action):
        """As ours are, so that neither side is timed on its launches."""
        action()
        replay = self.kernels.open_graphs().capture(action) if self.on_gpu else action
        return lambda _tensors=action: replay()  # a graph holds only their addresses

    def random(self, *shape):
        return torch.randn(shape, dtype=torch.bfloat16, device=self.kernels.device)

    def rows(self, row_set, width, heads=1):
        return Rows(self.kernels.zeros(row_set.capacity, heads * width).normal_(), row_set).heads(heads)

    def attention(self, runs):
        """A step of ours over every layer, and the pool."""
        size, kernels, rows = self.size, self.kernels, batch_of(runs).tokens
        shape = KvShape(size.layers, size.kv_heads, size.width, size.width, False)
        cache = kernels.kv_cache(shape, rows.page_tables.size)
        cache.data.normal_()
        queries, out = (self.rows(rows, size.width, size.heads) for _ in range(2))

        def forward():
            for layer in range(size.layers):
                kernels.attend(cache, layer, queries, size.width**-0.5, out)

        return kernels.capture(forward), cache.data

    def theirs(self, sequences, rows, tokens):
        size = self.size
        queries = self.random(sequences, size.heads, rows, size.width)
        layers = [self.random(2, sequences, size.kv_heads, tokens, size.width) for _ in range(size.layers)]
        options = {"is_causal": rows > 1, "enable_gqa": True}
        return self.graphed(lambda: [scaled_dot_product_attention(queries, *kv, **options) for kv in layers])

    def rated_bytes_per_s(self):
        found = torch.cuda.get_device_properties() if self.on_gpu else None
        return 2 * 1000 * getattr(found, "memory_clock_rate", 0) * getattr(found, "memory_bus_width", 0) / 8


def decode_attention(bench):
    for count, tokens in bench.size.decodes:
        ours, pool = bench.attention([range(tokens - 1, tokens)] * count)
        spare = torch.empty_like(pool)
        actions = (ours, bench.theirs(count, 1, tokens), lambda spare=spare, pool=pool: spare.copy_(pool))
        ours_s, theirs_s, copy_s = bench.seconds(*actions)
        limit = max(bench.rated_bytes_per_s(), 2 * pool.nbytes / copy_s)
        name = f"Decode attention, {count} x {tokens}"
        yield f"{name}, of {limit / 1e12:.2f} TB/s", pool.nbytes / ours_s / limit, 0.8
        yield f"{name}, over PyTorch's", theirs_s / ours_s, None


def prefill_attention(bench):
    for tokens in bench.size.prefills:
        ours_s, theirs_s = bench.seconds(bench.attention([range(tokens)])[0], bench.theirs(1, tokens, tokens))
        yield f"Prefill attention, {tokens}, over PyTorch's", theirs_s / ours_s, 0.9


def matmuls(bench):
    size, kernels, generator = bench.size, bench.kernels, np.random.default_rng(0)
    shapes = [
        MatrixShape((size.heads + 2 * size.kv_heads) * size.width, size.hidden),
        MatrixShape(size.hidden, size.heads * size.width),
        MatrixShape(size.mlp, size.hidden, gated=True),
        MatrixShape(size.hidden, size.mlp),
    ]
    weights = [(0.02 * generator.standard_normal((s.rows, s.inputs), np.float32)).astype(bfloat16) for s in shapes]
    encoded = [kernels.encode([values], shape) for values, shape in zip(weights, shapes, strict=True)]
    packed = [kernels.matrix(*pair) for _ in range(size.layers) for pair in zip(encoded, shapes, strict=True)]
    dense = [bench.random(each.shape.rows, each.shape.inputs) for each in packed]
    for count in (*size.rows, size.prefills[0]):
        rows = batch_of([range(1)] * count).tokens
        ours = [(bench.rows(rows, each.shape.inputs), each, bench.rows(rows, each.shape.outputs)) for each in packed]
        theirs = [(bench.random(count, each.shape[1]), each) for each in dense]
        ours_s, theirs_s = bench.seconds(
            kernels.capture(lambda ours=ours: [kernels.linear(*each) for each in ours]),
            bench.graphed(lambda theirs=theirs: [linear(*each) for each in theirs]),
        )
        yield f"A layer's packed matmuls, {count} rows, over cuBLAS", theirs_s / ours_s, 1.1 if count <= 16 else None


def main():
    bench = Bench(TINY, Device.CPU) if "--tiny" in sys.argv else Bench(Size(), Device.CUDA)
    name, rows, faults = torch.cuda.get_device_name() if bench.on_gpu else "the interpreter", [], 0
    for measure in (decode_attention, prefill_attention, matmuls):
        try:
            for label, ratio, target in measure(bench):
                missed = bool(target and ratio < target)
                faults += missed and "H100" in name
                rows.append((label, f"{ratio:.2f}", f"{target}, {'MISSED' if missed else 'met'}" if target else ""))
        except Exception as error:  # the other figures are still worth having
            faults += 1
            rows.append((measure.__name__, "FAILED", repr(error)[:300]))
    print_table([f"On {name}", "Ratio", "Target on an H100"], rows)
    sys.exit(1 if faults else 0)


if __name__ == "__main__":
    main()
