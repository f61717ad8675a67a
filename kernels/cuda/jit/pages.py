# mypy: ignore-errors
"""Gathers pages into a staging buffer, and scatters them from one."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["first_unit", "units", "gathers"])
def move_block(
    pool, table, staged, first_unit, units, gathers,
    PAGE_UNITS: tl.constexpr, UNIT: tl.constexpr, TOKEN: tl.constexpr, SCALES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Moves `units` units of each block. A row of `table` is a block's page and how many of its tokens move.

    The last `SCALES` values of a staged token are its scales, which a page keeps after all of its tokens' codes.
    """
    block, unit = tl.program_id(0) // units, tl.program_id(0) % units
    page, tokens = tl.load(table + 2 * block), tl.load(table + 2 * block + 1)
    index = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    place = index
    if SCALES:
        token, column = index // TOKEN, index % TOKEN
        scale = UNIT - (UNIT // TOKEN - token) * SCALES + column - (TOKEN - SCALES)
        place = tl.where(column < TOKEN - SCALES, index - token * SCALES, scale)
    paged = pool + (page.to(tl.int64) * PAGE_UNITS + first_unit + unit) * UNIT + place
    compact, mask = staged + tl.program_id(0) * UNIT + index, index < tokens * TOKEN
    if gathers != 0:
        tl.store(compact, tl.load(paged, mask), mask)
    else:
        tl.store(paged, tl.load(compact, mask), mask)
