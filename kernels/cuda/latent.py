"""Launches MLA's prefill in the unabsorbed form, which takes under a third of the arithmetic for each query and key."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from splitfire.kernels.batch import Integers, RowSet
from splitfire.kernels.cuda import matmul
from splitfire.kernels.cuda.attention import AttentionCall, PagedAttention, Widths, runs_of, spread, write_list
from splitfire.kernels.cuda.encoding import Format
from splitfire.kernels.cuda.jit import latent as kernels
from splitfire.kernels.cuda.layout import PARTIAL_VALUES, padded, span_capacity
from splitfire.kernels.cuda.rowwise import block_for, paging
from splitfire.kernels.cuda.stack import Stack
from splitfire.kernels.cuda.step import Step, identity, strided
from splitfire.kernels.cuda.tilings import ROOMY_BYTES, AttentionTiling
from splitfire.kernels.latent import LatentCall
from splitfire.kernels.shapes import SILU

LONG_ROWS = 256  # in a run. At DeepSeek's sizes, 171 repay the arithmetic of expanding their context
GRAPH_ROUNDS = 2  # for Kimi, as far as the context at which a step leaves its graph
_BLOCK_SLOTS = 128
_MOST_DIM = 128
_ALIGNMENT_BYTES = 1024  # of all its pieces of scratch memory together


@dataclass(frozen=True)
class LongRuns:
    """Picks the runs to take unabsorbed. A graph holds few rounds, so a step that it replays takes only what fits."""

    step: Step
    slots: int  # in a round

    def __call__(self, row_set: RowSet) -> NDArray[np.bool_]:
        starts, lengths = runs_of(row_set)
        picked: NDArray[np.bool_] = lengths >= LONG_ROWS
        if self.step.in_graph:
            taken = picked * _whole_blocks(row_set.positions[starts + lengths - 1] + 1)
            picked &= np.cumsum(taken) <= GRAPH_ROUNDS * self.slots
        return picked

    def listed(self, row_set: RowSet) -> tuple[NDArray[np.integer], ...]:
        """Returns the first row, the length and the context's length of each."""
        picked = self(row_set)
        starts, lengths = (each[picked] for each in runs_of(row_set))
        return starts, lengths, row_set.positions[starts + lengths - 1] + 1


def absorbed(call: LatentCall) -> AttentionCall:
    return AttentionCall(call.cache, call.layer, call.latent_queries, call.scale, call.attended, None, None, None)


def attend(step: Step, call: LatentCall, unabsorbed: bool) -> None:
    """Computes the call. Long runs come last, since their `out` overlaps what the others read."""
    slots = round_slots(call, step.most_heads) if unabsorbed else 0
    PagedAttention()(step, replace(absorbed(call), skipped=LongRuns(step, slots) if slots else None))
    step.begin_operation()
    matmul.linear(step, call.attended, call.head_values.data, call.out, None, SILU)
    if slots:
        step.begin_operation()
        _attend_long_runs(step, call, LongRuns(step, slots))


