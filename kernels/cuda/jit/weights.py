# mypy: ignore-errors
"""Reads the formats that encoding.py describes."""

import struct

import triton
import triton.language as tl

from splitfire.kernels.cuda import layout as gpu_layout
from splitfire.kernels.cuda.encoding import IQ4, PLANE_WORDS, Format
from splitfire.kernels.cuda.jit.numbers import widen
from splitfire.kernels.cuda.jit.pairs import SIGNS, fma_pair, masked_onto, narrow_pair, pick_bytes, widen_pair
from splitfire.kernels.integers import INT4 as ROTATED_INT4

TILE = tl.constexpr(gpu_layout.TILE)
STRETCH_TILES = tl.constexpr(gpu_layout.STRETCH_TILES)
PLANE = tl.constexpr(PLANE_WORDS)
PLAIN = tl.constexpr(Format.PLAIN.value)
PACKED = tl.constexpr(Format.PACKED.value)
INT4 = tl.constexpr(Format.INT4.value)
FP8 = tl.constexpr(Format.FP8.value)
NIBBLES = tl.constexpr(Format.NIBBLES.value)  # this and those after it, but for MXFP4, are the integer formats
BYTES = tl.constexpr(Format.BYTES.value)
INT4_LEVELS = tl.constexpr(Format.INT4_LEVELS.value)
IQ4_LEVELS = tl.constexpr(Format.IQ4_LEVELS.value)
MXFP4 = tl.constexpr(Format.MXFP4.value)
CODES = tl.constexpr(0x87FF87FF - (1 << 32))
BYTE_UNIT = tl.constexpr(64.0)  # the levels of bytes, and of what is looked up, come this many times too small


def _level_words(format):
    """Returns how far a 4-bit format's first eight levels are below its zero and the others above, as 16 bytes."""
    distances = bytes((level - format.zero) * (-1 if code < 8 else 1) for code, level in enumerate(format.levels))
    assert max(distances) < 128
    return (tl.constexpr(word) for word in struct.unpack("<4i", distances))


INT4_A, INT4_B, INT4_C, INT4_D = _level_words(ROTATED_INT4)
IQ4_A, IQ4_B, IQ4_C, IQ4_D = _level_words(IQ4)


@triton.constexpr_function
def _tile_words(format):
    return PLANE_WORDS * {Format.PACKED: 3, Format.FP8: 2, Format.BYTES: 2}.get(Format(format), 1)


@triton.constexpr_function
def _has_byte_levels(format):
    return Format(format) in (Format.BYTES, Format.INT4_LEVELS, Format.IQ4_LEVELS)


@triton.constexpr_function
def _even_part(inputs, most):
    """Returns the largest power of two, up to `most`, that divides `inputs`."""
    return min(inputs & -inputs, most)


@triton.jit
def _look_up(codes, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr, D: tl.constexpr):
    """Returns the levels of eight codes, plus 128, as the bytes of two words.

    Each half of the table gives 0 for the codes of the other, since no byte of it has a sign.
    """
    flipped, middle = codes ^ (0x88888888 - (1 << 32)), 0x80808080 - (1 << 32)
    first = pick_bytes(C, D, flipped) - pick_bytes(A, B, codes) + middle
    return first, pick_bytes(C, D, flipped >> 16) - pick_bytes(A, B, codes >> 16) + middle


@triton.jit
def _byte_levels(words):
    """Returns the even and the odd bytes, less 128. Read as bf16, a byte is that many times 2^-133."""
    even, odd, minus_twos = words & 0x00FF00FF, pick_bytes(words, 0, 0x4341), 0xC000C000 - (1 << 32)
    return fma_pair(even, 2.0**127, minus_twos), fma_pair(odd, 2.0**127, minus_twos)


@triton.jit
def _nibble_level(words):
    """Returns the lowest nibble of each half, less 8. In the last bits of 128, it counts in ones."""
    return fma_pair(masked_onto(words, 0x000F000F, 0x43004300), 1.0, 0xC308C308 - (1 << 32))


