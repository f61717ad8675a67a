# mypy: ignore-errors
"""Packs activations for other ranks, and unpacks theirs. `parts` is [rank, rows, piece], and the grid's second axis
goes over its ranks. Only live rows are read or written in the activations."""

import triton
import triton.language as tl


@triton.jit
def _places(parts, rows, piece, first_row, live_rows, BLOCK: tl.constexpr):
    """Returns this program's addresses in `parts`, their rows and their columns in the piece, and which are live."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = (first_row + index // piece).to(tl.int64)
    return (
        parts + tl.program_id(1) * rows * piece + index,
        row,
        index % piece,
        (index < rows * piece) & (row < live_rows),
    )


@triton.jit(do_not_specialize=["rows", "first_rank", "first_row", "first_column", "top_k"])
def move_columns(
    parts, rows, piece, first_rank, x, x_row, bounds, first_row, first_column, count, top_k,
    PACKS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Copies each rank's columns of `x` into `parts`, or unless `PACKS`, out of it."""
    packed, row, column, live = _places(parts, rows, piece, first_row, tl.load(count) * top_k, BLOCK)
    own = bounds + 2 * (first_rank + tl.program_id(1))
    column += tl.load(own) + first_column
    mask, at = live & (column < tl.load(own + 1)), x + row * x_row + column
    if PACKS:
        tl.store(packed, tl.load(at, mask), mask)
    else:
        tl.store(at, tl.load(packed, mask), mask)


@triton.jit(do_not_specialize=["rows", "first_column", "width", "first_row", "choice_row", "top_k"])
def take_results(
    parts, rows, piece, results, result_row, first_column, width, first_row, choices, choice_row, experts, count, top_k,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Copies each choice's result from the part of the rank whose range of `experts` holds the chosen one."""
    packed, choice, column, live = _places(parts, rows, piece, first_row, tl.load(count) * top_k, BLOCK)
    expert = tl.load(choices + choice // top_k * choice_row + choice % top_k, live, -1.0).to(tl.int32)
    theirs = experts + 2 * tl.program_id(1)
    mask = (expert >= tl.load(theirs)) & (expert < tl.load(theirs + 1)) & (column < width)
    tl.store(results + choice * result_row + first_column + column, tl.load(packed, mask), mask)


@triton.jit(do_not_specialize=["size", "first", "width"])
def add_ranks(parts, out, size, first, width, count, RANKS: tl.constexpr, BLOCK: tl.constexpr):
    """Sums [RANKS, size] in order. These are a buffer's values from `first` on, of which only live rows are written."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = (index < size) & (index < tl.load(count).to(tl.int64) * width - first)
    total = tl.load(parts + index, mask)
    for rank in tl.static_range(1, RANKS):
        total += tl.load(parts + rank * size + index, mask)
    tl.store(out + index, total, mask)
