# mypy: ignore-errors
"""Reads the formats that encoding.py describes."""

import struct

import triton
import triton.language as tl

from splitfire.kernels.cuda import layout as gpu_layout
from splitfire.kernels.cuda.encoding import IQ4, PLANE_WORDS, Format
from splitfire.kernels.cuda.jit.numbers import narrow, widen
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
MXFP4 = tl.constexpr(Format.MXFP4.value)
SIGNS = tl.constexpr(0x80008000 - (1 << 32))
CODES = tl.constexpr(0x87FF87FF - (1 << 32))


def _level_words(format):
    """Returns a 4-bit format's levels, less its zero and plus 128, as the bytes of four words."""
    levels = bytes(level - format.zero + 128 for level in format.levels)
    return (tl.constexpr(word) for word in struct.unpack("<4i", levels))


INT4_A, INT4_B, INT4_C, INT4_D = _level_words(ROTATED_INT4)
IQ4_A, IQ4_B, IQ4_C, IQ4_D = _level_words(IQ4)


@triton.jit
def load_planes(values, tile, word, base_pairs, FORMAT: tl.constexpr):
    """Loads four planes of pairs: bf16 weights but for escapes, or quantised codes. `tile` counts from the stack's."""
    if FORMAT == PACKED:
        at = values + tile * (3 * PLANE) + word
        a, b, c = tl.load(at), tl.load(at + PLANE), tl.load(at + 2 * PLANE)
        d = ((a >> 11) & 0x000F000F) | ((b >> 7) & 0x00F000F0) | ((c >> 3) & 0x07000700) | ((c << 1) & SIGNS)
        return (a & CODES) + base_pairs, (b & CODES) + base_pairs, (c & CODES) + base_pairs, d + base_pairs
    elif (FORMAT != FP8) and (FORMAT != BYTES):
        a = tl.load(values + tile * PLANE + word)
        return a & 0x000F000F, (a >> 4) & 0x000F000F, (a >> 8) & 0x000F000F, (a >> 12) & 0x000F000F
    else:
        at = values + tile * (2 * PLANE) + word
        a, c = tl.load(at), tl.load(at + PLANE)
        return a & 0x00FF00FF, (a >> 8) & 0x00FF00FF, c & 0x00FF00FF, (c >> 8) & 0x00FF00FF


@triton.jit
def _look_up(codes, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr, D: tl.constexpr):
    word = tl.where(codes < 8, tl.where(codes < 4, A, B), tl.where(codes < 12, C, D))
    return (word >> ((codes & 3) * 8)) & 0xFF


@triton.jit
def dequantise(codes, FORMAT: tl.constexpr):
    """Widens codes to fp32 by moving bits, since conversions are slow and sm_80 has no FP8."""
    if (FORMAT == INT4) or (FORMAT == NIBBLES):  # noqa: SIM109
        return (codes | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + 8)
    elif FORMAT == FP8:
        return (((codes & 0x7F) << 20) | ((codes & 0x80) << 24)).to(tl.float32, bitcast=True) * 2.0**120
    elif FORMAT == MXFP4:
        return (((codes & 7) << 22) | ((codes & 8) << 28)).to(tl.float32, bitcast=True) * 2.0**126
    else:
        if FORMAT == INT4_LEVELS:
            codes = _look_up(codes, INT4_A, INT4_B, INT4_C, INT4_D)
        elif FORMAT != BYTES:
            codes = _look_up(codes, IQ4_A, IQ4_B, IQ4_C, IQ4_D)
        return (codes | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + 128)


@triton.jit
def load_scales(scales, index, FORMAT: tl.constexpr, SCALE_BITS: tl.constexpr):
    """Loads scales as whole words, since smaller loads cannot be asynchronous. An offset follows its scale."""
    if SCALE_BITS == 64:
        return tl.load(scales + 2 * index).to(tl.float32, bitcast=True)
    elif SCALE_BITS == 8:
        exponent = (tl.load(scales + (index >> 2)) >> ((index & 3) * 8).to(tl.int32)) & 0xFF
        return (exponent << 23).to(tl.float32, bitcast=True)
    elif (SCALE_BITS == 16) and (FORMAT >= NIBBLES):
        half = tl.load(scales + (index >> 1)) >> ((index & 1) * 16).to(tl.int32)
        return half.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif SCALE_BITS == 16:
        return ((tl.load(scales + (index >> 1)) >> ((index & 1) * 16).to(tl.int32)) << 16).to(tl.float32, bitcast=True)
    else:
        return tl.load(scales + index).to(tl.float32, bitcast=True)


