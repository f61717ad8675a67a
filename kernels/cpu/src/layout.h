// How matrices and KV pages lie in memory. It is the same for every instruction set.
//
// A panel holds 32 outputs of a matmul, as a run of groups of 4 inputs. One output's sum never leaves its panel,
// and always runs through the inputs in ascending order (on AMX, 32 at a time): that is why no batch or thread count
// changes a bit.
#pragma once
#include "types.h"

namespace splitfire {

constexpr int kPanel = 32;  // outputs in a panel, and tokens in a page
constexpr int kHalfPanel = kPanel / 2;
constexpr int kGroup = 4;
constexpr int kGroupValues = kGroup * kPanel;
constexpr int kSpan = 512;  // inputs, or positions, that one call of a tile covers
constexpr int kSpanGroups = kSpan / kGroup;
constexpr int kLine = 64;

static constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
static constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static constexpr int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }

// What a group is made of:
//   kBf16       [pair of inputs][output][2]
//   kF16, kF32  [input][output]
//   kPacked     64 bytes of palette indices (low nibbles for the first pair, high ones for the second),
//               then 64 low bytes for each pair, all in the order of packed_byte
//   kInt4       [output of the left half][half][input], in two's complement, the low nibble first
//   kFp8        as kBf16, in e4m3
//   kMxfp4      E2M1 codes, laid out as kPacked's palette indices are
// kIntegers has panels of its own, which integer/layout.h describes.
enum class Format : int32_t { kBf16, kF16, kF32, kPacked, kInt4, kFp8, kIntegers, kMxfp4 };

static constexpr int group_bytes(Format format) {
    constexpr int kBits[] = {16, 16, 32, 12, 4, 8, 0, 4};
    return kGroupValues * kBits[int(format)] / 8;
}

// Whether every weight of this format is exactly a bf16.
static constexpr bool holds_bf16(Format format) {
    return format == Format::kBf16 || format == Format::kPacked || format == Format::kMxfp4;
}

// MXFP4's scales are 2^(exponent - 127). Between these exponents, every weight is zero or a normal bf16.
constexpr int kLeastMxfp4Exponent = 2, kMostMxfp4Exponent = 252;

// A quantised panel has scales for each block of its groups. They are fp32 [output], or bf16
// [output of the left half][half], or, if each half of the panel shares one, [half].
// kMxfp4 has a byte for each, in the order of bf16's: kMostMxfp4Exponent less its exponent.
struct Scaling {
    int32_t groups;  // in a block; 0 if the matrix is not quantised
    int32_t bytes;   // of one scale
    int32_t shared;
};

static constexpr int block_scale_bytes(const Scaling& scaling) { return scaling.bytes * (scaling.shared ? 2 : kPanel); }

// Where a value is among the values of a kBf16 panel.
static constexpr int64_t paired_index(int64_t input, int output) {
    return input / 2 * 2 * kPanel + output * 2 + input % 2;
}

// Where value `index` of a kBf16 pair goes in a packed one. Interleaving the low and the high bytes of any 16-byte
// lane then gives 4 outputs of the panel's left half and 4 of its right, whatever the width of the vector.
static constexpr int packed_byte(int index) { return index % 32 / 8 * 16 + index / 32 * 8 + index % 8; }

// A high byte that the palette lacks: group << 15 | index in the kBf16 group << 8 | the byte.
using Escape = uint32_t;
constexpr Escape kLastEscape = ~Escape{0};  // ends each panel's list
constexpr int kEscapeGroupShift = 15;

struct Palette {
    uint8_t high_bytes[16];
    uint32_t first_escape;
};

// The head of an encoded matrix. If packed, a Palette for each panel follows it, and its extras are the escapes.
// If quantised, they are each panel's scales.
// A gated panel has 16 gate outputs in its left half, and their partners in its right.
struct Matrix {
    Format format;
    int32_t outputs, inputs, gated;
    Scaling scaling;
    int32_t panels, groups;  // the groups of one panel
    int32_t unused;          // so that no byte is left to chance
    int64_t extras_offset, panels_offset;
};
static_assert(sizeof(Matrix) <= kLine);

static constexpr int64_t panel_scale_bytes(const Matrix& matrix) {
    return ceil_div(matrix.groups, matrix.scaling.groups) * block_scale_bytes(matrix.scaling);
}

// The row of the unencoded matrix that a panel's column holds, or -1 for padding.
static constexpr int64_t source_row(const Matrix& matrix, int64_t panel, int column) {
    const int width = matrix.gated ? kHalfPanel : kPanel;
    const int64_t output = panel * width + column % width;
    return output < matrix.outputs ? column / width * matrix.outputs + output : -1;
}

