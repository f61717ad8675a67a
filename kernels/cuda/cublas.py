"""Runs a matmul on cuBLAS, whose order of sums depends on the number of rows."""

import torch
from torch import Tensor

from splitfire.kernels.batch import Rows
from splitfire.kernels.cuda import matmul, staging
from splitfire.kernels.cuda.encoding import Format
from splitfire.kernels.cuda.jit.library import finish_matmul
from splitfire.kernels.cuda.layout import padded
from splitfire.kernels.cuda.rowwise import cut_lines, gating
from splitfire.kernels.cuda.stack import Stack
from splitfire.kernels.cuda.step import Step, strided
from splitfire.kernels.shapes import Activation

LEAST_ROWS_TO_UNPACK = 128  # with fewer, a matmul takes less time than writing its weights out and reading them again
_MAX_UNPACKED_BYTES = 512 << 20


def suits(stack: Stack, rows: int) -> bool:
    """Says whether cuBLAS is a candidate. It takes one matrix of 16-bit floats, as stored or once unpacked."""
    shape = stack.shape
    if shape.count != 1 or stack.format is Format.PLAIN:
        return shape.count == 1 and stack.is_direct
    return rows >= LEAST_ROWS_TO_UNPACK and 2 * padded(shape.rows) * padded(shape.inputs) <= _MAX_UNPACKED_BYTES


def linear(step: Step, x: Rows, stack: Stack, out: Rows, bias: Tensor | None, activation: Activation) -> None:
    shape, rows, inputs = stack.shape, step.bound(x.row_set), stack.stored_inputs
    staged = staging.for_matrix(step, x, stack)  # a dead row holds anything, which stays in its own sums
    stored = (stack if stack.is_direct else matmul.unpacked(step, stack)).parts[0]
    assert stored is not None
    weights = stored.view(height := padded(shape.rows), -1)[:, :inputs].T
    # The next matmul rounds a gated result anyway. Logits, routers' scores and the residual stream keep fp32.
    sums = step.scratch(torch.bfloat16 if shape.gated and not stack.is_plain_fp16 else torch.float32, rows, height)
    if not step.surveying:
        _multiply(staged.data[:, 0, :inputs], weights, sums)
    grid, cut = cut_lines(rows, shape.outputs, splits_lines=True)
    target = (*strided(out)[:2], shape.outputs, bias, step.count(x.row_set))
    step.launch(
        finish_matmul, grid, sums, height, staged.units, *target, GATED=shape.gated, **gating(activation), **cut
    )


def _multiply(staged: Tensor, weights: Tensor, sums: Tensor) -> None:
    if sums.dtype == staged.dtype:
        torch.mm(staged, weights, out=sums)
    elif sums.is_cpu:  # where PyTorch has no `out_dtype`
        torch.mm(staged.float(), weights.float(), out=sums)
    else:
        torch.mm(staged, weights, out_dtype=sums.dtype, out=sums)
