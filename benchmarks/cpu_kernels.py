"""Each native kernel, against this machine's limits and against PyTorch.

Shapes are SmolLM2-360M's, Granite 3.1 1B's for experts, and an eighth of Kimi K2.5's heads for MLA.
Arguments pick groups of rows: matmuls, experts, attention, quantised_kv, latent, rowwise.
"""

import sys
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from measure import Machine, print_table, side_by_side
from ml_dtypes import bfloat16, float8_e4m3fn
from torch.nn import functional

from splitfire.config import KvCacheDtype
from splitfire.host import usable_cores
from splitfire.kernels.batch import Batch, Rows
from splitfire.kernels.choice import instruction_set
from splitfire.kernels.cpu.backend import NativeKernels
from splitfire.kernels.huge_pages import private_memory
from splitfire.kernels.matrices import Quantised
from splitfire.kernels.sampler import SAMPLING_ROW, SamplingMetadata, sampling_row
from splitfire.kernels.shapes import MatrixShape, Quantisation
from splitfire.kv.keys import blocks_for
from splitfire.kv.spec import KvShape

HIDDEN, MLP, HEADS, KV_HEADS, WIDTH, LAYERS, VOCABULARY = 960, 2560, 15, 5, 64, 32, 49152
EXPERTS, TOP_K, EXPERT_HIDDEN, EXPERT_WIDTH = 32, 8, 1024, 512
LATENT_HEADS, LATENT = 8, KvShape(16, 1, 576, 512, True)
INT4, FP8 = Quantisation("int4", 32, 1, 16), Quantisation("fp8", 128, 128)
ISA = instruction_set()
KERNELS, DENSE = (NativeKernels(ISA, usable_cores(), packed) for packed in (True, False))
# PyTorch's bf16 is slower than its fp32 without the bf16 instruction.
TORCH_DTYPE = torch.bfloat16 if ISA in ("amx", "avx512bf16") else torch.float32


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