// The head of a stack. Each matrix's offset follows it, and then the matrices, each at the start of a cache line.
// They differ in nothing but their values, and in whether packing was worth it.
struct Stack {
    int64_t count;
};

static inline const Matrix& matrix_at(const Stack& stack, int index) {
    const int64_t offset = reinterpret_cast<const int64_t*>(&stack + 1)[index];
    return *reinterpret_cast<const Matrix*>(reinterpret_cast<const uint8_t*>(&stack) + offset);
}

// One panel of one matrix.
struct Panel {
    Format format;
    int groups;
    const uint8_t* data;
    const uint8_t* palette;
    const Escape* escapes;
    const uint8_t* scales;
    Scaling scaling;
};

static inline Panel panel_at(const Matrix& matrix, int64_t index) {
    const auto* base = reinterpret_cast<const uint8_t*>(&matrix);
    const uint8_t* data = base + matrix.panels_offset + index * matrix.groups * group_bytes(matrix.format);
    Panel panel{matrix.format, matrix.groups, data, nullptr, nullptr, nullptr, matrix.scaling};
    if (matrix.format == Format::kPacked) {
        const Palette& palette = reinterpret_cast<const Palette*>(&matrix + 1)[index];
        panel.palette = palette.high_bytes;
        panel.escapes = reinterpret_cast<const Escape*>(base + matrix.extras_offset) + palette.first_escape;
    } else if (matrix.scaling.groups) {
        panel.scales = base + matrix.extras_offset + index * panel_scale_bytes(matrix);
    }
    return panel;
}

// A page of one head is kBf16 panels too, so attention runs on the matmul's tile: first the keys, whose outputs
// are the 32 tokens, then a panel for each 32 dimensions of the values, whose inputs are the tokens.
// Values that are a prefix of the keys have no panels of their own.
//
// An 8-bit page has the same panels, but its groups are codes, [output][input]. A token has two parts, each with a
// scale: its key and its value, or if the values are in the keys, that prefix and the rest, which is then a panel of
// its own at `values_offset`. The page starts with the scales, fp32 [part][token].
struct PageLayout {
    int key_groups, value_panels;
    int64_t values_offset, bytes;
    bool values_in_keys;
    KvType type = KvType::kBf16;
    int rest_groups = 0;  // of an 8-bit key, after the values that are in it
};
constexpr int kValuePanelBytes = kPanel * kPanel * 2;
constexpr int kCodePanelBytes = kPanel * kPanel, kPageScaleBytes = 2 * kPanel * sizeof(float);

static inline int64_t first_part_dim(const Cache& cache) {
    return cache.values_in_keys ? cache.value_dim : cache.key_dim;
}
static inline int64_t second_part_dim(const Cache& cache) {
    return cache.values_in_keys ? cache.key_dim - cache.value_dim : cache.value_dim;
}

static inline PageLayout quantised_page_layout(const Cache& cache) {
    const int key_groups = ceil_div(first_part_dim(cache), kGroup), value_panels = ceil_div(cache.value_dim, kPanel);
    const int rest_groups = cache.values_in_keys ? ceil_div(second_part_dim(cache), kGroup) : 0;
    const int64_t offset = kPageScaleBytes + key_groups * kGroupValues;
    const int64_t bytes = offset + (cache.values_in_keys ? rest_groups * kGroupValues : value_panels * kCodePanelBytes);
    return {key_groups, value_panels, offset, bytes, bool(cache.values_in_keys), cache.type, rest_groups};
}

static inline PageLayout page_layout(const Cache& cache) {
    if (cache.type != KvType::kBf16) return quantised_page_layout(cache);
    const int key_groups = ceil_div(cache.key_dim, kGroup), value_panels = ceil_div(cache.value_dim, kPanel);
    const int64_t key_bytes = key_groups * group_bytes(Format::kBf16);
    const int64_t value_bytes = cache.values_in_keys ? 0 : value_panels * kValuePanelBytes;
    return {key_groups, value_panels, key_bytes, key_bytes + value_bytes, bool(cache.values_in_keys)};
}

// All heads of a page lie together, so a pool costs only the memory that it uses. With an odd number of heads from
// one page to the next, a head's pages do not compete for the same few sets of the CPU's cache.
static inline int64_t page_stride(const Cache& cache) {
    return (cache.layers * cache.heads | 1) * page_layout(cache).bytes;
}

// `unit` is layer * heads + head.
static inline uint8_t* page_at(const Cache& cache, int64_t unit, int64_t page) {
    return cache.data + page * page_stride(cache) + unit * page_layout(cache).bytes;
}

}  // namespace splitfire
