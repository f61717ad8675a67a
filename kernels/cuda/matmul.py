"""Launches matmuls, for one matrix, for each head's, or for experts."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from splitfire.kernels.batch import Integers, Rows
from splitfire.kernels.collectives import ExpertSplit
from splitfire.kernels.cuda import layout as gpu_layout
from splitfire.kernels.cuda import staging
from splitfire.kernels.cuda.collectives import Collectives
from splitfire.kernels.cuda.encoding import Format
from splitfire.kernels.cuda.jit import experts as expert_kernels
from splitfire.kernels.cuda.jit import matmul as matmul_kernels
from splitfire.kernels.cuda.jit import weights as weight_kernels
from splitfire.kernels.cuda.launcher import Launcher
from splitfire.kernels.cuda.layout import (
    BUSY_PROGRAMS,
    STRIP_UNIT,
    TILE,
    UNPACK_ROWS,
    ceil_div,
    padded,
    stretches,
)
from splitfire.kernels.cuda.rowwise import cut_lines, gating
from splitfire.kernels.cuda.stack import Stack
from splitfire.kernels.cuda.staging import Staged
from splitfire.kernels.cuda.step import Step, strided
from splitfire.kernels.cuda.tilings import ROOMY_BYTES, SCANT_BYTES, MatmulTiling
from splitfire.kernels.shapes import SILU, Activation

_SWEEP_TILES = 16
_LEAST_TOKENS = 16
_UNPACKING_PAYS = 2048  # rows, from which a pass over the matrix is reckoned to cost less than unpacking in each tile


@dataclass(frozen=True)
class Experts:
    """A rank's stacks of experts, and how it shares them with its peers."""

    up: Stack
    down: Stack
    weighs_input: bool
    first: int
    split: ExpertSplit | None
    peers: Collectives | None
    activation: Activation
    biases: tuple[Tensor, Tensor] | None


@dataclass(frozen=True)
class _Work:
    """Which rows a matmul takes: the live ones, or those that `sort_choices` has listed."""

    tiling: MatmulTiling
    row_tiles: int
    partials: Tensor
    count: Tensor | None = None
    tiles: Tensor | None = None
    order: Tensor | None = None


def embed(step: Step, table: Stack, token_ids: Integers, out: Rows, first_token: int, scale: float) -> None:
    shape, grid = table.shape, (step.bound(out.row_set), stretches(table.shape))
    sizes = (shape.outputs, shape.inputs, table.tiles, table.group_rows, gpu_layout.scale_grid(shape)[1])
    rows = (step.ints(token_ids), first_token, float(scale), *strided(out)[:2], step.count(out.row_set))
    step.launch(weight_kernels.embed, grid, *table.parts, *sizes, *rows, **table.constants())


def linear_tilings(launcher: Launcher, stack: Stack, rows: int) -> list[MatmulTiling]:
    """Lists the candidates for a matmul of this many rows. The first is the one that we reckon to be fastest."""
    few, few_tall, some_tall, some, many = _tilings(launcher, stack)
    if rows <= few.tokens:
        # Looking levels up leaves no instructions to spare for rounding.
        looks_up = stack.format in (Format.INT4_LEVELS, Format.IQ4_LEVELS)
        return [replace(few, rounds_inputs=stack.factors is None and not (looks_up or stack.is_plain_fp16)), few_tall]
    if rows <= some.tokens:
        return [some_tall, some] if rows <= some_tall.tokens else [some, some_tall]

    def large(plain: bool, matrix_rows: int) -> list[MatmulTiling]:
        """Lists the large tiles, widest first, if they give at least a third of a GPU something to do."""
        usual = MatmulTiling(2 * TILE, 128, 1, 4, unpacks_first=True) if plain else many
        widest = replace(usual, tokens=256, depth=1, stages=4)
        fits = stack.splits == 1 and launcher.generation == 9 and stack.bits <= 16 and rows >= widest.tokens
        blocks = ceil_div(matrix_rows, usual.height) * stack.shape.count * (stack.splits if rows <= UNPACK_ROWS else 1)
        tilings = (widest, usual) if fits else (usual,)
        return [each for each in tilings if 6 * blocks * ceil_div(rows, each.tokens) >= BUSY_PROGRAMS]

    strip = 0 if stack.format is Format.PLAIN else gpu_layout.unpacked_rows(stack.shape, rows)
    fused, first = large(False, stack.shape.rows), large(True, strip)
    ordered = first + fused if rows >= _UNPACKING_PAYS else fused + first
    return list(dict.fromkeys(ordered if len(ordered) > 1 and rows > UNPACK_ROWS else [*ordered, some]))


