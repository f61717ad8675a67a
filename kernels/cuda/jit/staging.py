# mypy: ignore-errors
"""Readies rows as a matmul's factor."""

import triton
import triton.language as tl

from splitfire.kernels.cuda.jit.numbers import narrow, widen
from splitfire.kernels.cuda.jit.weights import STRETCH_TILES, TILE, rotate

PEAK_EXPONENT = tl.constexpr(14)  # of a line's largest value in fp16


@triton.jit(do_not_specialize=["heads", "sharers", "weight_row"])
def stage(
    x, x_row, x_head, out, out_width, width, heads, count, weights, weight_row, sharers,
    LINES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Rounds rows to bf16 once. With `weights`, each row is written `sharers` times, times each of its weights."""
    line = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    row = line // (heads * sharers)
    live = row < tl.load(count)
    values = tl.load(x + row * x_row + line % heads * x_head + column, live & (column < width))
    if weights is not None:
        values *= tl.load(weights + row * weight_row + line % sharers, live)
    tl.store(out + line * out_width + column, narrow(values), live & (column < width))


@triton.jit(do_not_specialize=["heads", "sharers", "choice_row", "top_k", "first_expert", "experts"])
def stage_rotated(
    x, x_row, x_head, out, out_width, width, heads, count, factors,
    choices, choice_row, top_k, sharers, first_expert, experts, WEIGHS: tl.constexpr,
):  # fmt: skip
    """Stages one stretch of one line for a rotated matrix: times its column factors, rotated, and rounded to bf16.

    A line is one head of a row. With `choices` it is one choice of an expert, and `sharers` lines have one input.
    """
    line = tl.program_id(0).to(tl.int64)
    if line >= tl.load(count) * heads * top_k:
        return
    tile = tl.program_id(1) * STRETCH_TILES + tl.arange(0, STRETCH_TILES)[:, None]
    column = tile * TILE + tl.arange(0, TILE)[None, :]
    values = widen(tl.load(x + line // (heads * sharers) * x_row + line % heads * x_head + column, column < width, 0.0))
    if choices is None:
        matrix = line % heads
    else:
        choice = choices + line // top_k * choice_row + line % top_k
        matrix = tl.minimum(tl.maximum(tl.load(choice).to(tl.int64) - first_expert, 0), experts - 1)
        if WEIGHS:
            values *= tl.load(choice + top_k)
    values *= tl.load(factors + matrix * out_width + column, column < width, 0.0)
    tl.store(out + line * out_width + column, narrow(rotate(values, STRETCH_TILES)), column < out_width)


@triton.jit
def _rounded(at, live):
    return widen(narrow(widen(tl.load(at, live, 0.0))))


@triton.jit(do_not_specialize=["heads", "row_lines"])
def stage_fp16(x, x_row, x_head, out, out_width, width, heads, count, row_lines, units, BLOCK: tl.constexpr):
    """Stages one line for an fp16 matrix: rounded to bf16, and divided by its unit, a power of two.

    No value then overflows, and fp16 holds exactly each that is at least 2^-31 of the line's largest.
    """
    line, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    if line >= tl.load(count) * row_lines:
        return
    at, peaks = x + line // heads * x_row + line % heads * x_head + lane, tl.full((BLOCK,), 0, tl.int32)
    for first in range(0, width, BLOCK):
        peaks = tl.maximum(peaks, _rounded(at + first, lane < width - first).to(tl.int32, bitcast=True) & 0x7F800000)
    unit_bits = tl.maximum(tl.max(peaks, 0) - (PEAK_EXPONENT << 23), 1 << 23)
    tl.store(units + line, unit_bits.to(tl.float32, bitcast=True))
    inverse = ((254 << 23) - unit_bits).to(tl.float32, bitcast=True)
    for first in range(0, width, BLOCK):
        values = _rounded(at + first, lane < width - first) * inverse
        tl.store(out + line * out_width + first + lane, values.to(tl.float16), lane < width - first)
