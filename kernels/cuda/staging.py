"""Puts rows in the form in which a matrix takes them: bf16, rotated bf16, or fp16."""

from dataclasses import dataclass

import torch
from torch import Tensor

from splitfire.kernels.batch import Rows
from splitfire.kernels.cuda.jit import staging as kernels
from splitfire.kernels.cuda.layout import padded, stretches
from splitfire.kernels.cuda.rowwise import cut_lines
from splitfire.kernels.cuda.stack import Stack
from splitfire.kernels.cuda.step import Step, strided

_FP16_BLOCK = 2048


@dataclass(frozen=True)
class Staged:
    """A matmul's rows. Neither dead rows nor padding are written."""

    data: Tensor  # [row or choice of an expert, head, input]
    units: Tensor | None = None  # if it is fp16, what each line has been divided by
    sharers: int = 1  # choices that have one row of it


def for_matrix(step: Step, x: Rows, stack: Stack) -> Staged:
    if stack.factors is None and not stack.is_plain_fp16:
        return Staged(_as_bf16(step, x, stack))
    rows, count = step.bound(x.row_set), step.count(x.row_set)
    staged = step.scratch(torch.bfloat16, rows, stack.shape.count, padded(stack.shape.inputs))
    if stack.is_plain_fp16:
        return _as_fp16(step, x.data, stack, staged, count, stack.shape.count)
    return _rotated(step, x.data, stack, staged, count)


def for_up_experts(step: Step, x: Rows, stack: Stack, choices: Tensor, first_expert: int, weighs: bool) -> Staged:
    """Stages the experts' inputs. If it `weighs`, each choice's is multiplied by that choice's weight."""
    top_k, count = choices.shape[2] // 2, step.count(x.row_set)
    if stack.factors is not None:
        staged = step.scratch(torch.bfloat16, step.bound(x.row_set) * top_k, 1, stack.stored_inputs)
        return _rotated(step, x.data, stack, staged, count, choices, first_expert, top_k, weighs)
    staged, sharers = _as_bf16(step, x, stack, choices[:, 0, top_k:] if weighs else None), 1 if weighs else top_k
    if stack.is_plain_fp16:
        return _as_fp16(step, staged, stack, staged, count, top_k // sharers, sharers)
    return Staged(staged, None, sharers)


def for_down_experts(
    step: Step, gated: Tensor, stack: Stack, count: Tensor, choices: Tensor, first_expert: int
) -> Staged:
    """Stages bf16 [choice, 1, padded inputs] in place."""
    if stack.factors is not None:
        return _rotated(step, gated, stack, gated, count, choices, first_expert)
    return _as_fp16(step, gated, stack, gated, count, choices.shape[2] // 2) if stack.is_plain_fp16 else Staged(gated)


def _as_bf16(step: Step, x: Rows, stack: Stack, weights: Tensor | None = None) -> Tensor:
    sharers, weight_row = (1, 0) if weights is None else (weights.shape[1], weights.stride(0))
    rows, heads, width = step.bound(x.row_set) * sharers, x.data.shape[1], stack.shape.inputs
    staged = step.scratch(torch.bfloat16, rows, heads, padded(width))
    grid, cut = cut_lines(rows * heads, width, splits_lines=True)
    sizes = (padded(width), width, heads, step.count(x.row_set))
    step.launch(kernels.stage, grid, *strided(x), staged, *sizes, weights, weight_row, sharers, **cut)
    return staged


def _as_fp16(
    step: Step, x: Tensor, stack: Stack, staged: Tensor, count: Tensor, row_lines: int, sharers: int = 1
) -> Staged:
    """Fills the memory of `staged`, which may be `x` itself. Each live row has `row_lines` of its lines."""
    lines, heads, width = staged.shape
    halves, units = staged.view(torch.float16), step.scratch(torch.float32, lines * heads)
    sizes = (width, stack.shape.inputs, heads, count, row_lines)
    step.launch(kernels.stage_fp16, (lines * heads,), *strided(x), halves, *sizes, units, BLOCK=_FP16_BLOCK)
    return Staged(halves, units, sharers)


def _rotated(
    step: Step,
    x: Tensor,
    stack: Stack,
    staged: Tensor,
    count: Tensor,
    choices: Tensor | None = None,
    first_expert: int = 0,
    sharers: int = 1,
    weighs: bool = False,
) -> Staged:
    """Fills `staged`, which may be `x` itself."""
    lines, heads, width = staged.shape
    top_k, choice_row = (1, 0) if choices is None else (choices.shape[2] // 2, choices.stride(0))
    step.launch(
        kernels.stage_rotated, (lines * heads, stretches(stack.shape)), *strided(x), staged, width,
        stack.shape.inputs, heads, count, stack.factors, choices, choice_row, top_k, sharers, first_expert,
        stack.shape.count, WEIGHS=weighs,
    )  # fmt: skip
    return Staged(staged)
