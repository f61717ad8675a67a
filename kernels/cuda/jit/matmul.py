# mypy: ignore-errors
"""Rows times a matrix, a stack with a matrix for each head, or the experts that they chose.

Weights are the tensor cores' left factor, which may come from registers, and rows the right, which may be narrow.
An output is the sum of its splits in order, and a split the sum of its inputs in order, 16 at a time. Only the matrix
decides the splits. Whether they run side by side or one after another changes no bit.
"""

import triton
import triton.language as tl

from splitfire.kernels.cuda.jit.activations import activate
from splitfire.kernels.cuda.jit.numbers import awaited, dot, dot_in_parts, narrow, opaque, widen
from splitfire.kernels.cuda.jit.weights import PLAIN, TILE, load_tiles, open_panels


@triton.jit
def _store(out, narrows, rows, columns, values, mask):
    if narrows != 0:
        tl.store((out + rows)[None, :] + columns, narrow(values), mask)
    else:
        tl.store((out.to(tl.pointer_type(tl.float32), bitcast=True) + rows)[None, :] + columns, values, mask)


@triton.jit
def _finish(
    total, out, narrows, out_rows, live, first_row, outputs, gated, bias, biased, target,
    ROW_BIASES: tl.constexpr, KIND: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
):  # fmt: skip
    HEIGHT: tl.constexpr = total.shape[0]
    TOKENS: tl.constexpr = total.shape[1]
    stored = first_row + tl.arange(0, HEIGHT)
    bias_at, real = bias + (stored >> gated) + (stored & gated) * outputs, (stored >> gated) < outputs
    if ROW_BIASES:
        total += tl.load(bias_at[:, None] + target.to(tl.int64) * (outputs << gated), real[:, None] & live[None, :])
    elif biased != 0:
        total += tl.load(bias_at, real)[:, None]
    if gated != 0:
        gate, rest = tl.split(tl.permute(tl.reshape(total, (HEIGHT // 2, 2, TOKENS)), (0, 2, 1)))
        output = first_row // TILE * (TILE // 2) + tl.arange(0, HEIGHT // 2)[:, None]
        results = activate(gate, rest, KIND, ALPHA, LIMIT)
        _store(out, narrows, out_rows, output, results, (output < outputs) & live[None, :])
    else:
        _store(out, narrows, out_rows, stored[:, None], total, (stored[:, None] < outputs) & live[None, :])


@triton.jit(
    do_not_specialize=[
        "gated", "panels", "tiles", "group_rows", "scale_words", "scale_rows", "first_panel", "blocks", "biased",
        "split_tiles", "sweep", "sharers", "narrows",
    ]
)  # fmt: skip
def matmul(
    values, scales, bases, starts, escapes, outputs, gated, panels, tiles, group_rows, scale_words, scale_rows,
    first_panel, blocks, x, x_row, x_head, units, out, out_row, out_head, narrows, inputs, bias, biased, work, order,
    sharers, split_tiles, sweep, partials, arrivals,
    FORMAT: tl.constexpr, SCALE_BITS: tl.constexpr, GROUP_INPUTS: tl.constexpr,
    HEIGHT: tl.constexpr, TOKENS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr, SPLITS: tl.constexpr,
    OPAQUE: tl.constexpr, AWAITS: tl.constexpr, ROW_BIASES: tl.constexpr,
    KIND: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
):  # fmt: skip
    """Computes a GEMM. The grid is (tiles of rows and blocks of outputs, heads, splits that run side by side).

    It covers `blocks` blocks from `first_panel` on, where `out` and plain `values` start. Each turn of its loop takes
    DEPTH tiles of inputs. Without SPLITS the matrix must have only one, which saves the registers of a second sum.
    `sweep` tiles of rows go through the matrix together, so that both factors are found in the L2 cache.
    With `sharers`, `work` makes each tile a run of `order`, which lists choices of experts, and that many choices have
    one input. Without, `work` is the count of rows. `out` comes as bf16, but is fp32 unless it `narrows`.
    Neither is a constant, so that one compiled kernel serves a dense matrix and both matrices of an expert.
    An fp16 matrix takes `x` in fp16, and the `units` of its lines.
    With ROW_BIASES each row has a bias of its own. That is a constant, since even a branch for it slows the stores.
    """
    program, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    row_tile, block = program // (sweep * blocks) * sweep + program % sweep, program // sweep % blocks
    panel = first_panel + block * (HEIGHT // TILE)
    lane = tl.arange(0, TOKENS)
    live_rows = tl.load(work + tl.where(sharers == 0, 0, 3 * row_tile)) - tl.where(sharers == 0, row_tile * TOKENS, 0)
    if live_rows <= 0:
        return
    live = lane < live_rows
    if sharers == 0:
        matrix, target = head, row_tile * TOKENS + lane
        source = target
    else:
        matrix = tl.load(work + 3 * row_tile + 1).to(tl.int64)
        target = tl.load(order + tl.load(work + 3 * row_tile + 2) + lane, live, 0)
        source = target // sharers
    column = tl.arange(0, DEPTH * TILE)
    x_at = x + source.to(tl.int64)[None, :] * x_row + head * x_head + column[:, None]

    splits = tl.num_programs(2)
    first = tl.program_id(2) * split_tiles
    end = tl.where(splits > 1, tl.minimum(first + split_tiles, tiles), tiles)
    if FORMAT == PLAIN:
        stored = tl.minimum(block * HEIGHT + tl.arange(0, HEIGHT), (panels - first_panel) * TILE - 1)
        plain_at = values + (matrix * panels * TILE + stored[:, None]) * (tiles * TILE) + column[None, :]
    else:
        stack = (values, scales, bases, starts, escapes)
        sizes = (outputs, gated, panels, tiles, group_rows, scale_words, scale_rows)
        words_at, rows, cursors = open_panels(stack, sizes, matrix, panel, first, FORMAT, HEIGHT)

    # One loop goes through all splits, so that its loads run ahead across their ends.
    total, part = tl.full((HEIGHT, TOKENS), 0, tl.float32), tl.full((HEIGHT, TOKENS), 0, tl.float32)
    split_end = first + split_tiles
    for tile in tl.range(first, end, DEPTH, num_stages=STAGES):
        factor = tl.load(x_at + tile * TILE, live[None, :] & (column[:, None] < inputs - tile * TILE), 0.0)
        if x.dtype.element_ty == tl.float32:
            factor = narrow(factor)
        if FORMAT != PLAIN:
            weights, cursors = load_tiles(
                stack, sizes, words_at, rows, cursors, tile, FORMAT, SCALE_BITS, GROUP_INPUTS, DEPTH
            )
            part = dot_in_parts(opaque(weights) if OPAQUE else weights, factor, part, DEPTH)
        elif values.dtype.element_ty != tl.float32:
            tl.static_assert(DEPTH == 1)
            part = dot(tl.load(plain_at + tile * TILE), factor, part)
        else:  # two bf16 terms hold 16 bits of a weight
            tl.static_assert(DEPTH == 1)
            wide = tl.load(plain_at + tile * TILE)
            high = narrow(wide)
            part = dot(narrow(wide - widen(high)), factor, dot(high, factor, part))
        if AWAITS:
            part = awaited(part)
        if SPLITS:  # noqa: SIM102
            if tile + DEPTH == split_end:
                total += part
                part = tl.full((HEIGHT, TOKENS), 0, tl.float32)
                split_end += split_tiles
    total += part

    if SPLITS:  # noqa: SIM102
        if splits > 1:  # whichever program is last adds them all up
            slot = tl.program_id(1) * tl.num_programs(0) + program
            at = partials + slot * splits * (HEIGHT * TOKENS) + tl.arange(0, HEIGHT)[:, None] * TOKENS + lane[None, :]
            tl.store(at + tl.program_id(2) * (HEIGHT * TOKENS), total)
            tl.debug_barrier()
            if tl.atomic_add(arrivals + slot, 1, sem="acq_rel", scope="gpu") < splits - 1:
                live = lane < 0
            else:
                tl.store(arrivals + slot, 0)
                total = tl.full((HEIGHT, TOKENS), 0, tl.float32)
                for split in range(splits):
                    total += tl.load(at + split * (HEIGHT * TOKENS), cache_modifier=".cg")
    if units is not None:
        total *= tl.load(units + target // tl.maximum(sharers, 1) * tl.num_programs(1) + head, live, 0.0)[None, :]
    out_rows = target.to(tl.int64) * out_row + head * out_head - (first_panel * (2 - gated)) * (TILE // 2)
    own_bias = bias + matrix * (outputs << gated)
    _finish(
        total, out, narrows, out_rows, live, panel * TILE, outputs, gated, own_bias, biased, target,
        ROW_BIASES, KIND, ALPHA, LIMIT,
    )  # fmt: skip
