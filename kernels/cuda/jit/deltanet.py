# mypy: ignore-errors
"""Gated DeltaNet in three kernels: the convolution and the gated norm by row, and between them the recurrence."""

import triton
import triton.language as tl

from splitfire.kernels import batch, deltanet

STRIP, L2_NORM_EPS = tl.constexpr(deltanet.STRIP), tl.constexpr(deltanet.L2_NORM_EPS)
SOURCE, TARGET = tl.constexpr(batch.STATE_SOURCE), tl.constexpr(batch.STATE_TARGET)
SNAPSHOT = tl.constexpr(batch.STATE_SNAPSHOT)


@triton.jit
def _silu(x):
    return x * tl.sigmoid(x)


@triton.jit
def _softplus(x):
    """Takes a series where 1 + u would lose most of u, so that a slow decay keeps its precision."""
    u = tl.exp(-tl.abs(x))
    series = u * (1.0 - u * (0.5 - u * (1 / 3 - u * 0.25)))
    return tl.maximum(x, 0.0) + tl.where(u < 1 / 32, series, tl.log(1.0 + u))


@triton.jit
def _convolved(
    x, x_row, weights, tap_stride, history, row, first_row, has_history, live,
    WIDTH: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Returns [row, column] of one head's q, k or v. Inputs from before `first_row` come from `history`."""
    column = tl.arange(0, BLOCK)[None, :]
    mask, total = live & (column < WIDTH), 0.0
    for tap in tl.static_range(TAPS):
        earlier = row - (TAPS - 1 - tap)
        in_step = earlier >= first_row
        new = tl.load(x + earlier * x_row + column, mask & in_step, 0.0)
        old = tl.load(history + (row - first_row + tap) * CHANNELS + column, mask & has_history & ~in_step, 0.0)
        total += tl.load(weights + tap * tap_stride + column, column < WIDTH, 0.0) * tl.where(in_step, new, old)
    return _silu(total)


@triton.jit(do_not_specialize=["heads"])
def deltanet_convolve(
    q, q_row, q_head, k, k_row, k_head, v, v_row, v_head, out, out_row, out_head, normed, weights,
    states, page_stride, state_stride, pages, first_rows, heads, count,
    KEY: tl.constexpr, VALUES: tl.constexpr, TAPS: tl.constexpr,
    ROWS: tl.constexpr, KEY_BLOCK: tl.constexpr, VALUES_BLOCK: tl.constexpr,
):  # fmt: skip
    """Writes q and k to `normed`, [row, head, 2, KEY], and v to `out`. It only reads the state."""
    CHANNELS: tl.constexpr = 2 * KEY + VALUES
    row, head = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64), tl.program_id(1)
    live = row < tl.load(count)
    first_row = tl.load(first_rows + row, live, 0)
    source = tl.load(pages + 3 * first_row + SOURCE, live, -1).to(tl.int64)
    history, tap_stride = states + source * page_stride + head * state_stride, heads * CHANNELS
    column = tl.arange(0, KEY_BLOCK)[None, :]
    for part in tl.static_range(2):
        x = _convolved(
            k + head * k_head if part else q + head * q_head, k_row if part else q_row,
            weights + (part * heads + head) * KEY, tap_stride, history + part * KEY, row, first_row, source >= 0, live,
            KEY, CHANNELS, TAPS, KEY_BLOCK,
        )  # fmt: skip
        x *= tl.rsqrt(tl.sum(x * x, 1) + L2_NORM_EPS)[:, None] * (1.0 if part else KEY**-0.5)
        tl.store(normed + ((row * heads + head) * 2 + part) * KEY + column, x, live & (column < KEY))
    values = _convolved(
        v + head * v_head, v_row, weights + 2 * heads * KEY + head * VALUES, tap_stride, history + 2 * KEY,
        row, first_row, source >= 0, live, VALUES, CHANNELS, TAPS, VALUES_BLOCK,
    )  # fmt: skip
    column = tl.arange(0, VALUES_BLOCK)[None, :]
    tl.store(out + row * out_row + head * out_head + column, values, live & (column < VALUES))


