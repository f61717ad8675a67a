# mypy: ignore-errors
"""Paged attention. A line is one head of one row; the lines of a tile share a sequence and a KV head.

Each span of positions is summed by itself, a tile of keys at a time, and the spans are merged in order. A prefill's
lines go through their spans one after another. For a lone row, the spans run side by side and a second kernel merges
them. Both use `_fold` and `_merge`, in which keys that a line cannot see change nothing, so the bits are the same.

The loops of wide heads hoist nothing: the addresses of their dozens of `wgmma`s would spill registers.
"""

import triton
import triton.language as tl

from splitfire.kernels.cuda.jit.numbers import INTERPRETED, LOG2_E, dot, narrow
from splitfire.kernels.cuda.jit.quantised_kv import code_unit, scales_at, widen_codes
from splitfire.kernels.cuda.jit.rowwise import PAGE_TOKENS
from splitfire.kernels.cuda.layout import SPAN_TOKENS

SPAN = tl.constexpr(SPAN_TOKENS)
NO_PEAK = tl.constexpr(-1e30)  # finite, so that the difference of two is 0
_JOIN = tl.constexpr("bar.sync 0;" + "".join(f" mov.b32 ${index}, ${index + 8};" for index in range(8)))
_JOIN_OPERANDS = tl.constexpr(",".join(["=f"] * 8 + ["f"] * 8))


@triton.jit
def _first_visible(position, window, chunked):
    return tl.where(chunked != 0, position - position % window, tl.maximum(position - window + 1, 0))


@triton.jit
def _columns(at, live, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)[None, :]
    if WIDTH == BLOCK:
        return tl.load(at[:, None] + column, live[:, None], 0.0)
    else:
        return tl.load(at[:, None] + column, live[:, None] & (column < WIDTH), 0.0)


@triton.jit
def _cached(at, live, WIDTH: tl.constexpr, BLOCK: tl.constexpr, W: tl.constexpr):
    """Returns part of each position's KV in bf16, finite even where not live. An 8-bit cache's is not yet scaled."""
    if W.quantised:  # any code will do, and a mask costs instructions
        return widen_codes(_columns(at, tl.full(live.shape, True, tl.int1), WIDTH, BLOCK), W.fp8)
    else:
        return _columns(at, live, WIDTH, BLOCK)


