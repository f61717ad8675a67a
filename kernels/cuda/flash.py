"""Runs prefill attention on flash-attn.

It reads only pages of 256 tokens, so it is given a copy of the KV that a prefill can see. For a decode row, that
copy would cost more than the attention, so those rows stay with our own kernel, and their steps stay in graphs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splitfire.errors import ConfigError
from splitfire.kernels.batch import RowSet
from splitfire.kernels.cuda.attention import LONE_ROWS, AttentionCall, PagedAttention
from splitfire.kernels.cuda.layout import SPAN_TOKENS, span_capacity
from splitfire.kernels.cuda.step import Step
from splitfire.kv.keys import BLOCK_TOKENS
from splitfire.kv.spec import Window

MAX_COPIED_BYTES = 256 << 20  # taken from what --gpu-memory-utilization leaves
_MAX_HEAD_DIM = 256
_WIDTH_UNIT = 8  # it would copy narrower heads again, to pad them


@dataclass(frozen=True)
class _Segment:
    """What flash-attn takes as one sequence: its last row is at the position of its last key."""

    rows: range
    keys: range


class FlashAttention:
    name = "flash-attn"

    def __init__(self) -> None:
        try:
            from flash_attn import flash_attn_varlen_func
        except ImportError as error:  # as when it was built for another PyTorch
            raise ConfigError(f"--attention-backend flash-attn cannot load flash-attn: {error}") from None
        self._varlen, self._paged = flash_attn_varlen_func, PagedAttention()

    def replayable(self, has_prefill: bool) -> bool:
        return not has_prefill

    def __call__(self, step: Step, call: AttentionCall) -> None:
        if step.surveying or not step.has_prefill or not (segments := _segments_to_take(call)):
            self._paged(step, call)
            return
        if sum(len(each.rows) for each in segments) < call.queries.row_set.count[0]:
            step.has_prefill = False
            self._paged(step, call)
            step.has_prefill = True
        self._attend(step, call, segments)

    def _attend(self, step: Step, call: AttentionCall, segments: list[_Segment]) -> None:
        row_set, width, window = call.queries.row_set, call.cache.shape.key_dim, call.window
        row_counts, key_counts = [len(each.rows) for each in segments], [len(each.keys) for each in segments]
        own_rows = np.concatenate([np.arange(each.rows.start, each.rows.stop) for each in segments])
        seen = np.concatenate([np.arange(each.keys.start, each.keys.stop) for each in segments])
        owners = np.repeat(row_set.sequences[[each.rows.start for each in segments]], key_counts)
        rows, positions, pages, slots, row_ends, key_ends = _uploaded(
            step,
            own_rows,
            row_set.positions[own_rows],
            row_set.page_tables[owners, seen // BLOCK_TOKENS],
            seen % BLOCK_TOKENS,
            np.cumsum([0, *row_counts]),
            np.cumsum([0, *key_counts]),
        )
        stored = call.cache.data[:, call.layer][pages, :, slots]  # [key, head, keys and then values]
        queries = call.queries.data[rows]
        if call.position_scales is not None:
            queries = queries * call.position_scales[positions][:, None, None]
        attended = self._varlen(
            queries.to(stored.dtype),
            stored[..., :width],
            stored[..., width:],
            row_ends,
            key_ends,
            max(row_counts),
            max(key_counts),
            softmax_scale=call.scale,
            causal=True,
            window_size=(window.tokens - 1, 0) if window and not window.chunked else (-1, -1),
        )
        call.out.data[rows] = attended.float()


def _segments_to_take(call: AttentionCall) -> list[_Segment]:
    """Returns the segments for flash-attn, or none if our kernel has to do the whole step."""
    shape, row_set, heads = call.cache.shape, call.queries.row_set, call.queries.data.shape[1]
    width, count = shape.key_dim, row_set.count[0]
    if shape.is_quantised or shape.values_in_keys or call.sinks is not None:
        return []
    if shape.value_dim != width or width > _MAX_HEAD_DIM or width % _WIDTH_UNIT:
        return []
    starts = np.flatnonzero(np.diff(row_set.sequences[:count], prepend=-1)).tolist()
    segments: list[_Segment] = []
    lone_spans = 0
    for start, stop in pairwise([*starts, int(count)]):
        if stop - start > LONE_ROWS:
            segments += _cut(row_set, range(start, stop), call.window)
        else:
            lone_spans += (stop - start) * (int(row_set.positions[stop - 1]) // SPAN_TOKENS + 1)
    # Our kernel treats the decode rows that find no room for their spans as prefill.
    room = span_capacity(row_set.capacity, row_set.page_tables.shape[1], heads, width)
    copied_bytes = sum(len(each.keys) for each in segments) * shape.heads * shape.stored_dim * 2
    return segments if lone_spans <= room and copied_bytes <= MAX_COPIED_BYTES else []


def _cut(row_set: RowSet, rows: range, window: Window | None) -> Iterator[_Segment]:
    """Cuts a sequence's rows at each chunk's start, and where positions skip, as those that need logits may."""
    positions = row_set.positions[rows.start : rows.stop]
    breaks = np.diff(positions) != 1
    if window and window.chunked:
        breaks |= positions[1:] % window.tokens == 0
    for start, stop in pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), len(rows)]):
        first = window.first_visible(int(positions[start])) if window else 0
        yield _Segment(rows[start:stop], range(first, int(positions[stop - 1]) + 1))


def _uploaded(step: Step, *arrays: NDArray[np.integer]) -> tuple[Tensor, ...]:
    """Uploads the arrays as int32, in one copy that does not block."""
    sizes = [len(array) for array in arrays]
    staging = step.launcher.staging(sum(sizes), torch.int32)
    staging.numpy()[:] = np.concatenate(arrays)
    return tuple(staging.to(step.launcher.device, non_blocking=True).split_with_sizes(sizes))
