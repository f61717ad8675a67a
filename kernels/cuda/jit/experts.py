# mypy: ignore-errors
"""Chooses experts, sorts the choices by expert, and adds the experts' results up."""

import triton
import triton.language as tl

LOWEST = tl.constexpr(-3.0e38)


@triton.jit
def _first_largest(values, index, NONE: tl.constexpr):
    return tl.min(tl.where(values == tl.max(values, 1)[:, None], index, NONE), 1)[:, None]


@triton.jit
def route(
    scores, score_row, bias, choices, choice_row, count, scale, expert_scales,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
    SOFTMAX: tl.constexpr, NORMALISE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    """Chooses each row's experts, which are distinct and in range whatever the scores are."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    expert, slot = tl.arange(0, BLOCK)[None, :], tl.arange(0, SLOTS)[None, :]
    live, real = row < tl.load(count), expert < EXPERTS
    logits = tl.where(real, tl.load(scores + row * score_row + expert, live & real, 0.0), float("-inf"))
    if SOFTMAX:
        shares = tl.exp(logits - tl.max(logits, 1)[:, None])
        shares /= tl.sum(shares, 1)[:, None]
    else:
        shares = 1 / (1 + tl.exp(-logits))
    # Without a bias the logits rank the experts, since large ones have equal sigmoids.
    ranks = logits if bias is None else shares + tl.load(bias + expert, real, 0.0)
    ranks = tl.where(real, tl.where(ranks > LOWEST, ranks, LOWEST), float("-inf"))

    if TOP_GROUPS < GROUPS:
        group = expert // (EXPERTS // GROUPS)
        merits = tl.full((ROWS, BLOCK), float("-inf"), tl.float32)
        for each in range(GROUPS):
            members = tl.where(group == each, ranks, float("-inf"))
            second = tl.max(tl.where(expert == _first_largest(members, expert, BLOCK), float("-inf"), members), 1)
            merits = tl.where(group == each, tl.maximum(tl.max(members, 1) + second, LOWEST)[:, None], merits)
        for _ in range(TOP_GROUPS):
            merits = tl.where(group == _first_largest(merits, group, BLOCK), float("-inf"), merits)
        ranks = tl.where(merits == float("-inf"), ranks, LOWEST)

    chosen, weights = tl.full((ROWS, SLOTS), 0, tl.int32), tl.full((ROWS, SLOTS), 0, tl.float32)
    for each in range(TOP_K):
        best = _first_largest(ranks, expert, BLOCK)
        chosen = tl.where(slot == each, best, chosen)
        weights = tl.where(slot == each, tl.sum(tl.where(expert == best, shares, 0.0), 1)[:, None], weights)
        ranks = tl.where(expert == best, float("-inf"), ranks)
    if NORMALISE:
        weights /= tl.sum(weights, 1)[:, None] + 1e-20
    weights *= scale
    if expert_scales is not None:
        weights *= tl.load(expert_scales + chosen)
    at = choices + row * choice_row + slot
    tl.store(at, chosen.to(tl.float32), live & (slot < TOP_K))
    tl.store(at + TOP_K, weights, live & (slot < TOP_K))


@triton.jit(do_not_specialize=["choice_row", "first_expert", "tokens", "slots"])
def sort_choices(
    choices, choice_row, count, first_expert, order, work, tokens, slots, TOP_K: tl.constexpr, BLOCK: tl.constexpr
):
    """Lists one expert's choices in `order`, and cuts them into `work`: (rows, expert, start) a tile.

    An expert finds its slots of `work` from the number of choices before its own alone, so no program waits for
    another. That leaves a few slots over, which get no rows.
    """
    expert, lane, total = tl.program_id(0), tl.arange(0, BLOCK), tl.load(count) * TOP_K
    before = expert * 0
    for start in range(0, total, BLOCK):
        index = start + lane
        chosen = tl.load(choices + index // TOP_K * choice_row + index % TOP_K, index < total, -1.0).to(tl.int32)
        before += tl.sum(((chosen >= first_expert) & (chosen < first_expert + expert)).to(tl.int32), 0)
    after = before
    for start in range(0, total, BLOCK):
        index = start + lane
        chosen = tl.load(choices + index // TOP_K * choice_row + index % TOP_K, index < total, -1.0).to(tl.int32)
        ours = (chosen == first_expert + expert).to(tl.int32)
        tl.store(order + after + tl.cumsum(ours, 0) - 1, index, ours != 0)
        after += tl.sum(ours, 0)

    first = before // tokens + tl.minimum(expert, before)
    end = tl.where(expert + 1 < tl.num_programs(0), after // tokens + tl.minimum(expert + 1, after), slots)
    for start in range(first, end, BLOCK):
        slot = start + lane
        place = before + (slot - first) * tokens
        tl.store(work + 3 * slot, tl.minimum(after - place, tokens), slot < end)
        tl.store(work + 3 * slot + 1, expert + lane * 0, slot < end)
        tl.store(work + 3 * slot + 2, place, slot < end)


@triton.jit(do_not_specialize=["choice_row", "first_expert", "experts", "adds"])
def add_results(
    results, result_row, choices, choice_row, first_expert, experts, adds, out, out_row, width, count,
    TOP_K: tl.constexpr, WEIGHS: tl.constexpr, LINES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Adds up each row's experts' results, in the order of its choices."""
    row = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    live = row < tl.load(count)
    total = tl.load(out + row * out_row + column, (row < tl.load(count) * adds) & (column < width), 0.0)
    for slot in tl.static_range(TOP_K):
        expert = tl.load(choices + row * choice_row + slot, live, -1.0).to(tl.int32) - first_expert
        ours = (expert >= 0) & (expert < experts)
        result = tl.load(results + (row * TOP_K + slot) * result_row + column, ours & (column < width), 0.0)
        if WEIGHS:
            result *= tl.load(choices + row * choice_row + TOP_K + slot, ours, 0.0)
        total += result
    tl.store(out + row * out_row + column, total, live & (column < width))