@triton.jit
def _tile_scales(scales, sizes, tile, rows, FORMAT: tl.constexpr, SCALE_BITS: tl.constexpr, PARTS: tl.constexpr):
    """Returns the scale of each weight in a tile, whose inputs fall into at most PARTS groups."""
    _, _, _, _, _, group_inputs, groups, scale_rows = sizes
    scale = load_scales(scales, rows + tile * TILE // group_inputs * scale_rows, FORMAT, SCALE_BITS)[:, None]
    for part in tl.static_range(1, PARTS):
        group = tl.minimum((tile * TILE + part * TILE // PARTS) // group_inputs, groups - 1)
        later = load_scales(scales, rows + group * scale_rows, FORMAT, SCALE_BITS)
        scale = tl.where(tl.arange(0, TILE)[None, :] < part * TILE // PARTS, scale, later[:, None])
    return scale


@triton.jit
def rotate(values, LINES: tl.constexpr):
    """Multiplies each line of fp32 [LINES, TILE] by the orthonormal Hadamard matrix, in six rounds of butterflies."""
    for _ in tl.static_range(6):
        even, odd = tl.split(tl.reshape(values, (LINES, TILE // 2, 2)))
        values = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (LINES, TILE))
    return values * 0.125


@triton.jit
def open_panel(stack, sizes, matrix, panel, first_tile, FORMAT: tl.constexpr):
    """Returns what `load_tile` needs of a panel: its rows' bases or places among the scales, and its next escape."""
    _, _, bases, starts, escapes = stack
    outputs, gated, panels, tiles, group_rows, _, groups, scale_rows = sizes
    if FORMAT == PACKED:
        word, index = tl.arange(0, PLANE), matrix * panels + panel
        base = tl.load(bases + index * TILE + (word >> 7) * 16 + (word & 1) * 8 + ((word >> 4) & 7)).to(tl.int32)
        cursor = tl.load(starts + index * ((tiles + STRETCH_TILES - 1) // STRETCH_TILES) + first_tile // STRETCH_TILES)
        return base * 0x00800080, cursor, tl.load(escapes + cursor)
    else:
        stored = tl.minimum(panel * TILE + tl.arange(0, TILE), (outputs << gated) - 1)
        row = (stored >> gated) + (stored & gated) * outputs
        return matrix * groups * scale_rows + row // group_rows, panel * 0, panel * 0


@triton.jit
def load_tile(stack, sizes, matrix, panel, tile, rows, cursor, escape, FORMAT: tl.constexpr, SCALE_BITS: tl.constexpr):
    """Returns bf16 [TILE, TILE] and the next escape. Each thread loads just what the tensor cores want of it."""
    values, scales, _, _, escapes = stack
    _, _, panels, tiles, _, _, _, _ = sizes
    word = tl.arange(0, PLANE)
    a, b, c, d = load_planes(values, (matrix * panels + panel) * tiles + tile, word, rows, FORMAT)
    if FORMAT == PACKED:  # noqa: SIM102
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
    pairs = tl.join(tl.join(a, c), tl.join(b, d))
    halves = tl.reshape(tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)), (4, 8, 4, 2, 2, 4, 2))
    codes = tl.reshape(tl.permute(halves, (0, 4, 1, 5, 3, 2, 6)), (TILE, TILE))
    if FORMAT == PACKED:
        weights = codes.to(tl.bfloat16, bitcast=True)
    else:
        # Of the formats with byte codes, only Q6_K has fp32 scales, and only it has groups of 16.
        PARTS: tl.constexpr = 4 if (FORMAT == BYTES) and (SCALE_BITS == 32) else 2
        wide = dequantise(codes.to(tl.int32), FORMAT) * _tile_scales(
            scales, sizes, tile, rows, FORMAT, SCALE_BITS, PARTS
        )
        if SCALE_BITS == 64:
            wide += _tile_scales(scales + 1, sizes, tile, rows, FORMAT, SCALE_BITS, PARTS)
        weights = narrow(wide)
    return weights, cursor, escape


@triton.jit(do_not_specialize=["outputs", "gated", "panels", "tiles", "group_rows", "groups", "scale_rows"])
def unpack(
    values, scales, bases, starts, escapes, outputs, gated, panels, tiles, group_rows, groups, scale_rows, out,
    FORMAT: tl.constexpr, SCALE_BITS: tl.constexpr, GROUP_INPUTS: tl.constexpr,
):  # fmt: skip
    """Unpacks one stretch of one panel into a plain bf16 matrix."""
    stack = (values, scales, bases, starts, escapes)
    sizes = (outputs, gated, panels, tiles, group_rows, GROUP_INPUTS, groups, scale_rows)
    panel, first = tl.program_id(0), tl.program_id(1) * STRETCH_TILES
    matrix = tl.full((), 0, tl.int64)
    rows, cursor, escape = open_panel(stack, sizes, matrix, panel, first, FORMAT)
    at = out + (panel * TILE + tl.arange(0, TILE)[:, None]) * (tiles * TILE) + tl.arange(0, TILE)[None, :]
    for tile in range(first, tl.minimum(first + STRETCH_TILES, tiles)):
        weights, cursor, escape = load_tile(stack, sizes, matrix, panel, tile, rows, cursor, escape, FORMAT, SCALE_BITS)
        tl.store(at + tile * TILE, weights)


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
        weights = tl.load(values + row.to(tl.int64) * tiles * TILE + column)
        weights = widen(weights) if weights.dtype == tl.bfloat16 else weights.to(tl.float32)
    else:
        panel, tile, plane, half = (row // TILE).to(tl.int64), column // TILE, (column >> 4) & 3, column & 1
        word = ((row & 48) << 3) + ((row & 7) << 4) + ((column & 6) << 1) + ((column & 8) >> 2) + ((row >> 3) & 1)
        base_pairs = tl.load(bases + row).to(tl.int32) * 0x00800080 if FORMAT == PACKED else 0
        a, b, c, d = load_planes(values, panel * tiles + tile, word, base_pairs, FORMAT)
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
            group = column // GROUP_INPUTS * scale_rows + row // group_rows
            weights = dequantise(codes, FORMAT) * load_scales(scales, group, FORMAT, SCALE_BITS)
            if SCALE_BITS == 64:
                weights += load_scales(scales + 1, group, FORMAT, SCALE_BITS)
            if ROTATED:
                restored = rotate(tl.reshape(weights, (STRETCH_TILES, TILE)), STRETCH_TILES)
                weights = tl.reshape(restored, (STRETCH_TILES * TILE,)) * tl.load(bases + column)
    tl.store(out + token * out_row + columns, tl.where(ours, weights * factor, 0.0), columns < inputs)