def round_slots(call: LatentCall, most_heads: int = 0) -> int:
    """Returns how many positions a round expands, or 0 if the call must stay absorbed.

    It fits in the scratch memory that the absorbed form's spans, or any matmul, take anyway.
    """
    row_set, widths, rank = call.queries.row_set, _widths(call), call.cache.shape.value_dim
    stacks: tuple[Stack, ...] = (call.head_keys.data, call.head_values.data)
    widens = all(each.is_plain_bf16 or (each.format is not Format.PLAIN and each.factors is None) for each in stacks)
    if not widens or row_set.capacity < LONG_ROWS or max(widths.front, widths.back, widths.value_dim) > _MOST_DIM:
        return 0
    heads = max(int(call.queries.data.shape[1]), most_heads)
    spans = span_capacity(row_set.capacity, row_set.page_tables.shape[1], heads, rank)
    head_bytes = max(4 * spans * (rank + 2), (4 * PARTIAL_VALUES - _ALIGNMENT_BYTES) // heads)
    head_bytes -= 2 * padded(rank) * (padded(widths.front) + padded(widths.value_dim)) + 8 * row_set.capacity
    return max(head_bytes // (2 * widths.stored * _BLOCK_SLOTS), 0) * _BLOCK_SLOTS


def _attend_long_runs(step: Step, call: LatentCall, long_runs: LongRuns) -> None:
    row_set, heads, widths = call.queries.row_set, call.queries.data.shape[1], _widths(call)
    is_roomy, slots = step.launcher.shared_bytes >= ROOMY_BYTES, long_runs.slots
    tiling = AttentionTiling(128, 8, 3) if is_roomy else AttentionTiling(64, 4, 2)

    def most_tiles(rows: int) -> int:
        return rows // tiling.lines + rows // LONG_ROWS

    sizes = (1 + 3 * (row_set.capacity // LONG_ROWS), 1 + 3 * most_tiles(row_set.capacity))
    plan = partial(_plan, row_set, long_runs, tiling.lines)
    runs, tiles = step.derived((identity(row_set.count), long_runs), sizes, plan)
    rows = step.bound(row_set)
    if not step.has_prefill or rows < LONG_ROWS:
        return
    stacks: tuple[Stack, ...] = (call.head_keys.data, call.head_values.data)
    weights = [(each if each.is_plain_bf16 else matmul.unpacked(step, each)).parts[0] for each in stacks]
    expanded = step.scratch(torch.bfloat16, heads, slots, widths.stored)
    masses = step.scratch(torch.float32, rows, heads, 2)
    *pages, positions, _ = paging(step, call.cache, call.layer, call.latent_queries)
    latent = Widths.of(call.cache.shape, step.launcher)
    # With 8 warps, the code for an 8-bit cache would load over what half of them still read, and Ampere's would spill.
    block = _BLOCK_SLOTS // 2 if latent.quantised or step.launcher.generation < 9 else _BLOCK_SLOTS
    needed = GRAPH_ROUNDS * slots if step.in_graph else int(_whole_blocks(long_runs.listed(row_set)[2]).sum())
    for first_slot in range(0, needed, slots):
        step.launch(
            kernels.expand_latents, (heads, slots // block), *pages, runs, first_slot, *weights,
            expanded, expanded.stride(0), LATENT=latent, W=widths, SLOTS=block,
            AWAITS=step.launcher.generation == 9 and latent.quantised, num_warps=block // 16, num_stages=tiling.stages,
        )  # fmt: skip
        step.launch(
            kernels.attend_expanded, (heads, most_tiles(rows)), *strided(call.queries), expanded, expanded.stride(0),
            first_slot, slots, positions, float(call.scale), tiles, masses, *strided(call.out),
            W=widths, LINES=tiling.lines, num_warps=tiling.warps, num_stages=tiling.stages,
        )  # fmt: skip


def _widths(call: LatentCall) -> Widths:
    """Returns those of an expanded head."""
    shape = call.cache.shape
    sizes = (call.head_keys.shape.inputs, shape.key_dim - shape.value_dim, call.head_values.shape.outputs)
    front, back, value = sizes
    blocks = (front, block_for(front), back, block_for(back), value, block_for(value))
    return Widths(*blocks, sum(sizes), values_in_keys=False, unit=0, quantised=False, fp8=False, keys=64)


def _whole_blocks(contexts: NDArray[np.integer]) -> NDArray[np.integer]:
    return np.asarray(contexts + -contexts % _BLOCK_SLOTS)


def _plan(row_set: RowSet, long_runs: LongRuns, tile_rows: int, runs: Integers, tiles: Integers) -> bool:
    """Fills the lists that the kernels describe."""
    starts, lengths, contexts = long_runs.listed(row_set)
    taken = _whole_blocks(contexts)
    first_slots = np.cumsum(taken) - taken
    write_list(runs, row_set.sequences[starts], first_slots, contexts)
    owners, places = spread(-(-lengths // tile_rows))
    columns = (starts[owners] + places * tile_rows, (starts + lengths)[owners], first_slots[owners])
    write_list(tiles, *(column[::-1] for column in columns))  # the last tiles take longest
    return bool(len(starts))
