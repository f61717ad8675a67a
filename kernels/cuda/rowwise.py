"""Launches what is done to each row by itself."""

from torch import Tensor

from splitfire.config import KvCacheDtype
from splitfire.kernels.batch import Integers, Rows
from splitfire.kernels.cache import KvCache
from splitfire.kernels.cuda.jit import experts as expert_kernels
from splitfire.kernels.cuda.jit import rowwise as kernels
from splitfire.kernels.cuda.jit.quantised_kv import write_quantised_kv
from splitfire.kernels.cuda.layout import ceil_div
from splitfire.kernels.cuda.step import Step, strided
from splitfire.kernels.shapes import Activation, Routing

_PROGRAM_VALUES = 2048


def block_for(width: int) -> int:
    """Returns the block that covers `width`: a power of two, and at least the 16 that a matmul needs."""
    return max(16, 1 << (width - 1).bit_length())


def cut_lines(lines: int, width: int, splits_lines: bool = False) -> tuple[tuple[int, int], dict[str, int]]:
    """Returns a grid and its constants. These depend only on the width, as does the order of a sum along a line."""
    block = min(block_for(width), _PROGRAM_VALUES) if splits_lines else block_for(width)
    together = max(1, _PROGRAM_VALUES // block)
    constants = {"LINES": together, "BLOCK": block, "num_warps": 4 if block <= _PROGRAM_VALUES else 8}
    return (ceil_div(lines, together), ceil_div(width, block)), constants


def add_and_norm(
    step: Step, x: Rows, delta: Rows | None, delta_scale: float, out: Rows | None, weight: Tensor | None, eps: float
) -> None:
    _, heads, width = x.data.shape
    grid, cut = cut_lines(step.bound(x.row_set) * heads, width)
    rows, numbers = (*strided(x), *strided(delta), *strided(out)), (float(delta_scale), float(eps))
    step.launch(kernels.add_and_norm, grid, *rows, weight, *numbers, width, heads, step.count(x.row_set), **cut)


def gating(activation: Activation) -> dict[str, float]:
    """Returns the constants by which a kernel knows an activation."""
    return {"KIND": activation.code, "ALPHA": float(activation.alpha), "LIMIT": float(activation.limit)}


def scale_or_cap(step: Step, x: Rows, factor: Tensor | None, cap: float) -> None:
    _, heads, width = x.data.shape
    grid, cut = cut_lines(step.bound(x.row_set) * heads, width, splits_lines=True)
    step.launch(kernels.scale_or_cap, grid, *strided(x), factor, float(cap), width, heads, step.count(x.row_set), **cut)


def gate(step: Step, x: Rows, gates: Rows, activation: Activation) -> None:
    _, heads, width = x.data.shape
    grid, cut = cut_lines(step.bound(x.row_set) * heads, width, splits_lines=True)
    sizes = (width, heads, step.count(x.row_set))
    options = {"SHARED": gates.data.shape[2] == 1, **gating(activation), **cut}
    step.launch(kernels.gate, grid, *strided(x), *strided(gates), *sizes, **options)


def rope(step: Step, x: Rows, table: Tensor, interleaved: bool, out: Rows) -> None:
    heads, pairs = x.data.shape[1], table.shape[1] // 2
    grid, cut = cut_lines(step.bound(x.row_set) * heads, pairs)
    batch = (step.ints(x.row_set.positions), heads, step.count(x.row_set))
    step.launch(
        kernels.rope, grid, *strided(x), *strided(out), table, *batch, PAIRS=pairs, INTERLEAVED=interleaved, **cut
    )


def take_rows(step: Step, x: Rows, indices: Integers, out: Rows) -> None:
    _, heads, width = out.data.shape
    grid, cut = cut_lines(step.bound(out.row_set) * heads, width, splits_lines=True)
    sizes = (width, heads, step.count(out.row_set))
    step.launch(kernels.take_rows, grid, *strided(x), *strided(out), step.ints(indices), *sizes, **cut)


def paging(step: Step, cache: KvCache, layer: int, rows: Rows) -> tuple[Tensor | int, ...]:
    """Returns what a kernel needs to find the rows' pages."""
    row_set, table = rows.row_set, step.table(rows.row_set)
    places = (step.ints(row_set.positions), step.ints(row_set.sequences))
    return cache.data[:, layer], cache.data.stride(0), table, table.stride(0), *places


def write_kv(step: Step, cache: KvCache, layer: int, keys: Rows, values: Rows) -> None:
    shape = cache.shape
    if shape.is_quantised:
        _write_quantised_kv(step, cache, layer, keys, values)
        return
    grid, cut = cut_lines(step.bound(keys.row_set) * shape.heads, max(shape.key_dim, shape.value_dim))
    arguments = (*strided(keys), *strided(values), *paging(step, cache, layer, keys))
    options = {"KEY": shape.key_dim, "STORED": shape.stored_dim, **cut}
    step.launch(kernels.write_kv, grid, *arguments, shape.heads, step.count(keys.row_set), **options)


def _write_quantised_kv(step: Step, cache: KvCache, layer: int, keys: Rows, values: Rows) -> None:
    shape, (first, second) = cache.shape, cache.shape.part_dims
    grid, cut = cut_lines(step.bound(keys.row_set) * shape.heads, max(first, second))
    parts = (*strided(keys), *strided(keys.columns(first, second) if shape.values_in_keys else values))
    arguments = (*parts, *paging(step, cache, layer, keys), shape.heads, step.count(keys.row_set))
    options = {"FIRST": first, "SECOND": second, "FP8": shape.dtype is KvCacheDtype.FP8, **cut}
    step.launch(write_quantised_kv, grid, *arguments, **options)


def route(
    step: Step, scores: Rows, routing: Routing, bias: Tensor | None, choices: Rows, expert_scales: Tensor | None
) -> None:
    block = block_for(routing.experts)
    together = max(4, 512 // block)
    step.launch(
        expert_kernels.route, (ceil_div(step.bound(scores.row_set), together),),
        *strided(scores)[:2], bias, *strided(choices)[:2], step.count(scores.row_set), float(routing.scale),
        expert_scales,
        EXPERTS=routing.experts, TOP_K=routing.top_k, GROUPS=routing.groups, TOP_GROUPS=routing.top_groups,
        SOFTMAX=routing.softmax, NORMALISE=routing.normalise,
        ROWS=together, BLOCK=block, SLOTS=block_for(routing.top_k),
    )  # fmt: skip