@triton.jit
def _fp8_level(words):
    """Returns the value of the upper byte of each half. It moves bits, since sm_80 has no FP8."""
    return fma_pair((words & SIGNS) | ((words >> 4) & 0x07F007F0), 2.0**120, SIGNS)


@triton.jit
def _fp4_level(words, SHIFT: tl.constexpr):
    """Returns the value of one nibble of each half's lower byte. One product copies it to both places that need it."""
    copies = (words & (0x000F000F << SHIFT)) * (0x1040 >> SHIFT)
    return fma_pair(copies & (0x81C081C0 - (1 << 32)), 2.0**126, SIGNS)


@triton.jit
def _load_planes(at, mask, base_pairs, FORMAT: tl.constexpr):
    """Loads four planes of bf16 pairs: packed weights but for their escapes, or the exact levels of codes."""
    words = tl.load(at, mask)
    if FORMAT == PACKED:
        a, b, c = words, tl.load(at + PLANE, mask), tl.load(at + 2 * PLANE, mask)
        d = ((a >> 11) & 0x000F000F) | ((b >> 7) & 0x00F000F0) | ((c >> 3) & 0x07000700) | ((c << 1) & SIGNS)
        return (a & CODES) + base_pairs, (b & CODES) + base_pairs, (c & CODES) + base_pairs, d + base_pairs
    elif FORMAT == FP8:
        later = tl.load(at + PLANE, mask)
        return _fp8_level(words << 8), _fp8_level(words), _fp8_level(later << 8), _fp8_level(later)
    elif FORMAT == MXFP4:
        return _fp4_level(words, 0), _fp4_level(words, 4), _fp4_level(words >> 8, 0), _fp4_level(words >> 8, 4)
    elif _has_byte_levels(FORMAT):
        if FORMAT == BYTES:
            later = tl.load(at + PLANE, mask)
        elif FORMAT == INT4_LEVELS:
            words, later = _look_up(words, INT4_A, INT4_B, INT4_C, INT4_D)
        else:
            words, later = _look_up(words, IQ4_A, IQ4_B, IQ4_C, IQ4_D)
        a, b = _byte_levels(words)
        c, d = _byte_levels(later)
        return a, b, c, d
    else:
        return _nibble_level(words), _nibble_level(words >> 4), _nibble_level(words >> 8), _nibble_level(words >> 12)


@triton.jit
def _scale_in(words, place, FORMAT: tl.constexpr, SCALE_BITS: tl.constexpr):
    """Returns one of each word's scales, as the fp32 factor of what `_load_planes` gives."""
    if SCALE_BITS == 8:
        scale = (((words >> (place * 8)) & 0xFF) << 23).to(tl.float32, bitcast=True)
    elif SCALE_BITS > 16:
        scale = words.to(tl.float32, bitcast=True)
    elif FORMAT >= NIBBLES:
        scale = (words >> (place * 16)).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        scale = ((words >> (place * 16)) << 16).to(tl.float32, bitcast=True)
    return scale * BYTE_UNIT if _has_byte_levels(FORMAT) else scale


