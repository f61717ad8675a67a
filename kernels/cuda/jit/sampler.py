# mypy: ignore-errors
"""Picks one token from each row of logits, without sorting them."""

import triton
import triton.language as tl

from splitfire.kernels.cuda.jit.numbers import LOG2_E
from splitfire.kernels.sampler import MAX_TOP_LOGPROBS, SAMPLED_TOKEN, SAMPLING_ROW

MAX_TOP = tl.constexpr(MAX_TOP_LOGPROBS)
ROW_WORDS = tl.constexpr(SAMPLING_ROW.itemsize // 4)
RESULT_WORDS = tl.constexpr(SAMPLED_TOKEN.itemsize // 4)
LARGEST = tl.constexpr(3.4028234663852886e38)
ONE_BITS = tl.constexpr(0x3F800000)


@triton.jit
def _best_after(logits, size, ceiling, ceiling_token, BLOCK: tl.constexpr):
    """Returns the logit and the token that rank next below these, and whether all logits are finite."""
    lane = tl.arange(0, BLOCK)
    best, tokens = tl.full((BLOCK,), float("-inf"), tl.float32), lane * 0
    faults = lane * 0
    for start in range(0, size, BLOCK):
        token = start + lane
        values = tl.load(logits + token, token < size, 0.0)
        faults |= tl.where(tl.abs(values) <= LARGEST, 0, 1)
        wins = (token < size) & (values > best) & ((values < ceiling) | ((values == ceiling) & (token > ceiling_token)))
        best, tokens = tl.where(wins, values, best), tl.where(wins, token, tokens)
    peak = tl.max(best, 0)
    return peak, tl.min(tl.where(best == peak, tokens, size), 0), tl.max(faults, 0) == 0


@triton.jit
def _weights(row, start, BLOCK: tl.constexpr):
    """Returns a block of unnormalised probabilities, of which the largest is 1."""
    logits, size, peak, factor = row
    token = start + tl.arange(0, BLOCK)
    return tl.exp2((tl.load(logits + token, token < size, float("-inf")) - peak) * factor)


@triton.jit
def _mass(row, floor, BLOCK: tl.constexpr):
    total = tl.full((), 0, tl.float64)
    for start in range(0, row[1], BLOCK):
        weights = _weights(row, start, BLOCK)
        total += tl.sum(tl.where(weights >= floor, weights, 0.0), 0).to(tl.float64)
    return total


@triton.jit
def _highest_floor(row, floor, wanted, COUNTS: tl.constexpr, BLOCK: tl.constexpr):
    """Returns the highest threshold that keeps `wanted` tokens or mass.

    Positive floats order as their bits do, and each pass leaves a quarter of the range.
    """
    low, high = floor.to(tl.int32, bitcast=True), tl.full((), ONE_BITS + 1, tl.int32)
    while high - low > 1:
        step = (high - low + 3) // 4
        first = tl.full((BLOCK,), 0, tl.float32)
        second, third = first, first
        for start in range(0, row[1], BLOCK):
            weights = _weights(row, start, BLOCK)
            above, worth = weights.to(tl.int32, bitcast=True) - low, 1.0 if COUNTS else weights
            first += tl.where(above >= step, worth, 0.0)
            second += tl.where(above >= 2 * step, worth, 0.0)
            third += tl.where(above >= 3 * step, worth, 0.0)
        passed = (tl.sum(first, 0) >= wanted).to(tl.int32) + (tl.sum(second, 0) >= wanted).to(tl.int32)
        low += step * (passed + (tl.sum(third, 0) >= wanted).to(tl.int32))
        high = tl.minimum(low + step, high)
    return low.to(tl.float32, bitcast=True)


@triton.jit
def _pick(row, floor, uniform, BLOCK: tl.constexpr):
    """Returns the token at `uniform`. Where rounding carries the sum past the last kept token, it is that one."""
    remaining = _mass(row, floor, BLOCK) * uniform.to(tl.float64)
    start, found, within = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32), remaining
    while (start < row[1]) & (remaining >= 0):
        weights = _weights(row, start, BLOCK)
        mass = tl.sum(tl.where(weights >= floor, weights, 0.0), 0).to(tl.float64)
        found, within = tl.where(mass > 0, start, found), tl.where(mass > 0, remaining, within)
        remaining -= mass
        start += BLOCK
    lane, weights = tl.arange(0, BLOCK), _weights(row, found, BLOCK)
    kept = (weights >= floor) & (weights > 0)
    past = kept & (tl.cumsum(tl.where(kept, weights, 0.0), 0) > within.to(tl.float32))
    return found + tl.minimum(tl.min(tl.where(past, lane, BLOCK), 0), tl.max(tl.where(kept, lane, 0), 0))


@triton.jit
def fill_placeholders(token_ids, slots, last_tokens, count, ROWS: tl.constexpr):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    pending = tl.load(token_ids + row, row < tl.load(count), 0) < 0
    tl.store(token_ids + row, tl.load(last_tokens + tl.load(slots + row, pending, 0), pending, 0), pending)


@triton.jit(do_not_specialize=["first_mask_word", "rows"])
def sample(all_logits, logit_row, size, metadata, first_mask_word, results, last_tokens, rows, BLOCK: tl.constexpr):
    """Samples one row into a SAMPLED_TOKEN. `metadata` is the arrays of a SamplingMetadata end to end, as words."""
    index = tl.program_id(0)
    if index >= rows:
        return
    logits, params = all_logits + index.to(tl.int64) * logit_row, metadata + index * ROW_WORDS
    result, edits = results + index * RESULT_WORDS, metadata + rows * ROW_WORDS
    floats, float_result = params.to(tl.pointer_type(tl.float32)), result.to(tl.pointer_type(tl.float32))
    top_k, top_count, scored = tl.load(params + 4), tl.load(params + 5), tl.load(params + 9)
    picks = scored < 0  # a scored token takes no edits, mask or filters
    first_edit = tl.load(params + 6)
    end_edit, mask = tl.where(picks, tl.load(params + 7), first_edit), tl.where(picks, tl.load(params + 8), -1)
    slot = tl.load(params + 10)
    # Programs end in any order, so only a slot's last row may write its last token.
    is_last = tl.load(params + ROW_WORDS + 10, index + 1 < rows, -1) != slot
    raw_peak, token, finite = _best_after(logits, size, float("inf"), 0, BLOCK)
    if not finite:
        tl.store(result, -1)
        tl.store(last_tokens + slot, 0, is_last)
        return

    log_mass = tl.full((), 0, tl.float32)
    if top_count >= 0:
        log_mass = tl.log(_mass((logits, size, raw_peak, LOG2_E), 0.0, BLOCK).to(tl.float32))
        value, top_token = raw_peak, token
        for place in range(top_count):
            if place > 0:
                value, top_token, finite = _best_after(logits, size, value, top_token, BLOCK)
            tl.store(result + 2 + place, top_token)
            tl.store(float_result + 2 + MAX_TOP + place, value - raw_peak - log_mass)

    peak, lane = raw_peak, tl.arange(0, BLOCK)
    if end_edit > first_edit:
        tl.debug_barrier()
        for start in range(first_edit, end_edit, BLOCK):
            edit, live = edits + 3 * (start + lane), start + lane < end_edit
            at, numbers = logits + tl.load(edit, live, 0), edit.to(tl.pointer_type(tl.float32))
            old, penalty = tl.load(at, live, 0.0), tl.load(numbers + 1, live, 1.0)
            new = tl.where(old > 0, tl.div_rn(old, penalty), old * penalty) + tl.load(numbers + 2, live, 0.0)
            tl.store(at, tl.minimum(tl.maximum(new, -LARGEST), LARGEST), live)
            tl.store(numbers + 1, old, live)  # for the log-probability
    mask_start = first_mask_word + mask * ((size + 31) // 32)
    if mask >= 0:
        tl.debug_barrier()
        for start in range(0, size, BLOCK):
            word = tl.load(metadata + mask_start + (start + lane) // 32, start + lane < size, -1)
            tl.store(logits + start + lane, float("-inf"), ((word >> (lane % 32)) & 1) == 0)
    if (end_edit > first_edit) | (mask >= 0):
        tl.debug_barrier()
        peak, token, finite = _best_after(logits, size, float("inf"), 0, BLOCK)
    token = tl.where(picks, token, scored)

    temperature, top_p = tl.load(floats), tl.load(floats + 1)
    if picks & (temperature > 0):
        row, floor = (logits, size, peak, LOG2_E / temperature), tl.full((), 0, tl.float32)
        if top_k > 0:
            floor = _highest_floor(row, floor, top_k.to(tl.float32), True, BLOCK)
        if top_p < 1:
            floor = _highest_floor(row, floor, top_p * _mass(row, floor, BLOCK).to(tl.float32), False, BLOCK)
        token = _pick(row, tl.maximum(floor, tl.load(floats + 2)), tl.load(floats + 3), BLOCK)

    raw = tl.load(logits + token)
    if top_count >= 0:
        for start in range(first_edit, end_edit, BLOCK):
            edit = edits + 3 * (start + lane)
            ours = tl.load(edit, start + lane < end_edit, -1) == token
            saved = tl.max(tl.load(edit.to(tl.pointer_type(tl.float32)) + 1, ours, float("-inf")), 0)
            raw = tl.where(saved > float("-inf"), saved, raw)
    tl.store(result, token)
    tl.store(last_tokens + slot, token, is_last)
    tl.store(float_result + 1, raw - raw_peak - log_mass)
