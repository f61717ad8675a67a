"""Each native kernel at SmolLM2-360M's shapes, against this machine's limits and against PyTorch."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from measure import Machine, print_table, side_by_side
from ml_dtypes import bfloat16
from torch.nn import functional

from splitfire.host import usable_cores
from splitfire.kernels.batch import Batch, Rows
from splitfire.kernels.choice import instruction_set
from splitfire.kernels.cpu.backend import NativeKernels
from splitfire.kernels.draws import Draw
from splitfire.kernels.huge_pages import private_memory
from splitfire.spec.keys import blocks_for
from splitfire.spec.model import KvShape
from splitfire.spec.tensors import MatrixShape

HIDDEN, MLP, HEADS, KV_HEADS, WIDTH, LAYERS, VOCABULARY = 960, 2560, 15, 5, 64, 32, 49152
ISA = instruction_set()
KERNELS, DENSE = (NativeKernels(ISA, usable_cores(), packed) for packed in (True, False))
# PyTorch's bf16 is slower than its fp32 without the bf16 instruction.
TORCH_DTYPE = torch.bfloat16 if ISA == "avx512bf16" else torch.float32


@dataclass
class Case:
    name: str
    ours: object
    theirs: object
    read_bytes: int = 0
    operations: int = 0


def full_batch(sequences, tokens, context):
    batch = Batch(sequences * tokens, 1, sequences, blocks_for(context))
    batch.tokens.count[0] = sequences * tokens
    batch.tokens.positions[:] = np.tile(np.arange(context - tokens, context), sequences)
    batch.tokens.sequences[:] = np.repeat(np.arange(sequences), tokens)
    batch.page_tables.flat = np.arange(batch.page_tables.size)
    return batch


def random_rows(batch, heads, width):
    rows = Rows(KERNELS.zeros(batch.tokens.capacity, heads * width), batch.tokens).heads(heads)
    rows.data[:] = np.random.default_rng(0).normal(size=rows.data.shape)
    return rows


def repeated(operation, arguments):
    """A function that calls the operation with each of the arguments."""
    return lambda: [operation(argument) for argument in arguments]


def products():
    shape, copies = MatrixShape(MLP, HIDDEN, gated=True), 64  # far more than any cache holds
    values = np.random.default_rng(0).normal(0, 0.1, (shape.rows, shape.inputs)).astype(bfloat16)
    theirs = [
        torch.from_numpy(values.view(np.uint16)).view(torch.bfloat16).to(TORCH_DTYPE, copy=True) for _ in range(copies)
    ]
    for name, kernels in (("packed", KERNELS), ("dense", DENSE)):
        encoded = kernels.encode([values], shape)
        memory = private_memory(copies * encoded.size).reshape(copies, -1)
        memory[:] = encoded
        for count in (1, 4, 16, 512):
            batch = full_batch(count, 1, 1)
            x, out, x_torch = random_rows(batch, 1, HIDDEN), random_rows(batch, 1, MLP), torch.randn(count, HIDDEN)
            matrices = [kernels.matrix(copy, shape) for copy in memory]
            yield Case(
                f"gate and up, batch of {count}, {name}",
                kernels.capture(repeated(partial(kernels.linear, x, out=out), matrices)),
                repeated(partial(gated_product, x_torch.to(TORCH_DTYPE)), theirs),
                memory.size,
                2 * count * values.size * copies,
            )


def gated_product(x, weights):
    gate, rest = functional.linear(x, weights).chunk(2, -1)
    return functional.silu(gate) * rest


def attention(name, sequences, tokens, context):
    batch, shape = full_batch(sequences, tokens, context), KvShape(LAYERS, KV_HEADS, WIDTH, WIDTH, False)
    cache = KERNELS.kv_cache(shape, batch.page_tables.size)
    cache.data.view(bfloat16)[:] = np.random.default_rng(0).normal(size=cache.data.shape[1] // 2)
    queries, out = random_rows(batch, HEADS, WIDTH), random_rows(batch, HEADS, WIDTH)
    torch_queries = torch.randn(sequences, HEADS, tokens, WIDTH, dtype=TORCH_DTYPE)
    layer = torch.randn(2, sequences, KV_HEADS, context, WIDTH, dtype=TORCH_DTYPE)
    sdpa = partial(functional.scaled_dot_product_attention, torch_queries, is_causal=tokens > 1, enable_gqa=True)
    seen = int((batch.tokens.positions + 1).sum())
    return Case(
        name,
        KERNELS.capture(repeated(lambda index: KERNELS.attend(cache, index, queries, 0.125, out), range(LAYERS))),
        repeated(lambda kv: sdpa(*kv), [layer.clone() for _ in range(LAYERS)]),
        cache.data.size,
        4 * seen * HEADS * WIDTH * LAYERS,
    )


def rowwise():
    batch, repeats = full_batch(1, 512, 512), range(64)
    x, delta, out = (random_rows(batch, 1, HIDDEN) for _ in range(3))
    weight, table = np.ones(HIDDEN, np.float32), np.full((512, WIDTH), 0.5, np.float32)
    x_torch, delta_torch, half = torch.randn(512, HIDDEN), torch.randn(512, HIDDEN), torch.rand(512, 1, WIDTH // 2)
    yield Case(
        "add and norm, 512 rows",
        KERNELS.capture(repeated(lambda _: KERNELS.norm(x, weight, 1e-5, out, delta), repeats)),
        repeated(
            lambda _: functional.rms_norm(x_torch.add_(delta_torch), (HIDDEN,), torch.from_numpy(weight)), repeats
        ),
    )
    a, b = x_torch.view(512, HEADS, WIDTH).chunk(2, -1)
    yield Case(
        "RoPE, 512 rows",
        KERNELS.capture(repeated(lambda _: KERNELS.rope(x.heads(HEADS), table, False, out.heads(HEADS)), repeats)),
        repeated(lambda _: torch.cat((a * half - b * half, b * half + a * half), -1), repeats),
    )
    logits = random_rows(full_batch(16, 1, 1), 1, VOCABULARY)
    yield Case(
        "top-p sampling, 16 rows",
        partial(KERNELS.sample, logits, [Draw(1, top_p=0.9, uniform=0.5)] * 16),
        partial(sample_top_p, torch.from_numpy(logits.data[:, 0])),
    )


def sample_top_p(logits):
    shares, tokens = logits.softmax(-1).sort(descending=True)
    return tokens.gather(1, torch.multinomial(shares * (shares.cumsum(-1) - shares < 0.9), 1))


def cases():
    yield from products()
    yield attention("attention, 1 stream at 8,000", 1, 1, 8000)
    yield attention("attention, 16 streams at 500", 16, 1, 500)
    yield attention("attention, prompt of 2,000", 1, 2000, 2000)
    yield from rowwise()


def main():
    torch.set_num_threads(usable_cores())
    machine, rows = Machine(KERNELS), []
    for case in cases():
        rounds = 3 if case.operations > 1e11 else 9
        ours_s, theirs_s, read_s, burn_s = side_by_side(
            case.ours, case.theirs, machine.read, machine.burn, rounds=rounds
        )
        bandwidth, peak = machine.read_bytes / read_s, machine.burn_operations / burn_s
        shares = (case.read_bytes / ours_s / bandwidth, case.operations / ours_s / peak)
        rows.append(
            [case.name, *(f"{share:.0%}" if share >= 0.005 else "" for share in shares), f"{theirs_s / ours_s:.1f}x"]
        )
    print(f"{KERNELS.name}, {usable_cores()} threads: {bandwidth / 1e9:.1f} GB/s, {peak / 1e9:.0f} GFLOP/s\n")
    print_table(["Kernel", "Of bandwidth", "Of peak", "Against PyTorch"], rows)


if __name__ == "__main__":
    main()
