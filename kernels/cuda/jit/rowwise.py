# mypy: ignore-errors
"""The kernels that work on each row by itself. A line is one head of one row."""

import triton
import triton.language as tl

from splitfire.kernels.cuda.jit.activations import activate
from splitfire.kernels.cuda.jit.numbers import narrow
from splitfire.kv.keys import BLOCK_TOKENS

PAGE_TOKENS = tl.constexpr(BLOCK_TOKENS)


@triton.jit
def live_lines(count, heads, LINES: tl.constexpr):
    line = tl.program_id(0) * LINES + tl.arange(0, LINES)[:, None]
    return (line // heads).to(tl.int64), line % heads, line // heads < tl.load(count)


@triton.jit(do_not_specialize=["heads"])
def add_and_norm(
    x, x_row, x_head, delta, delta_row, delta_head, out, out_row, out_head, weight, delta_scale, eps,
    width, heads, count, LINES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Adds `delta` to `x`, and writes its RMS norm to `out`. Either may be None."""
    row, head, live = live_lines(count, heads, LINES)
    column = tl.arange(0, BLOCK)[None, :]
    mask, at = live & (column < width), x + row * x_row + head * x_head + column
    values = tl.load(at, mask, 0.0)
    if delta is not None:
        values += tl.load(delta + row * delta_row + head * delta_head + column, mask, 0.0) * delta_scale
        tl.store(at, values, mask)
    if out is not None:
        values *= tl.rsqrt(tl.sum(values * values, 1) / width + eps)[:, None]
        if weight is not None:
            values *= tl.load(weight + column, column < width)
        tl.store(out + row * out_row + head * out_head + column, values, mask)


@triton.jit(do_not_specialize=["heads"])
def gate(
    x, x_row, x_head, gates, gate_row, gate_head, width, heads, count,
    SHARED: tl.constexpr, LINES: tl.constexpr, BLOCK: tl.constexpr,
    KIND: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
):  # fmt: skip
    """Gates `x` in place. If `SHARED`, one gate serves all of a line's columns."""
    row, head, live = live_lines(count, heads, LINES)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask, at = live & (column < width), x + row * x_row + head * x_head + column
    logits = tl.load(gates + row * gate_row + head * gate_head + column * (0 if SHARED else 1), mask, 0.0)
    tl.store(at, activate(logits, tl.load(at, mask, 0.0), KIND, ALPHA, LIMIT), mask)


@triton.jit(do_not_specialize=["heads"])
def scale_or_cap(x, x_row, x_head, factor, cap, width, heads, count, LINES: tl.constexpr, BLOCK: tl.constexpr):
    """Computes `x *= factor`, or without one, `x = cap * tanh(x / cap)`."""
    row, head, live = live_lines(count, heads, LINES)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask, at = live & (column < width), x + row * x_row + head * x_head + column
    values = tl.load(at, mask, 0.0)
    if factor is not None:
        values *= tl.load(factor)
    else:  # the last term is NaN unless the value is finite
        values = 2 * cap * tl.sigmoid(values * (2 / cap)) - cap + (values - values)
    tl.store(at, values, mask)


@triton.jit(do_not_specialize=["heads"])
def rope(
    x, x_row, x_head, out, out_row, out_head, table, positions, heads, count,
    PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, LINES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, head, live = live_lines(count, heads, LINES)
    pair = tl.arange(0, BLOCK)[None, :]
    mask = live & (pair < PAIRS)
    angles = table + tl.load(positions + row, live, 0).to(tl.int64) * (2 * PAIRS) + pair
    cos, sin = tl.load(angles, mask), tl.load(angles + PAIRS, mask)
    first = 2 * pair if INTERLEAVED else pair
    second = first + (1 if INTERLEAVED else PAIRS)
    source, target = x + row * x_row + head * x_head, out + row * out_row + head * out_head
    a, b = tl.load(source + first, mask), tl.load(source + second, mask)
    tl.store(target + first, a * cos - b * sin, mask)
    tl.store(target + second, b * cos + a * sin, mask)


@triton.jit(do_not_specialize=["heads"])
def take_rows(
    x, x_row, x_head, out, out_row, out_head, indices, width, heads, count, LINES: tl.constexpr, BLOCK: tl.constexpr
):
    row, head, live = live_lines(count, heads, LINES)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    source = x + tl.load(indices + row, live, 0).to(tl.int64) * x_row + head * x_head
    mask = live & (column < width)
    tl.store(out + row * out_row + head * out_head + column, tl.load(source + column, mask), mask)


@triton.jit(do_not_specialize=["blocks", "heads"])
def write_kv(
    keys, key_row, key_head, values, value_row, value_head, pool, page_stride, table, blocks, positions, sequences,
    heads, count, KEY: tl.constexpr, STORED: tl.constexpr, LINES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Writes keys and values into their pages. `pool` starts at the layer."""
    row, head, live = live_lines(count, heads, LINES)
    column = tl.arange(0, BLOCK)[None, :]
    position = tl.load(positions + row, live, 0)
    page = tl.load(table + tl.load(sequences + row, live, 0) * blocks + position // PAGE_TOKENS, live, 0)
    at = pool + page.to(tl.int64) * page_stride + (head * PAGE_TOKENS + position % PAGE_TOKENS) * STORED + column
    mask = live & (column < KEY)
    tl.store(at, narrow(tl.load(keys + row * key_row + head * key_head + column, mask)), mask)
    if STORED > KEY:
        mask = live & (column < STORED - KEY)
        tl.store(at + KEY, narrow(tl.load(values + row * value_row + head * value_head + column, mask)), mask)