@triton.jit
def _scaled(levels, rows, sizes, first, FORMAT: tl.constexpr, SCALE_BITS: tl.constexpr, GROUP_INPUTS: tl.constexpr):
    """Scales pairs of levels, [row, pair], which start at the input `first`. `rows` points at their first scales.

    Scales are loaded as whole words, since smaller loads cannot be asynchronous. The compiler resolves each `where`.
    """
    _, _, _, _, _, scale_words, scale_rows = sizes
    INPUTS: tl.constexpr = 2 * levels.shape[1]
    SHARERS: tl.constexpr = (32 + SCALE_BITS - 1) // SCALE_BITS  # of a word
    WORD_INPUTS: tl.constexpr = GROUP_INPUTS * SHARERS
    LOADED: tl.constexpr = _even_part(WORD_INPUTS, INPUTS)
    PART: tl.constexpr = _even_part(GROUP_INPUTS, INPUTS)
    column, first = 2 * tl.arange(0, INPUTS // 2)[None, :], (tl.full((), 0, tl.int32) + first).to(tl.uint32)
    scales = tl.full(levels.shape, 0, tl.float32)
    others = scales  # the offsets, or what bf16 lacks of the scales
    for start in tl.static_range(0, INPUTS, PART):
        if start % LOADED == 0:
            word = ((first + start) // WORD_INPUTS).to(tl.int32) * (2 if SCALE_BITS == 64 else 1)
            stored = tl.broadcast_to(word, rows.shape) < scale_words
            words = tl.load(rows + word * scale_rows, stored, 0)
        if LOADED == WORD_INPUTS:
            scale = _scale_in(words, start % LOADED // PART, FORMAT, SCALE_BITS)
        else:
            scale = _scale_in(words, ((first + start) // GROUP_INPUTS % SHARERS).to(tl.int32), FORMAT, SCALE_BITS)
        if SCALE_BITS == 64:
            other = tl.load(rows + (word + 1) * scale_rows, stored, 0).to(tl.float32, bitcast=True)
        else:
            other = scale - widen_pair(scale.to(tl.int32, bitcast=True))[1]
        scales, others = tl.where(column < start, scales, scale), tl.where(column < start, others, other)
    if (FORMAT == BYTES) or ((SCALE_BITS > 16) and (FORMAT != IQ4_LEVELS)):
        low, high = widen_pair(levels)
        if SCALE_BITS == 64:
            return narrow_pair(tl.fma(low, scales, others), tl.fma(high, scales, others))
        else:
            return narrow_pair(low * scales, high * scales)
    elif (SCALE_BITS > 8) and (FORMAT >= NIBBLES):  # fp32 would take too many instructions for 4 bits
        return fma_pair(levels, scales, fma_pair(levels, others, SIGNS))
    else:
        return fma_pair(levels, scales, SIGNS)


@triton.jit
def rotate(values, LINES: tl.constexpr):
    """Multiplies each line of fp32 [LINES, TILE] by the orthonormal Hadamard matrix, in six rounds of butterflies."""
    for _ in tl.static_range(6):
        even, odd = tl.split(tl.reshape(values, (LINES, TILE // 2, 2)))
        values = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (LINES, TILE))
    return values * 0.125


@triton.jit
def open_panels(stack, sizes, matrix, first_panel, first_tile, FORMAT: tl.constexpr, HEIGHT: tl.constexpr):
    """Returns what `load_tiles` needs of one or two panels. Any past the matrix's last repeats that one.

    That is where their words are, their rows' bases or the places of their scales, and their next escapes.
    """
    values, scales, bases, starts, escapes = stack
    outputs, gated, panels, tiles, group_rows, scale_words, scale_rows = sizes
    word = tl.arange(0, HEIGHT // TILE * PLANE)[None, :]
    panel = matrix * panels + tl.minimum(first_panel + word // PLANE, panels - 1)
    at = values + panel * tiles * _tile_words(FORMAT) + word % PLANE
    if FORMAT == PACKED:
        base = tl.load(bases + panel * TILE + ((word >> 7) & 3) * 16 + (word & 1) * 8 + ((word >> 4) & 7))
        stretches = (tiles + STRETCH_TILES - 1) // STRETCH_TILES
        own_starts = starts + matrix * panels * stretches + first_tile // STRETCH_TILES
        upper = tl.load(own_starts + first_panel * stretches)
        lower = tl.load(own_starts + tl.minimum(first_panel + 1, panels - 1) * stretches)
        return at, base.to(tl.int32) * 0x00800080, (upper, tl.load(escapes + upper), lower, tl.load(escapes + lower))
    else:
        stored = tl.minimum(first_panel * TILE + tl.arange(0, HEIGHT)[:, None], (outputs << gated) - 1)
        row, none = (stored >> gated) + (stored & gated) * outputs, first_panel * 0
        return at, scales + matrix * scale_words * scale_rows + row // group_rows, (none, none, none, none)


@triton.jit
def _mend(a, b, c, d, word, tile, escapes, cursor, escape):
    """Applies one panel's escapes in one tile. `word` counts from that panel's first."""
    # All threads take the same branch. It hides the inner loop, which would keep the outer from being pipelined.
    if (escape >> 20) == tile:
        while (escape >> 20) == tile:
            hit = tl.where(word == ((escape >> 11) & (PLANE - 1)), -1, 0)
            plane, flips = (escape >> 9) & 3, (escape & 0xFF) << (7 + ((escape >> 4) & 16))
            a ^= hit & tl.where(plane == 0, flips, 0)
            b ^= hit & tl.where(plane == 1, flips, 0)
            c ^= hit & tl.where(plane == 2, flips, 0)
            d ^= hit & tl.where(plane == 3, flips, 0)
            cursor += 1
            escape = tl.load(escapes + cursor)
    return a, b, c, d, cursor, escape


@triton.jit
def load_tiles(
    stack, sizes, at, rows, cursors, tile,
    FORMAT: tl.constexpr, SCALE_BITS: tl.constexpr, GROUP_INPUTS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Returns DEPTH tiles of each open panel as bf16 [rows, inputs], and the next escapes.

    Each thread loads just what the tensor cores want of it. Tiles past the last are finite.
    """
    _, _, _, _, escapes = stack
    _, _, _, tiles, _, _, _ = sizes
    PANELS: tl.constexpr = at.shape[1] // PLANE
    ahead = tl.arange(0, DEPTH)[:, None]
    mask = ahead < tiles - tile if DEPTH > 1 else None
    a, b, c, d = _load_planes(at + ahead * _tile_words(FORMAT) + tile * _tile_words(FORMAT), mask, rows, FORMAT)
    if FORMAT == PACKED:
        tl.static_assert((DEPTH == 1) and (PANELS <= 2))
        word = tl.arange(0, PANELS * PLANE)[None, :]
        upper, upper_escape, lower, lower_escape = cursors
        a, b, c, d, upper, upper_escape = _mend(a, b, c, d, word, tile, escapes, upper, upper_escape)
        if PANELS == 2:
            a, b, c, d, lower, lower_escape = _mend(a, b, c, d, word - PLANE, tile, escapes, lower, lower_escape)
        cursors = (upper, upper_escape, lower, lower_escape)
    pairs = tl.reshape(tl.join(tl.join(a, c), tl.join(b, d)), (DEPTH, 4 * PANELS, 8, 4, 2, 2, 4))
    pairs = tl.reshape(tl.permute(pairs, (1, 5, 2, 0, 6, 4, 3)), (PANELS * TILE, DEPTH * TILE // 2))
    if FORMAT != PACKED:
        pairs = _scaled(pairs, rows, sizes, tile * TILE, FORMAT, SCALE_BITS, GROUP_INPUTS)
    halves = tl.reshape(tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)), (PANELS * TILE, DEPTH * TILE))
    return halves.to(tl.bfloat16, bitcast=True), cursors


@triton.jit(
    do_not_specialize=["outputs", "gated", "panels", "tiles", "group_rows", "scale_words", "scale_rows", "first_panel"]
)
def unpack(
    values, scales, bases, starts, escapes, outputs, gated, panels, tiles, group_rows, scale_words, scale_rows,
    first_panel, out, FORMAT: tl.constexpr, SCALE_BITS: tl.constexpr, GROUP_INPUTS: tl.constexpr,
):  # fmt: skip
    """Unpacks some panels of each matrix into plain bf16. The grid is (panels, stretches, matrices)."""
    stack = (values, scales, bases, starts, escapes)
    sizes = (outputs, gated, panels, tiles, group_rows, scale_words, scale_rows)
    panel, first, matrix = tl.program_id(0), tl.program_id(1) * STRETCH_TILES, tl.program_id(2).to(tl.int64)
    at, rows, cursors = open_panels(stack, sizes, matrix, first_panel + panel, first, FORMAT, TILE)
    row = (matrix * tl.num_programs(0) + panel) * TILE + tl.arange(0, TILE)[:, None]
    out_at = out + row * (tiles * TILE) + tl.arange(0, TILE)[None, :]
    for tile in range(first, tl.minimum(first + STRETCH_TILES, tiles)):
        weights, cursors = load_tiles(stack, sizes, at, rows, cursors, tile, FORMAT, SCALE_BITS, GROUP_INPUTS, 1)
        tl.store(out_at + tile * TILE, weights)


@triton.jit(do_not_specialize=["outputs", "tiles", "group_rows", "scale_rows", "first_token"])
def embed(
    values, scales, bases, starts, escapes, outputs, inputs, tiles, group_rows, scale_rows,
    token_ids, first_token, factor, out, out_row, count,
    FORMAT: tl.constexpr, SCALE_BITS: tl.constexpr, GROUP_INPUTS: tl.constexpr,
):  # fmt: skip
    """Looks up one stretch of one token's row, in fp32."""
    token, stretch = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if token >= tl.load(count):
        return
    wanted = tl.load(token_ids + token) - first_token
    ours = (wanted >= 0) & (wanted < outputs)
    row = tl.where(ours, wanted, 0)
    columns = stretch * (STRETCH_TILES * TILE) + tl.arange(0, STRETCH_TILES * TILE)
    ROTATED: tl.constexpr = (FORMAT >= NIBBLES) and (bases is not None)
    column = tl.minimum(columns, (tiles * TILE if ROTATED else inputs) - 1)
    if FORMAT == PLAIN:
        weights = widen(tl.load(values + row.to(tl.int64) * tiles * TILE + column))
    else:
        panel, tile, plane, half = (row // TILE).to(tl.int64), column // TILE, (column >> 4) & 3, column & 1
        word = ((row & 48) << 3) + ((row & 7) << 4) + ((column & 6) << 1) + ((column & 8) >> 2) + ((row >> 3) & 1)
        base_pairs = tl.load(bases + row).to(tl.int32) * 0x00800080 if FORMAT == PACKED else 0
        a, b, c, d = _load_planes(
            values + (panel * tiles + tile) * _tile_words(FORMAT) + word, None, base_pairs, FORMAT
        )
        codes = (tl.where(plane < 2, tl.where(plane == 0, a, b), tl.where(plane == 2, c, d)) >> (half * 16)) & 0xFFFF
        if FORMAT == PACKED:
            place = (tile << 12) | (word << 3) | (plane << 1) | half
            cursor = tl.load(starts + panel * tl.num_programs(1) + stretch)
            escape = tl.load(escapes + cursor)
            while (escape >= 0) & ((escape >> 20) // STRETCH_TILES == stretch):
                codes ^= tl.where(place == (escape >> 8), (escape & 0xFF) << 7, 0)
                cursor += 1
                escape = tl.load(escapes + cursor)
            weights = (codes << 16).to(tl.float32, bitcast=True)
        else:
            SHARERS: tl.constexpr = (32 + SCALE_BITS - 1) // SCALE_BITS
            group = column // GROUP_INPUTS
            at = scales + group // SHARERS * (2 if SCALE_BITS == 64 else 1) * scale_rows + row // group_rows
            weights = widen_pair(codes)[0] * _scale_in(tl.load(at), group % SHARERS, FORMAT, SCALE_BITS)
            if SCALE_BITS == 64:
                weights += tl.load(at + scale_rows).to(tl.float32, bitcast=True)
            if ROTATED:
                restored = rotate(tl.reshape(weights, (STRETCH_TILES, TILE)), STRETCH_TILES)
                weights = tl.reshape(restored, (STRETCH_TILES * TILE,)) * tl.load(bases + column)
    tl.store(out + token * out_row + columns, tl.where(ours, weights * factor, 0.0), columns < inputs)