def expert_tilings(launcher: Launcher, stacks: Experts, rows: int, top_k: int) -> list[MatmulTiling]:
    """Lists the narrowest tiling that holds an expert's usual share of the choices with room to spare, and others."""
    split = stacks.split
    count = sum(map(len, split.parts)) if split and split.expert_parallel else stacks.up.shape.count
    tilings = _tilings(launcher, max(stacks.up, stacks.down, key=lambda stack: stack.bits))
    best = next((index for index, each in enumerate(tilings) if 5 * rows * top_k <= 4 * each.tokens * count), 4)
    return list(dict.fromkeys([tilings[best], *tilings[max(best - 1, 0) : best + (3 if best == 0 else 2)]]))


def _tilings(launcher: Launcher, stack: Stack) -> tuple[MatmulTiling, ...]:
    """Returns five tilings, by their tokens. With fewer bits a turn takes more tiles, so that its own cost is small."""
    depth, is_roomy = 2 if stack.bits <= 8 else 1, launcher.shared_bytes >= ROOMY_BYTES
    stages = 5 if stack.bits <= 16 else 3
    some = MatmulTiling(TILE, 64, 1, stages - 1)
    few = MatmulTiling(TILE, 16, 4, 3) if stack.bits == 4 else MatmulTiling(TILE, 16, depth, stages)
    # Two tiles' scales would spill registers beside two sums of 128 tokens, if each row has four words for a tile.
    constants = stack.constants()
    many_depth = depth if is_roomy and constants["SCALE_BITS"] * TILE < 128 * constants["GROUP_INPUTS"] else 1
    tall_stages = 4 if launcher.shared_bytes > SCANT_BYTES else 3
    return (
        few,
        replace(few, height=2 * TILE, stages=min(few.stages, tall_stages)),
        MatmulTiling(2 * TILE, 32, depth, min(stages - 1, tall_stages)),
        some,
        MatmulTiling(2 * TILE, 128, many_depth, min(stages, tall_stages)) if is_roomy or stack.bits <= 16 else some,
    )


def linear(step: Step, x: Rows, stack: Stack, out: Rows, bias: Tensor | None, activation: Activation) -> None:
    """Launches `Kernels.linear`. A bias with two dimensions is [row, the matrix's row]."""
    rows, shape = step.bound(x.row_set), stack.shape
    tiling = step.choose("matmul", linear_tilings(step.launcher, stack, rows))
    work = _Work(tiling, ceil_div(rows, tiling.tokens), _partials(step), step.count(x.row_set))
    # Scratch is taken whatever the tiling, since the survey sees only one.
    inputs = Staged(x.data) if tiling.rounds_inputs and not step.surveying else staging.for_matrix(step, x, stack)
    most = 0 if stack.format is Format.PLAIN else gpu_layout.unpacked_rows(shape, rows)
    plain = step.scratch(torch.bfloat16, most, padded(shape.inputs))
    if not (tiling.unpacks_first and most):
        _multiply(step, inputs, stack, out.data, work, bias, activation)
        return
    for strip in _strips(shape.rows, most):
        own_out = out.data[:, :, strip.start >> shape.gated :]
        _multiply(step, inputs, _unpack(step, stack, strip, plain), own_out, work, bias, activation, strip)


def _strips(rows: int, most: int) -> list[range]:
    """Cuts a matrix's rows into strips of nearly one size, each of whole tiles and at most `most`."""
    size = rows if rows <= most else padded(ceil_div(rows, ceil_div(rows, most - most % STRIP_UNIT)), STRIP_UNIT)
    return [range(first, min(first + size, rows)) for first in range(0, rows, max(size, 1))]


def unpacked(step: Step, stack: Stack) -> Stack:
    """Returns the whole stack as plain bf16 in scratch memory. It must not be plain already."""
    shape = stack.shape
    plain = step.scratch(torch.bfloat16, shape.count * padded(shape.rows), padded(shape.inputs))
    return _unpack(step, stack, range(shape.rows), plain)


