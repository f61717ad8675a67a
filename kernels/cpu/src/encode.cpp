// Lays a matrix out in panels, packed if that is smaller. layout.h describes the result.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "ops.h"

namespace splitfire {
namespace {

Matrix laid_out(Matrix shape, Format format, int64_t escapes) {
    shape.format = format;
    shape.panels = ceil_div(shape.outputs, shape.gated ? kHalfPanel : kPanel);
    shape.groups = ceil_div(shape.inputs, kGroup);
    const int64_t palettes = format == Format::kPacked ? shape.panels : 0;
    shape.extras_offset = sizeof(Matrix) + palettes * sizeof(Palette);
    shape.panels_offset = round_up(shape.extras_offset + escapes * sizeof(Escape), kLine);
    return shape;
}

Matrix dense(const Matrix& shape) {
    return laid_out(shape, shape.format == Format::kPacked ? Format::kBf16 : shape.format, 0);
}

int64_t panel_bytes(const Matrix& matrix) { return int64_t{matrix.groups} * group_bytes(matrix.format); }
int64_t total_bytes(const Matrix& matrix) { return matrix.panels_offset + matrix.panels * panel_bytes(matrix); }

// Writes one panel of a dense matrix, padded with zeros.
template <class Value>
void gather(const Matrix& matrix, const uint8_t* values, int64_t index, Value* out) {
    memset(out, 0, panel_bytes(matrix));
    for (int column = 0; column < kPanel; ++column) {
        const int64_t row = source_row(matrix, index, column);
        if (row < 0) continue;
        const Value* from = reinterpret_cast<const Value*>(values) + row * matrix.inputs;
        const bool paired = matrix.format == Format::kBf16;
        for (uint32_t input = 0; input < uint32_t(matrix.inputs); ++input) {
            out[paired ? paired_index(input, column) : input * kPanel + column] = from[input];
        }
    }
}

// The 16 commonest high bytes. Adds the others, and the end of the list, to `escapes`.
Palette choose_palette(const std::vector<uint16_t>& panel, int64_t& escapes) {
    uint32_t counts[4][256] = {};  // neighbours are often equal, and would wait for each other's increment
    for (size_t i = 0; i < panel.size(); ++i) ++counts[i % 4][panel[i] >> 8];
    uint32_t* count = counts[0];
    for (int byte = 0; byte < 256; ++byte) count[byte] += counts[1][byte] + counts[2][byte] + counts[3][byte];
    uint8_t bytes[256];
    std::iota(bytes, bytes + 256, 0);
    std::stable_sort(bytes, bytes + 256, [&](int a, int b) { return count[a] > count[b]; });
    Palette palette{{}, uint32_t(escapes)};
    memcpy(palette.high_bytes, bytes, 16);
    for (int rank = 16; rank < 256; ++rank) escapes += count[bytes[rank]];
    ++escapes;
    return palette;
}

void pack(const std::vector<uint16_t>& panel, const Palette& palette, Escape* escapes, uint8_t* out) {
    uint8_t index_of[256];
    memset(index_of, 16, sizeof index_of);  // its nibble is 0
    for (int index = 0; index < 16; ++index) index_of[palette.high_bytes[index]] = index;
    for (uint32_t group = 0; group < panel.size() / kGroupValues; ++group, out += group_bytes(Format::kPacked)) {
        const uint16_t* values = &panel[group * kGroupValues];
        for (uint32_t i = 0; i < 64; ++i) {
            const int byte = packed_byte(i), first = index_of[values[i] >> 8], second = index_of[values[64 + i] >> 8];
            out[byte] = (first & 15) | second << 4;
            out[64 + byte] = values[i];
            out[128 + byte] = values[64 + i];
            if (first == 16) *escapes++ = group << kEscapeGroupShift | i << 8 | values[i] >> 8;
            if (second == 16) *escapes++ = group << kEscapeGroupShift | (64 + i) << 8 | values[64 + i] >> 8;
        }
    }
    *escapes = kLastEscape;
}

// Returns 0 if packing would not shrink the matrix.
int64_t encode_packed(const Matrix& plain, const uint8_t* values, uint8_t* out) {
    std::vector<uint16_t> panel(plain.groups * kGroupValues);
    std::vector<Palette> palettes;
    int64_t escapes = 0;
    for (int64_t index = 0; index < plain.panels; ++index) {
        gather(plain, values, index, panel.data());
        palettes.push_back(choose_palette(panel, escapes));
    }
    const Matrix matrix = laid_out(plain, Format::kPacked, escapes);
    const bool countable = escapes <= UINT32_MAX && uint32_t(matrix.groups) < kLastEscape >> kEscapeGroupShift;
    if (!countable || total_bytes(matrix) >= total_bytes(plain)) return 0;
    memcpy(out, &matrix, sizeof matrix);
    memcpy(out + sizeof matrix, palettes.data(), palettes.size() * sizeof(Palette));
    for (int64_t index = 0; index < matrix.panels; ++index) {
        gather(plain, values, index, panel.data());
        Escape* list = reinterpret_cast<Escape*>(out + matrix.extras_offset) + palettes[index].first_escape;
        pack(panel, palettes[index], list, out + matrix.panels_offset + index * panel_bytes(matrix));
    }
    return total_bytes(matrix);
}

}  // namespace

int64_t encoded_bytes_at_most(Matrix shape) { return total_bytes(dense(shape)); }

int64_t encode(Matrix shape, const uint8_t* values, uint8_t* out) {
    const Matrix matrix = dense(shape);
    if (shape.format == Format::kPacked) {
        if (const int64_t bytes = encode_packed(matrix, values, out)) return bytes;
    }
    memcpy(out, &matrix, sizeof matrix);
    for (int64_t index = 0; index < matrix.panels; ++index) {
        uint8_t* panel = out + matrix.panels_offset + index * panel_bytes(matrix);
        if (matrix.format == Format::kF32) gather(matrix, values, index, reinterpret_cast<uint32_t*>(panel));
        else gather(matrix, values, index, reinterpret_cast<uint16_t*>(panel));
    }
    return total_bytes(matrix);
}

}  // namespace splitfire
