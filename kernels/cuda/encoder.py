"""Launches the encoders' operations."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from splitfire.kernels.batch import Integers, Rows, RowSet
from splitfire.kernels.cuda.encoding import Format
from splitfire.kernels.cuda.jit import encoder as kernels
from splitfire.kernels.cuda.layout import BUSY_PROGRAMS, ceil_div
from splitfire.kernels.cuda.rowwise import block_for, cut_lines
from splitfire.kernels.cuda.step import Step, identity, strided
from splitfire.kernels.encoder import Dense, LayerNorm, Nonlinearity, SegmentAttention, check_widths, segment_runs

if TYPE_CHECKING:
    from splitfire.kernels.cuda.backend import TritonKernels

_TILE_QUERIES = 64
_POOLED_ROWS, _POOLED_COLUMNS = 16, 128  # that a program takes at once


class DenseChains:
    """Builds `Kernels.dense` from the decoder's matmul, and holds what lies between its layers.

    That matmul rounds its inputs to bf16. Where the weights are wider, it runs again on what the rounding lost.
    """

    def __init__(self, backend: "TritonKernels", run: Callable[..., None]) -> None:
        self._backend, self._run = backend, run
        self._buffers: dict[tuple[str, int, int], Tensor] = {}  # all layers of one size share them
        self._scratch_pool: list[Tensor] = []  # for all stages, since an encoder has two for each layer

    def __call__(self, x: Rows, layers: Sequence[Dense], out: Rows, norm: LayerNorm | None, adds: bool) -> None:
        check_widths(x, layers, out)
        held = partial(self._held, x.row_set)
        self._run(self._share_scratch)
        if norm:
            self._backend.layer_norm(x, norm, normed := held("inputs", x.data.shape[2]))
            x = normed
        for index, layer in enumerate(layers):
            shape, is_last, rest = layer.matrix.shape, index == len(layers) - 1, None
            if layer.matrix.data.format is Format.PLAIN and not layer.matrix.data.is_plain_bf16:
                self._run(_remainder, x, lost := held("lost", shape.inputs))
                self._backend.linear(lost, layer.matrix, rest := held("rest", shape.outputs))
            is_plain = is_last and not (rest or adds) and layer.activation == "none"
            if is_plain and out.data.untyped_storage() is not x.data.untyped_storage():
                self._backend.linear(x, layer.matrix, out, layer.bias)
                return
            self._backend.linear(x, layer.matrix, sums := held("sums", shape.outputs), layer.bias)
            x = out if is_last else held("inputs", shape.outputs)
            self._run(_finish, sums, rest, layer.activation, x, adds and is_last)

    def _share_scratch(self, step: Step) -> None:
        step.scratch_pool = self._scratch_pool

    def _held(self, row_set: RowSet, name: str, width: int) -> Rows:
        if (key := (name, row_set.capacity, width)) not in self._buffers:
            self._buffers[key] = self._backend.zeros(row_set.capacity, width)
        return Rows(self._buffers[key], row_set)


def gather(step: Step, table: Tensor, indices: Integers, out: Rows, adds: bool, weights: Rows | None) -> None:
    _, heads, width = out.data.shape
    grid, cut = cut_lines(step.bound(out.row_set) * heads, width, splits_lines=True)
    cut["num_warps"] = 8  # with fewer, the loads of 16 taps spill registers
    rows = (*strided(table)[:2], step.ints(indices.reshape(-1)), *strided(weights), *strided(out))
    sizes = (width, heads, step.count(out.row_set))
    step.launch(kernels.gather_rows, grid, *rows, *sizes, TAPS=indices.shape[2], ADDS=adds, **cut)


def layer_norm(step: Step, x: Rows, norm: LayerNorm, out: Rows) -> None:
    _, heads, width = x.data.shape
    grid, cut = cut_lines(step.bound(x.row_set) * heads, width)
    arguments = (*strided(x), *strided(out), norm.weight, norm.bias, float(norm.eps))
    step.launch(kernels.layer_norm, grid, *arguments, width, heads, step.count(x.row_set), **cut)


def pool(step: Step, x: Tensor, bounds: Integers, out: Rows, maximum: bool) -> None:
    width = out.data.shape[2]
    step.launch(
        kernels.pool_rows, (step.bound(out.row_set), ceil_div(width, _POOLED_COLUMNS)),
        *strided(x)[:2], step.ints(bounds.reshape(-1)), *strided(out)[:2], width, step.count(out.row_set),
        MAXIMUM=maximum, ROWS=_POOLED_ROWS, BLOCK=_POOLED_COLUMNS,
    )  # fmt: skip


def attend_segments(step: Step, call: SegmentAttention) -> None:
    row_set, (_, heads, head_dim) = call.queries.row_set, call.queries.data.shape
    rows, block = step.bound(row_set), block_for(head_dim)
    key = ("segments", identity(row_set.count), identity(call.bounds))
    (tiles,) = step.derived(key, [1 + 4 * row_set.capacity], partial(_list_tiles, row_set, call.bounds))
    operands = [strided(each) for each in (call.queries, call.keys, call.values, call.out)]
    # Short segments have a tile each. Past this many, programs take several.
    programs = min(rows, ceil_div(rows, _TILE_QUERIES) + BUSY_PROGRAMS)
    step.launch(
        kernels.segment_attention, (heads, programs), *(part for each in operands for part in each[:2]), tiles,
        float(call.scale), HEADS=tuple(each[2] for each in operands), DIM=head_dim, BLOCK=block, LINES=_TILE_QUERIES,
        KEYS=64 if block <= 64 and not call.exact else 32, EXACT=call.exact, AWAITS=step.launcher.generation == 9,
        num_stages=2,
    )  # fmt: skip


def _list_tiles(row_set: RowSet, bounds: Integers, listed: Integers) -> None:
    runs = segment_runs(bounds[: row_set.count[0]])
    tiles = [(first, run.stop, *bounds[first]) for run in runs for first in run[::_TILE_QUERIES]]
    listed[0], listed[1 : 1 + 4 * len(tiles)] = len(tiles), np.ravel(tiles)


def _remainder(step: Step, x: Rows, out: Rows) -> None:
    width = x.data.shape[2]
    grid, cut = cut_lines(step.bound(x.row_set), width, splits_lines=True)
    step.launch(kernels.remainder, grid, *strided(x)[:2], *strided(out)[:2], width, step.count(x.row_set), **cut)


def _finish(step: Step, sums: Rows, rest: Rows | None, activation: Nonlinearity, out: Rows, adds: bool) -> None:
    width = out.data.shape[2]
    grid, cut = cut_lines(step.bound(out.row_set), width, splits_lines=True)
    rows = (sums.data, strided(rest)[0], sums.data.stride(0), *strided(out)[:2])
    step.launch(
        kernels.finish_dense, grid, *rows, width, step.count(out.row_set), ACTIVATION=activation, ADDS=adds, **cut
    )