@triton.jit
def _tile_pages(table, start, seen, KEYS: tl.constexpr):
    """Returns the pages of the tile at `start`, as a column, and its first slot. Page 0 stands in for one not `seen`.

    A thread takes many keys of a page, and so works out its address only once.
    """
    index = tl.arange(0, (KEYS + PAGE_TOKENS - 1) // PAGE_TOKENS)[:, None]
    at, first = table + (tl.cast(start, tl.uint32) // PAGE_TOKENS).to(tl.int32) + index, start + index * PAGE_TOKENS
    if KEYS > PAGE_TOKENS:
        return tl.load(at, (first + PAGE_TOKENS > seen[0]) & (first <= seen[1]), 0), 0
    else:
        return tl.load(at), (PAGE_TOKENS - KEYS) & start


@triton.jit
def _unit_at(pool, page, page_stride):
    return pool + page.to(tl.uint32).to(tl.int64) * page_stride.to(tl.uint32).to(tl.int64)


@triton.jit
def _queries(at, live, positions, position_scales, scale, W: tl.constexpr):
    """Returns the lines' two parts in bf16, and the factors that turn their scores into powers of two."""
    front = narrow(_columns(at, live, W.front, W.front_block))
    back = narrow(_columns(at + W.front, live, W.back, W.back_block)) if W.back else front
    factors = tl.full(positions.shape, LOG2_E, tl.float32) * scale * code_unit(W.quantised, W.fp8)
    if position_scales is not None:
        factors *= tl.load(position_scales + positions)
    return front, back, factors


@triton.jit
def _spent(queries, W: tl.constexpr):
    """Returns what a loop of one turn leaves in place of its queries.

    Triton keeps a factor in shared memory only if it was just loaded or if a loop carries it, so that loop parks them.
    """
    return narrow(tl.full(queries.shape, 0, tl.float32)) if W.parks_queries else queries


@triton.jit
def _joined(scores, W: tl.constexpr):
    """Returns the same scores, once both halves of a program have theirs, and so have finished reading shared memory.

    Triton would not pipeline a loop with one of its own barriers.
    """
    if W.halved and not INTERPRETED:
        return tl.inline_asm_elementwise(_JOIN, _JOIN_OPERANDS, [scores], tl.float32, is_pure=False, pack=8)
    else:
        return scores


@triton.jit
def _empty(LINES: tl.constexpr, BLOCK: tl.constexpr):
    """Returns an empty online softmax: the peak score, the sum of the weights, and the weighted sum of the values."""
    return (
        tl.full((LINES,), NO_PEAK, tl.float32),
        tl.full((LINES,), 0, tl.float32),
        tl.full((LINES, BLOCK), 0, tl.float32),
    )


@triton.jit
def _fold(peak, mass, total, lines, pages, start, seen, shared, W: tl.constexpr):
    """Takes in the keys from `start`. Some line sees each position in `seen`, and all see those in `shared`."""
    front, back, factors, firsts, positions = lines
    pool, page_stride, table = pages
    KEYS: tl.constexpr = W.keys
    position = start + tl.arange(0, KEYS)
    live = (position >= seen[0]) & (position <= seen[1])  # any other slot may hold NaN
    if table is None:  # the positions lie one after another
        at = pool + position * W.stored
    else:
        page, first_slot = _tile_pages(table, start, seen, KEYS)
        RUN: tl.constexpr = KEYS // page.shape[0]
        own_page = tl.reshape(tl.broadcast_to(page, (page.shape[0], RUN)), (KEYS,))
        at = _unit_at(pool, own_page, page_stride) + (first_slot + tl.arange(0, KEYS) % RUN) * W.stored
    keys, zeros = _cached(at, live, W.front, W.front_block, W), tl.full((front.shape[0], KEYS), 0, tl.float32)
    scores = _joined(dot(front, tl.trans(keys), zeros), W)
    if W.quantised:
        scales = scales_at(_unit_at(pool, page, page_stride), first_slot, W.stored) + tl.arange(0, 2 * RUN)[None, :]
        first_scales, second_scales = tl.split(tl.reshape(tl.load(scales), (1, KEYS, 2)))
        scores, value_scales = scores * first_scales, first_scales if W.values_in_keys else second_scales
    if W.back:
        rest = tl.trans(_cached(at + W.front, live, W.back, W.back_block, W))
        if W.quantised:
            scores = tl.fma(_joined(dot(back, rest, zeros), W), second_scales, scores)
        elif W.halved:  # if one dot led into the other, both halves would compute all of the first
            scores += _joined(dot(back, rest, zeros), W)
        else:
            scores = dot(back, rest, scores)
    values = keys if W.values_in_keys else _cached(at + W.front + W.back, live, W.value_dim, W.value_block, W)
    if (start < shared[0]) | (start + KEYS - 1 > shared[1]):
        behind = (positions - start)[:, None] - tl.arange(0, KEYS)[None, :]  # a later key wraps around
        scores = tl.where(behind.to(tl.uint32) <= (positions - firsts).to(tl.uint32)[:, None], scores, float("-inf"))
        if W.quantised:  # a weight of 0 must stay 0
            value_scales = tl.where(tl.abs(value_scales) < float("inf"), value_scales, 0.0)
    new_peak = tl.maximum(peak, tl.max(scores, 1) * factors)
    weights, decay = tl.exp2(tl.fma(scores, factors[:, None], -new_peak[:, None])), tl.exp2(peak - new_peak)
    # The order of a sum of floats would follow the tile's shape. These bits count a weight in units of 2^-22.
    units = tl.sum((weights + 2).to(tl.int32, bitcast=True), 1)  # KEYS times the bits of 2.0 wrap around to 0
    mass = tl.fma(mass, decay, units.to(tl.float32) * 2.0**-22)
    if W.quantised:
        weights *= value_scales
    return new_peak, mass, dot(narrow(weights), values, total * decay[:, None])


@triton.jit
def _merge(peak, mass, total, span_peak, span_mass, span_total):
    new_peak = tl.maximum(peak, span_peak)
    old, new = tl.exp2(peak - new_peak), tl.exp2(span_peak - new_peak)
    return new_peak, mass * old + span_mass * new, total * old[:, None] + span_total * new[:, None]


@triton.jit
def _normalised(peak, mass, total, sinks, head, live, W: tl.constexpr):
    if sinks is not None:
        mass += tl.exp2(tl.load(sinks + head, live, 0.0) * LOG2_E - peak)
    return total * (code_unit(W.quantised, W.fp8) / mass)[:, None]


@triton.jit
def _store(at, live, values, W: tl.constexpr):
    column = tl.arange(0, W.value_block)[None, :]
    tl.store(at[:, None] + column, values, live[:, None] & (column < W.value_dim))


@triton.jit(do_not_specialize=["blocks", "group", "window", "chunked"])
def attend_prefill(
    queries, query_row, query_head, pool, page_stride, table, blocks, positions, sequences, position_scales, scale,
    group, window, chunked, tiles, sinks, out, out_row, out_head,
    W: tl.constexpr, LINES: tl.constexpr,
):  # fmt: skip
    """Attends with tiles of prefill lines.

    The grid is KV heads, then tiles on two axes. `tiles` is a count, then each's first line and its run's end.
    """
    kv_head, tile = tl.program_id(0), tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
    if tile >= tl.load(tiles):
        return
    first_line, end_line = tl.load(tiles + 1 + 2 * tile), tl.load(tiles + 2 + 2 * tile)
    live = first_line + tl.arange(0, LINES) < end_line
    line = tl.minimum(first_line + tl.arange(0, LINES), end_line - 1)
    row, head = (line // group).to(tl.int64), kv_head * group + line % group
    own = tl.load(positions + row)
    lowest = tl.load(positions + first_line // group)
    highest = tl.load(positions + (tl.minimum(first_line + LINES, end_line) - 1) // group)
    seen, shared = (
        (_first_visible(lowest, window, chunked), highest),
        (_first_visible(highest, window, chunked), lowest),
    )
    front, back, factors = _queries(queries + row * query_row + head * query_head, live, own, position_scales, scale, W)
    own_table = table + tl.load(sequences + first_line // group) * blocks
    pages = (pool + kv_head * W.unit, page_stride, own_table)

    for _ in range(tl.minimum(end_line, 1)):  # see `_spent`
        lines = (front, back, factors, _first_visible(own, window, chunked), own)
        peak, mass, total = _empty(LINES, W.value_block)
        for span in range(seen[0] // SPAN, highest // SPAN + 1):
            span_peak, span_mass, span_total = _empty(LINES, W.value_block)
            first = tl.maximum(span * SPAN, seen[0]) // W.keys
            end = tl.minimum(span * SPAN + SPAN - 1, highest) // W.keys + 1
            for index in tl.range(first, end, disable_licm=W.halved):
                span_peak, span_mass, span_total = _fold(
                    span_peak, span_mass, span_total, lines, pages, index * W.keys, seen, shared, W
                )
            peak, mass, total = _merge(peak, mass, total, span_peak, span_mass, span_total)
        _store(out + row * out_row + head * out_head, live, _normalised(peak, mass, total, sinks, head, live, W), W)
        front, back = _spent(front, W), _spent(back, W)


@triton.jit(do_not_specialize=["blocks", "group", "window", "chunked", "heads"])
def attend_spans(
    queries, query_row, query_head, pool, page_stride, table, blocks, positions, sequences, position_scales, scale,
    group, window, chunked, spans, heads, totals, masses,
    W: tl.constexpr, LINES: tl.constexpr,
):  # fmt: skip
    """Attends with decode rows, to one span of positions at a time (split-KV).

    `spans` is a count, then a row and a span for each. The grid's second axis takes turns at them.
    """
    parts = (group + LINES - 1) // LINES
    kv_head, member = tl.program_id(0) // parts, tl.program_id(0) % parts * LINES + tl.arange(0, LINES)
    live, head = member < group, kv_head * group + member
    for item in range(tl.program_id(1), tl.load(spans), tl.num_programs(1)):
        row, span = tl.load(spans + 1 + 2 * item).to(tl.int64), tl.load(spans + 2 + 2 * item)
        position = tl.load(positions + row)
        seen = (_first_visible(position, window, chunked), position)
        own = position + member * 0
        at = queries + row * query_row + head * query_head
        front, back, factors = _queries(at, live, own, position_scales, scale, W)
        pages = (pool + kv_head * W.unit, page_stride, table + tl.load(sequences + row) * blocks)

        for _ in range(tl.minimum(heads, 1)):  # see `_spent`
            lines = (front, back, factors, seen[0] + member * 0, own)
            peak, mass, total = _empty(LINES, W.value_block)
            first = tl.maximum(span * SPAN, seen[0]) // W.keys
            end = tl.minimum(span * SPAN + SPAN - 1, position) // W.keys + 1
            for index in tl.range(first, end, disable_licm=W.halved):
                peak, mass, total = _fold(peak, mass, total, lines, pages, index * W.keys, seen, seen, W)
            slot = item * heads + head
            _store(totals + slot * W.value_dim, live, total, W)
            tl.store(masses + 2 * slot, peak, live)
            tl.store(masses + 2 * slot + 1, mass, live)
            front, back = _spent(front, W), _spent(back, W)


@triton.jit(do_not_specialize=["heads"])
def merge_spans(rows, heads, totals, masses, sinks, out, out_row, out_head, W: tl.constexpr, LINES: tl.constexpr):
    """Merges each row's spans in order. `rows` is a count, then for each the row, and its first and end span."""
    index = tl.program_id(0)
    if index >= tl.load(rows):
        return
    head = tl.program_id(1) * LINES + tl.arange(0, LINES)
    live = head < heads
    peak, mass, total = _empty(LINES, W.value_block)
    for item in tl.range(tl.load(rows + 2 + 3 * index), tl.load(rows + 3 + 3 * index), num_stages=6):
        slot = item * heads + head
        span_peak, span_mass = tl.load(masses + 2 * slot, live, 0.0), tl.load(masses + 2 * slot + 1, live, 1.0)
        span_total = _columns(totals + slot * W.value_dim, live, W.value_dim, W.value_block)
        peak, mass, total = _merge(peak, mass, total, span_peak, span_mass, span_total)
    row = tl.load(rows + 1 + 3 * index).to(tl.int64)
    _store(out + row * out_row + head * out_head, live, _normalised(peak, mass, total, sinks, head, live, W), W)