def _unpack(step: Step, stack: Stack, strip: range, plain: Tensor) -> Stack:
    """Returns a stack whose values, which are `plain`, start with the strip's."""
    shape = stack.shape
    grid = (ceil_div(len(strip), TILE), stretches(shape), shape.count)
    step.launch(weight_kernels.unpack, grid, *stack.arguments(), strip.start // TILE, plain, **stack.constants())
    plain_shape = replace(shape, inputs=stack.stored_inputs, quantisation=None, integers=None)
    return Stack(plain_shape, Format.PLAIN, (plain, None, None, None, None), stack.whole_rows)


def experts(step: Step, x: Rows, choices: Rows, stacks: Experts, out: Rows, adds: bool) -> None:
    up, down, weighs_input, split, peers = stacks.up, stacks.down, stacks.weighs_input, stacks.split, stacks.peers
    rows, count, top_k = step.bound(x.row_set), step.count(x.row_set), choices.data.shape[2] // 2
    total, ours, first = rows * top_k, up.shape.count, stacks.first
    if peers and split:
        first = split.parts[peers.rank].start if split.expert_parallel else 0
        own = split.outputs[peers.rank]
        out = out.columns(own.start, len(own))
    tiling = step.choose("experts", expert_tilings(step.launcher, stacks, rows, top_k))

    def slots(tokens: int) -> int:
        tiles = total // tokens + min(ours, total)
        return padded(tiles, min(tiles, _SWEEP_TILES))

    order = step.scratch(torch.int32, total)
    tiles = step.scratch(torch.int32, slots(_LEAST_TOKENS), 3)
    work = _Work(tiling, slots(tiling.tokens), _partials(step), tiles=tiles, order=order)
    chosen = strided(choices)[:2]
    lists = (order, tiles, tiling.tokens, work.row_tiles)
    step.launch(expert_kernels.sort_choices, (ours,), *chosen, count, first, *lists, TOP_K=top_k, BLOCK=1024)

    staged = staging.for_up_experts(step, x, up, choices.data, first, weighs_input)
    gated = step.scratch(torch.bfloat16, total, 1, padded(down.shape.inputs))
    exchanges, outputs = bool(peers and split and split.expert_parallel), down.shape.outputs
    held = step.scratch(torch.float32, gpu_layout.result_values(total, outputs, exchanges))
    first_column = split.parts[peers.rank].start if peers and split and not split.expert_parallel else 0
    up_bias, down_bias = stacks.biases or (None, None)
    _multiply(step, staged, up, gated[:, :, first_column:], work, up_bias, stacks.activation)
    if peers and split and not split.expert_parallel:
        peers.gather_columns(step, gated[:, 0], split.parts, count, top_k)
    staged = staging.for_down_experts(step, gated, down, count, choices.data, first)
    for strip in _strips(outputs, len(held) // total):
        results, sums = held[: total * len(strip)].view(total, 1, -1), out.data[:, :, strip.start : strip.stop]
        _multiply(step, staged, down.from_row(strip.start), results, work, down_bias, strip=strip)
        if peers and split and exchanges:  # then there is one strip
            peers.exchange_results(step, results[:, 0], choices, split)
            results, sums, first, ours = results[:, :, own.start :], out.data, 0, sum(map(len, split.parts))
        if width := sums.shape[2]:
            (lines, _), cut = cut_lines(rows, out.data.shape[2], splits_lines=True)  # one kernel for all strips
            grid = (lines, ceil_div(width, cut["BLOCK"]))
            arguments = (*strided(results)[:2], *chosen, first, ours, int(adds), *strided(sums)[:2], width, count)
            step.launch(expert_kernels.add_results, grid, *arguments, TOP_K=top_k, WEIGHS=not weighs_input, **cut)


def _partials(step: Step) -> Tensor:
    return step.scratch(torch.float32, gpu_layout.PARTIAL_VALUES)


def _multiply(
    step: Step,
    x: Staged,
    stack: Stack,
    out: Tensor,
    work: _Work,
    bias: Tensor | None = None,
    activation: Activation = SILU,
    strip: range | None = None,
) -> None:
    """Multiplies by a strip of the matrix's rows, or by all. `out` and a plain stack's values start with the strip."""
    tiling, heads, strip = work.tiling, stack.shape.count if work.tiles is None else 1, strip or range(stack.shape.rows)
    sweep, blocks = min(work.row_tiles, _SWEEP_TILES), ceil_div(len(strip), tiling.height)
    programs = padded(work.row_tiles, sweep) * blocks
    sums = programs * heads * tiling.height * tiling.tokens * stack.splits
    side_by_side = programs * heads * tiling.height <= BUSY_PROGRAMS * TILE and sums <= len(work.partials)
    grid = (programs, heads, stack.splits if side_by_side else 1)
    # Without a bias any floats will do for its address, and one kernel serves both cases.
    biasing = (work.partials, 0) if bias is None else (bias, 1)
    # Only the older instruction needs it, and Triton 3.6 cannot pipeline it for sm_100.
    opaque = step.launcher.generation not in (9, 10, 11)
    target = (out.view(torch.bfloat16), *strided(out)[1:], int(out.dtype == torch.bfloat16))
    rows = (work.count, work.count, 0) if work.tiles is None else (work.tiles, work.order, x.sharers)
    step.launch(
        matmul_kernels.matmul, grid, *stack.arguments(), strip.start // TILE, blocks, *strided(x.data), x.units,
        *target, stack.stored_inputs, *biasing, *rows, stack.split_tiles, sweep,
        work.partials, step.arrivals, **stack.constants(), HEIGHT=tiling.height, TOKENS=tiling.tokens,
        DEPTH=tiling.depth, STAGES=tiling.stages, SPLITS=tiling.can_split, num_warps=tiling.warps, OPAQUE=opaque,
        AWAITS=step.launcher.generation == 9 and not stack.is_direct, **gating(activation),
        ROW_BIASES=bias is not None and bias.ndim == 2,
    )  # fmt: skip
