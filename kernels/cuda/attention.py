"""Cuts a step's attention into tiles of prefill rows and spans of decode rows, and launches both."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splitfire.config import KvCacheDtype
from splitfire.kernels.batch import Integers, Rows, RowSet
from splitfire.kernels.cache import KvCache
from splitfire.kernels.cuda.jit import attention as kernels
from splitfire.kernels.cuda.launcher import Launcher
from splitfire.kernels.cuda.layout import SPAN_TOKENS, ceil_div, span_capacity
from splitfire.kernels.cuda.rowwise import block_for, paging
from splitfire.kernels.cuda.step import Step, identity, strided
from splitfire.kernels.cuda.tilings import ROOMY_BYTES, SCANT_BYTES, AttentionTiling
from splitfire.kv.keys import BLOCK_TOKENS
from splitfire.kv.spec import KvShape, Window

LONE_ROWS = 4  # a run of up to this many rows is too short to fill a GPU unless its spans run side by side
_SPAN_PROGRAMS = 4096
_MERGED_VALUES = 512
_SLIM_DIM, _NARROW_DIM, _WIDE_DIM = 64, 128, 256
_MAX_GRID_SIDE = 65535  # of every axis but the first
_NO_WINDOW = Window(1 << 30, False)

RunFilter = Callable[[RowSet], NDArray[np.bool_]]  # picks some of `runs_of`. Equal filters must compare equal


@dataclass(frozen=True)
class AttentionCall:
    cache: KvCache  # bf16 [page, layer, head, token, keys and then values], or as in jit/quantised_kv.py
    layer: int
    queries: Rows
    scale: float
    out: Rows
    window: Window | None
    position_scales: Tensor | None
    sinks: Tensor | None
    skipped: RunFilter | None = None  # the runs of prefill that are left to another kernel


class Attention(Protocol):
    name: str

    def replayable(self, has_prefill: bool) -> bool:
        """Says whether a graph may hold its launches, for steps with prefill or for those without."""

    def __call__(self, step: Step, call: AttentionCall) -> None: ...


class Widths(NamedTuple):
    """The sizes of a head, as the kernels take them. A key is a front and a back.

    Only MLA has a back: the part with RoPE, which follows a latent's values.
    """

    front: int
    front_block: int
    back: int
    back_block: int
    value_dim: int  # "value" would name something else in Triton 3.6
    value_block: int
    stored: int
    values_in_keys: bool
    unit: int  # the pool's elements from one head of a page to the next
    quantised: bool
    fp8: bool
    keys: int  # in a tile. Fewer wide ones fit in shared memory, which holds 8-bit ones as codes and again as bf16
    parks_queries: bool = False  # `wgmma` reads them from shared memory, and not from registers
    halved: bool = False  # each half of a program's warps takes half of the keys, and then half of the values' columns

    @classmethod
    def of(cls, shape: KvShape, launcher: Launcher) -> "Widths":
        front = shape.value_dim if shape.values_in_keys else shape.key_dim
        sizes = (front, shape.key_dim - front, shape.value_dim)
        front_block, back_block, value_block = map(block_for, sizes)
        stored = (shape.stored_dim, shape.values_in_keys, BLOCK_TOKENS * shape.token_bytes(1))
        kind = (shape.is_quantised, shape.dtype is KvCacheDtype.FP8)
        widest, keys = max(front, shape.value_dim), 64
        is_slim, halved = (launcher.generation == 9 and each for each in (widest <= _SLIM_DIM, widest > _WIDE_DIM))
        if is_slim:
            keys = 128
        elif widest > _NARROW_DIM and (shape.is_quantised or not shape.values_in_keys):
            keys = 16 if widest > _WIDE_DIM and shape.is_quantised and not (shape.values_in_keys or halved) else 32
        blocks = (front, front_block, sizes[1], back_block, shape.value_dim, value_block)
        parks_queries = is_slim or (launcher.generation == 9 and widest > _NARROW_DIM)
        return cls(*blocks, *stored, *kind, keys, parks_queries, halved)


def decode_tilings(launcher: Launcher, shape: KvShape) -> tuple[AttentionTiling, ...]:
    """Page numbers take half of the stages, so five keep two tiles of keys on their way.

    With three, more programs share a multiprocessor instead.
    """
    if Widths.of(shape, launcher).halved:
        return tuple(AttentionTiling(64, 8, stages) for stages in ((5, 3) if shape.is_quantised else (3, 2)))
    if _has_tall_tiles(launcher, shape):
        return AttentionTiling(64, 4, 5), AttentionTiling(64, 4, 3)
    return AttentionTiling(16, 4, 2), *[AttentionTiling(16, 4, 5)] * (launcher.shared_bytes >= ROOMY_BYTES)


def prefill_tilings(launcher: Launcher, shape: KvShape) -> tuple[AttentionTiling, ...]:
    small, widths = decode_tilings(launcher, shape)[0], Widths.of(shape, launcher)
    spills = shape.is_quantised and widths.value_dim > _WIDE_DIM  # registers, in a prefill tile of the usual size
    if widths.halved:
        return decode_tilings(launcher, shape)
    if spills or launcher.shared_bytes <= SCANT_BYTES:
        return (small,)
    # A turn that widens 128 keys is short of instructions, and long enough to load the next tile.
    stages = 3 if widths.quantised and widths.keys > 64 else small.stages
    return AttentionTiling(2 * small.lines, 8, stages), small


def _has_tall_tiles(launcher: Launcher, shape: KvShape) -> bool:
    """Says whether all tiles have at least 64 lines. Or else none has, so that all get the same instruction."""
    widths = Widths.of(shape, launcher)
    return max(widths.front, widths.value_dim) <= (_WIDE_DIM if launcher.generation == 9 else _NARROW_DIM)


class PagedAttention:
    name = "paged"

    def replayable(self, has_prefill: bool) -> bool:
        return True

    def __call__(self, step: Step, call: AttentionCall) -> None:
        shape, row_set, heads = call.cache.shape, call.queries.row_set, call.queries.data.shape[1]
        widths, group, window = Widths.of(shape, step.launcher), int(heads) // shape.heads, call.window or _NO_WINDOW
        prefill = step.choose("prefill", prefill_tilings(step.launcher, shape))
        decode = step.choose("decode", decode_tilings(step.launcher, shape))
        rows, (sequences, blocks) = step.bound(row_set), row_set.page_tables.shape
        capacity = span_capacity(row_set.capacity, blocks, heads, shape.value_dim)

        def most_tiles(rows: int) -> int:
            return rows * group // prefill.lines + min(rows, sequences)

        key = (identity(row_set.count), group, window, prefill.lines, capacity, call.skipped)
        sizes = (1 + 2 * most_tiles(row_set.capacity), 1 + 2 * capacity, 1 + 3 * min(row_set.capacity, capacity))
        common_spans = span_capacity(row_set.capacity, blocks, max(heads, step.most_heads), shape.value_dim)
        plan = partial(_plan, row_set, group, window, prefill.lines, common_spans, call.skipped)
        tiles, spans, lone = step.derived(key, sizes, plan)
        shared = (
            *strided(call.queries), *paging(step, call.cache, call.layer, call.queries),
            call.position_scales, float(call.scale), group, window.tokens, int(window.chunked),
        )  # fmt: skip
        if step.has_prefill:
            cut = {"LINES": prefill.lines, "num_warps": prefill.warps, "num_stages": prefill.stages}
            folds = ceil_div(most_tiles(rows), _MAX_GRID_SIDE)
            folded = (shape.heads, ceil_div(most_tiles(rows), folds), folds)
            step.launch(kernels.attend_prefill, folded, *shared, tiles, call.sinks, *strided(call.out), W=widths, **cut)

        sums = [step.scratch(torch.float32, capacity, heads, width) for width in (shape.value_dim, 2)]
        parts = shape.heads * ceil_div(group, decode.lines)
        grid = (parts, min(span_capacity(rows, blocks, heads, shape.value_dim), ceil_div(_SPAN_PROGRAMS, parts)))
        cut = {"LINES": decode.lines, "num_warps": decode.warps, "num_stages": decode.stages}
        step.launch(kernels.attend_spans, grid, *shared, spans, heads, *sums, W=widths, **cut)
        lines = max(1, _MERGED_VALUES // widths.value_block)
        grid = (min(rows, LONE_ROWS * sequences), ceil_div(heads, lines))
        step.launch(
            kernels.merge_spans, grid, lone, heads, *sums, call.sinks, *strided(call.out), W=widths, LINES=lines
        )


def _plan(
    row_set: RowSet,
    group: int,
    window: Window,
    tile_lines: int,
    common_spans: int,
    skipped: RunFilter | None,
    tiles: Integers,
    spans: Integers,
    lone: Integers,
) -> bool:
    """Fills the lists that the kernels describe, and says whether this rank or a peer may have tiles.

    That answer chooses the graph, and NCCL needs all ranks to replay graphs that were captured together.
    """
    starts, lengths = runs_of(row_set)
    positions = row_set.positions[: row_set.count[0]]
    first_spans = first_visible(positions, window) // SPAN_TOKENS
    span_counts = positions // SPAN_TOKENS + 1 - first_spans
    short = lengths <= LONE_ROWS
    # The runs whose spans find no room are treated as prefill.
    short &= np.cumsum(span_counts * np.repeat(short, lengths))[starts + lengths - 1] <= len(spans) // 2

    rows = np.flatnonzero(np.repeat(short, lengths))
    owners, places = spread(span_counts[rows])
    ends = np.cumsum(span_counts[rows])
    write_list(spans, rows[owners], first_spans[rows][owners] + places)
    write_list(lone, rows, ends - span_counts[rows], ends)

    tiled = ~short & ~skipped(row_set) if skipped else ~short
    first_lines, line_counts = starts[tiled] * group, lengths[tiled] * group
    owners, places = spread(-(-line_counts // tile_lines))
    # A prefill's last tiles take longest, so they go first.
    write_list(tiles, (first_lines[owners] + places * tile_lines)[::-1], (first_lines + line_counts)[owners][::-1])
    return bool(len(owners) or spans[0] > common_spans)


def first_visible(positions: Integers, window: Window) -> Integers:
    return positions - positions % window.tokens if window.chunked else np.maximum(positions - window.tokens + 1, 0)


def runs_of(row_set: RowSet) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Returns the first row and the length of each sequence's run of rows."""
    count = row_set.count[0]
    starts = np.flatnonzero(np.diff(row_set.sequences[:count], prepend=-1))
    return starts, np.diff(starts, append=count)


def spread(counts: NDArray[np.integer]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Returns, for each of the `counts.sum()` items, the index of its count and its place within that count."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


def write_list(target: Integers, *columns: NDArray[np.integer]) -> None:
    """Writes a list as the kernels read it: a count, and then each item's numbers."""
    target[0] = count = len(columns[0])
    for index, column in enumerate(columns):
        target[1 + index : 1 + count * len(columns) : len(columns)] = column
