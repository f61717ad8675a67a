"""Each back end, the native one on each instruction set that this CPU has, and buffers for any of them."""

import mmap
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

from splitfire.kernels.batch import Batch, Rows
from splitfire.kernels.cpu import abi
from splitfire.kernels.cpu.backend import NativeKernels
from splitfire.kernels.integer_matrix import IntegerMatrix
from splitfire.kernels.matrices import Quantised

BEST = abi.supported_instruction_sets()[0]
BACK_ENDS = ["reference", *abi.supported_instruction_sets(), "triton"]
ROUNDING = ("amx", "avx512bf16", "triton")  # these multiply in bf16
STAND_INS = Path(__file__).parents[1] / "kernels" / "stand_in"  # for AVX-512 and AMX
needs_avx2 = pytest.mark.skipif("avx2" not in BACK_ENDS, reason="needs a CPU with AVX2")
each_isa = pytest.mark.parametrize("isa", abi.supported_instruction_sets())
each_back_end = pytest.mark.parametrize("back_end", BACK_ENDS)
each_own_back_end = pytest.mark.parametrize("back_end", BACK_ENDS[1:])


def native(isa=BEST, threads=2, packed=True, board_fd=None):
    return NativeKernels(isa, threads, packed, board_fd)


def open_back_end(name, threads=2, packed=True, graphs=True):
    """The reference and Triton import torch."""
    if name == "reference":
        from splitfire.kernels.reference.backend import ReferenceKernels

        return ReferenceKernels(1)
    if name == "triton":
        from support.gpu import DEVICE, TritonKernels

        return TritonKernels(DEVICE, packed, graphs=graphs)
    return native(name, threads, packed)


def interpreted(back_end):
    """Then a test must be small."""
    return back_end == "triton" and os.environ.get("TRITON_INTERPRET") == "1"


def on_host(data):
    return data if isinstance(data, np.ndarray) else data.cpu().numpy()


def rows_of(kernels, values):
    """A buffer of one head that holds these [row, column] values."""
    batch = Batch(len(values), 1, 1, 1)
    batch.tokens.count[0] = len(values)
    rows = Rows(kernels.zeros(*values.shape), batch.tokens)
    rows.data[:, 0] = kernels.constant(np.asarray(values, np.float32))
    return rows


def random_matrix(random, shape, dtype=bfloat16):
    """What `encode` takes for one matrix of this shape, and its weights in fp64."""
    size, rule = (shape.rows, shape.inputs), shape.quantisation
    if shape.integers:
        matrix = random_integers(random, shape)
        return matrix, matrix.dequantised().astype(np.float64)
    if rule is None:
        weights = random.normal(0, shape.inputs**-0.5, size).astype(dtype)
        return weights, weights.astype(np.float64)
    if rule.kind == "mxfp4":
        codes, middle = random.integers(0, 16, size, np.uint8), 125 - shape.inputs.bit_length() // 2
        exponents = random.integers(middle - 2, middle + 2, (shape.rows, shape.inputs // 32), np.uint8)
        return Quantised.from_mxfp4(codes, exponents), mxfp4_weights(codes, exponents)
    int4 = rule.kind == "int4"
    values = random.integers(-8, 8, size, np.int8) if int4 else random.normal(0, 4, size).astype(float8_e4m3fn)
    blocks = (-(-shape.rows // rule.group_rows), -(-shape.inputs // rule.group_inputs))
    scales = random.uniform(0.1, 0.3, blocks) * shape.inputs**-0.5
    scales = scales.astype(bfloat16 if rule.scale_bits == 16 else np.float32).repeat(rule.group_rows, 0)[: shape.rows]
    spread = scales.astype(np.float64).repeat(rule.group_inputs, 1)[:, : shape.inputs]
    return Quantised(values, scales), values.astype(np.float64) * spread


def mxfp4_weights(codes, exponents):
    """By the OCP Microscaling specification, in fp64."""
    magnitudes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7]
    return np.where(codes & 8, -magnitudes, magnitudes) * 2.0 ** (exponents.astype(int) - 127).repeat(32, -1)


def random_integers(random, shape):
    """Every code occurs, and scales and multipliers have both signs."""
    format, unit = shape.integers, shape.inputs**-0.5
    stored, largest = format.stored_inputs(shape.inputs), (format.levels or [1 << format.bits])[-1]
    shared, own = (shape.rows, -(-stored // format.scale_inputs)), (shape.rows, stored // format.group_inputs)
    unit /= 64 if format.super_group_inputs else 1
    arrays = {"scales": random.normal(0, 2 * unit / largest, shared).astype(np.float16)}
    if format.has_offsets:
        arrays["offsets"] = random.normal(0, unit, shared).astype(np.float16)
    for name in ("multipliers", "offset_multipliers")[: len(arrays)] if format.super_group_inputs else ():
        arrays[name] = random.integers(-128, 128, own, np.int8)
    if format.rotated:
        arrays["columns"] = random.uniform(0.5, 2, shape.inputs).astype(np.float32)
    return IntegerMatrix(format, random.integers(0, 1 << format.bits, (shape.rows, stored), np.uint8), **arrays)


def exact_matmul(x, weights, shape):
    result = x.astype(np.float64) @ weights.T
    if not shape.gated:
        return result
    gate, rest = np.split(result, 2, axis=-1)
    return gate / (1 + np.exp(-gate)) * rest


class ThreadPeers:
    """One of a stage's ranks, which are threads here: the native library releases the GIL."""

    def __init__(self, rank, barrier, posted, memory):
        self.rank, self.size, self.barrier = rank, len(posted), barrier
        self._posted, self._memory = posted, memory

    @classmethod
    def stage(cls, size, shares_memory):
        shared = (
            threading.Barrier(size, timeout=300),
            [None] * size,
            mmap.mmap(-1, 32 << 20) if shares_memory else None,
        )
        return [cls(rank, *shared) for rank in range(size)]

    def shared_memory(self, size_bytes):
        return self._memory and memoryview(self._memory)[:size_bytes]

    def all_gather(self, own, everyone, part=...):
        self._posted[self.rank] = own
        self.barrier.wait()
        for rank, theirs in enumerate(self._posted):
            everyone[rank] = theirs[part]
        self.barrier.wait()

    def all_to_all(self, own, theirs):
        self.all_gather(own, theirs, self.rank)

    def all_reduce(self, values):
        """Only the Triton back end calls it."""
        everyone = values.new_empty(self.size, *values.shape)
        self.all_gather(values, everyone)
        values.copy_(sum(everyone))


def on_each_rank(path, size, max_rows, width, work):
    """Returns each rank's `work(kernels, peers)`. `path` is "shm" or "gloo" for the native kernels, or a back end."""

    def run(peers):
        kernels = native(threads=1 + peers.rank % 2) if path in ("shm", "gloo") else open_back_end(path, graphs=False)
        kernels.join(peers, max_rows, width)
        try:
            return work(kernels, peers)
        except BaseException:
            peers.barrier.abort()
            raise

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, ThreadPeers.stage(size, path == "shm")))