# The alignment of a and b follows the number of heads. Ignoring it gives every parallel layout the same compiled code.
@triton.jit(do_not_specialize=["heads", "b", "b_row", "b_head", "a", "a_row", "a_head"])
def deltanet_recur(
    q, q_row, q_head, k, k_row, k_head, v, v_row, v_head, out, out_row, out_head, b, b_row, b_head, a, a_row, a_head,
    normed, a_log, dt_bias, states, page_stride, state_stride, pages, runs, heads,
    KEY: tl.constexpr, VALUE: tl.constexpr, VALUE_HEADS: tl.constexpr, TAPS: tl.constexpr, STRIPS: tl.constexpr,
    KEY_BLOCK: tl.constexpr, TAPS_BLOCK: tl.constexpr, SHARE: tl.constexpr,
):  # fmt: skip
    """Runs one sequence's tokens over one strip, which stays in registers, and replaces v in `out` with q @ S.

    `runs` is the number of sequences, and then the row at which each starts and the last one ends. A program also
    stores `SHARE` channels of the convolution's history, from the raw q, k and v.
    """
    CHANNELS: tl.constexpr = 2 * KEY + VALUE_HEADS * VALUE
    run, head, strip = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if run >= tl.load(runs):
        return
    first_row, end = tl.load(runs + 1 + run).to(tl.int64), tl.load(runs + 2 + run).to(tl.int64)
    value_head, key, column = strip // STRIPS, tl.arange(0, KEY_BLOCK)[:, None], tl.arange(0, STRIP)[None, :]
    cell = head * state_stride + (TAPS - 1) * CHANNELS + (strip * KEY + key) * STRIP + column
    column += strip % STRIPS * STRIP
    slot, channel = tl.arange(0, TAPS_BLOCK)[:, None], strip * SHARE + tl.arange(0, SHARE)[None, :]
    remembered, in_history = head * state_stride + slot * CHANNELS + channel, (slot < TAPS - 1) & (channel < CHANNELS)

    source = tl.load(pages + 3 * first_row + SOURCE).to(tl.int64)
    state = tl.load(states + source * page_stride + cell, key < tl.where(source < 0, 0, KEY), 0.0)
    history = tl.load(
        states + source * page_stride + remembered, in_history & (slot < tl.where(source < 0, 0, TAPS)), 0.0
    )
    rate = -tl.exp(tl.load(a_log + head * VALUE_HEADS + value_head))
    bias = tl.load(dt_bias + head * VALUE_HEADS + value_head)
    for row in range(first_row, end):
        query_at = normed + (row * heads + head) * (2 * KEY) + key
        value_at = out + row * out_row + head * out_head + value_head * VALUE + column
        query, keys = tl.load(query_at, key < KEY, 0.0), tl.load(query_at + KEY, key < KEY, 0.0)
        value = tl.load(value_at, column < VALUE, 0.0)
        beta = tl.sigmoid(tl.load(b + row * b_row + head * b_head + value_head))
        state *= tl.exp(rate * _softplus(tl.load(a + row * a_row + head * a_head + value_head) + bias))
        state += keys * (beta * (value - tl.sum(keys * state, 0)[None, :]))
        result = tl.sum(query * state, 0)[None, :]
        tl.debug_barrier()  # several threads read each value that one of them now overwrites
        tl.store(value_at, result, column < VALUE)
        for kind in tl.static_range(2):
            page = tl.load(pages + 3 * row + (SNAPSHOT if kind else TARGET)).to(tl.int64)
            if page >= 0:
                tl.store(states + page * page_stride + cell, state, key < KEY)
                earlier = row - (TAPS - 2) + slot
                at = tl.where(
                    channel < KEY,
                    q + earlier * q_row + head * q_head + channel,
                    k + earlier * k_row + head * k_head + channel - KEY,
                )
                at = tl.where(channel < 2 * KEY, at, v + earlier * v_row + head * v_head + channel - 2 * KEY)
                new = tl.load(at, in_history & (earlier >= first_row))
                old_slot = tl.minimum(earlier - first_row + TAPS - 1, TAPS_BLOCK - 1).to(tl.int32)
                old = tl.gather(history, tl.broadcast_to(old_slot, history.shape), 0)
                tl.store(states + page * page_stride + remembered, tl.where(earlier >= first_row, new, old), in_history)


@triton.jit(do_not_specialize=["heads"])
def deltanet_norm(
    out, out_row, out_head, z, z_row, z_head, weight, eps, heads, count,
    VALUE: tl.constexpr, VALUE_HEADS: tl.constexpr, LINES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Applies the gated RMS norm, in place. A line is one value head of one row."""
    line, column = tl.program_id(0) * LINES + tl.arange(0, LINES)[:, None], tl.arange(0, BLOCK)[None, :]
    row, head = (line // VALUE_HEADS // heads).to(tl.int64), line // VALUE_HEADS % heads
    mask, offset = (row < tl.load(count)) & (column < VALUE), line % VALUE_HEADS * VALUE + column
    at = out + row * out_row + head * out_head + offset
    values = tl.load(at, mask, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1) / VALUE + eps)[:, None]
    gates = _silu(tl.load(z + row * z_row + head * z_head + offset, mask, 0.0))
    tl.store(at, values * tl.load(weight + column, column < VALUE) * gates, mask)