def random_stacks(kernels, shape, copies):
    """Copies of one stack, in far more memory than any cache holds."""
    values, rule = np.random.default_rng(0).normal(0, 2, (shape.rows, shape.inputs)), shape.quantisation
    matrix = (values / 64).astype(bfloat16)
    if rule:
        scales = np.full((shape.rows, -(-shape.inputs // rule.group_inputs)), 1 / 64)
        matrix = Quantised(values.clip(-8, 7).astype(np.int8 if rule.kind == "int4" else float8_e4m3fn), scales)
    encoded = kernels.encode([matrix] * shape.count, shape)
    memory = private_memory(copies * encoded.size).reshape(copies, -1)
    memory[:] = encoded
    return [kernels.matrix(copy, shape) for copy in memory]


def torch_stacks(shape, copies):
    """PyTorch multiplies unquantised weights in every row."""
    stack = torch.randn(shape.rows, shape.inputs).div(32).to(TORCH_DTYPE)
    return [stack.repeat(shape.count, 1, 1) for _ in range(copies)]


def matmuls():
    shape, copies = MatrixShape(MLP, HIDDEN, gated=True), 64
    theirs = [stack[0] for stack in torch_stacks(shape, copies)]
    formats = ("packed", KERNELS, None), ("dense", DENSE, None), ("int4", KERNELS, INT4), ("FP8", KERNELS, FP8)
    for name, kernels, rule in formats:
        matrices = random_stacks(kernels, replace(shape, quantisation=rule), copies)
        for count in (1, 4, 16, 64, 512):
            batch = full_batch(count, 1, 1)
            x, out, x_torch = random_rows(batch, 1, HIDDEN), random_rows(batch, 1, MLP), torch.randn(count, HIDDEN)
            yield Case(
                f"gate and up, batch of {count}, {name}",
                kernels.capture(repeated(partial(kernels.linear, x, out=out), matrices)),
                repeated(partial(gated_matmul, x_torch.to(TORCH_DTYPE)), theirs),
                copies * matrices[0].data.size,
                2 * count * shape.rows * shape.inputs * copies,
            )


def gated_matmul(x, weights):
    gate, rest = functional.linear(x, weights).chunk(2, -1)
    return functional.silu(gate) * rest


def experts():
    shapes = MatrixShape(EXPERT_WIDTH, EXPERT_HIDDEN, EXPERTS, True), MatrixShape(EXPERT_HIDDEN, EXPERT_WIDTH, EXPERTS)
    layers, random = 8, np.random.default_rng(0)
    theirs = list(zip(*(torch_stacks(shape, layers) for shape in shapes), strict=True))
    for name, rule in (("packed", None), ("int4", INT4)):
        ups, downs = (random_stacks(KERNELS, replace(shape, quantisation=rule), layers) for shape in shapes)
        for count in (1, 16, 512):
            batch, chosen = full_batch(count, 1, 1), random.random((count, EXPERTS)).argsort()[:, :TOP_K]
            x, out, choices = (random_rows(batch, 1, width) for width in (EXPERT_HIDDEN, EXPERT_HIDDEN, 2 * TOP_K))
            choices.data[:, 0, :TOP_K] = chosen
            rows = {int(expert): torch.from_numpy(np.nonzero(chosen == expert)[0]) for expert in np.unique(chosen)}
            yield Case(
                f"experts, batch of {count}, {name}",
                KERNELS.capture(repeated(partial(our_experts, x, choices, out), list(zip(ups, downs, strict=True)))),
                repeated(partial(torch_experts, torch.randn(count, EXPERT_HIDDEN, dtype=TORCH_DTYPE), rows), theirs),
                layers * (ups[0].data.size + downs[0].data.size) * len(rows) // EXPERTS,
                layers * count * TOP_K * 6 * EXPERT_HIDDEN * EXPERT_WIDTH,
            )


def our_experts(x, choices, out, stacks):
    KERNELS.experts(x, choices, *stacks, False, out, adds=False)


def torch_experts(x, rows_by_expert, stacks):
    out, (up, down) = torch.zeros_like(x), stacks
    for expert, rows in rows_by_expert.items():
        out.index_add_(0, rows, functional.linear(gated_matmul(x[rows], up[expert]), down[expert]), alpha=1 / TOP_K)


def attention_case(name, shape, heads, sequences, tokens, context):
    batch, layers = full_batch(sequences, tokens, context), range(shape.layers)
    cache = KERNELS.kv_cache(shape, batch.page_tables.size)
    page = full_batch(1, 32, 32)
    for index in layers:
        KERNELS.write_kv(
            cache, index, *(random_rows(page, shape.heads, dim) for dim in (shape.key_dim, shape.value_dim))
        )
    cache.data[1:] = cache.data[0]
    queries, out = random_rows(batch, heads, shape.key_dim), random_rows(batch, heads, shape.value_dim)
    torch_queries = torch.randn(sequences, heads, tokens, shape.key_dim, dtype=TORCH_DTYPE)
    layer = torch.randn(sequences, shape.heads, context, shape.key_dim, dtype=TORCH_DTYPE)
    keys = [layer.clone() for _ in layers]
    values = keys if shape.values_in_keys else [layer.clone() for _ in layers]  # its fast path needs equal widths
    sdpa = partial(functional.scaled_dot_product_attention, torch_queries, is_causal=tokens > 1, enable_gqa=True)
    seen, scale = int((batch.tokens.positions + 1).sum()), shape.key_dim**-0.5
    return Case(
        name,
        KERNELS.capture(repeated(lambda index: KERNELS.attend(cache, index, queries, scale, out), layers)),
        repeated(lambda index: sdpa(keys[index], values[index]), layers),
        cache.data.size,
        2 * seen * heads * (shape.key_dim + shape.value_dim) * shape.layers,
    )


def attention():
    shape = KvShape(LAYERS, KV_HEADS, WIDTH, WIDTH, False)
    yield attention_case("attention, 1 stream at 8,000", shape, HEADS, 1, 1, 8000)
    yield attention_case("attention, 16 streams at 500", shape, HEADS, 16, 1, 500)
    yield attention_case("attention, prompt of 2,000", shape, HEADS, 1, 2000, 2000)


def quantised_kv():
    for dtype in KvCacheDtype:
        shape = KvShape(LAYERS // 8, KV_HEADS, WIDTH, WIDTH, False, dtype)
        yield attention_case(f"attention, 16 streams at 4,000, {dtype} KV", shape, HEADS, 16, 1, 4000)
        yield attention_case(f"attention, prompt of 2,000, {dtype} KV", replace(shape, layers=1), HEADS, 1, 2000, 2000)


def latent():
    yield attention_case("MLA, 1 stream at 8,000", LATENT, LATENT_HEADS, 1, 1, 8000)
    yield attention_case("MLA, prompt of 500", LATENT, LATENT_HEADS, 1, 500, 500)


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
    metadata = SamplingMetadata(np.array([sampling_row(1, top_p=0.9, uniform=0.5)] * 16, SAMPLING_ROW))
    yield Case(
        "top-p sampling, 16 rows",
        partial(KERNELS.sampler(1).sample, logits, metadata),
        partial(sample_top_p, torch.from_numpy(logits.data[:, 0])),
    )


def sample_top_p(logits):
    shares, tokens = logits.softmax(-1).sort(descending=True)
    return tokens.gather(1, torch.multinomial(shares * (shares.cumsum(-1) - shares < 0.9), 1))


def cases():
    groups = {group.__name__: group for group in (matmuls, experts, attention, quantised_kv, latent, rowwise)}
    for name in sys.argv[1:] or groups:
        yield from groups[name]()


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
