# mypy: ignore-errors
"""What a library's kernel leaves undone."""

import triton
import triton.language as tl

from splitfire.kernels.cuda.jit.activations import activate
from splitfire.kernels.cuda.jit.numbers import widen


@triton.jit
def finish_matmul(
    sums, sums_row, units, out, out_row, outputs, bias, count, GATED: tl.constexpr,
    KIND: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, LINES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Adds the bias to a matmul's sums, applies the gate, and writes the live rows.

    Each gate is just before the value that it gates. `units` are those of rows that were staged as fp16.
    """
    row = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    live = row < tl.load(count)
    unit = 1.0 if units is None else tl.load(units + row, live)
    if GATED:
        paired = tl.program_id(1) * (2 * BLOCK) + tl.arange(0, 2 * BLOCK)[None, :]
        both = widen(tl.load(sums + row * sums_row + paired, live & (paired < 2 * outputs))) * unit
        gates, values = tl.split(tl.reshape(both, (LINES, BLOCK, 2)))
        if bias is not None:
            gates += tl.load(bias + column, column < outputs)
            values += tl.load(bias + outputs + column, column < outputs)
        values = activate(gates, values, KIND, ALPHA, LIMIT)
    else:
        values = tl.load(sums + row * sums_row + column, live & (column < outputs)) * unit
        if bias is not None:
            values += tl.load(bias + column, column < outputs)
    tl.store(out + row * out_row + column, values, live & (column < outputs))
