// How a matrix in an integer format lies in memory, and its inputs once staged. kernels/integers.py defines the formats.
//
// The Matrix is followed by its Coding, by its column factors if it is rotated, and by its panels. A panel is a run of
// spans. A block is the inputs that share a scale, and a span holds, for all of its blocks:
//   fp16 scales [block or super-block][output], then as many offsets
//   int8 multipliers [block][output], then as many for the offsets
//   the codes, in quads of 16 inputs
// A quad of 8-bit codes is [group][output][input]. Otherwise it starts with the low 4 bits, as
// [group][output of the left half][input], with the right half in the high nibbles. Further bits follow in the same
// order of bytes, which the groups and their halves fill from the lowest bit up.
#pragma once
#include "../layout.h"

namespace splitfire {

constexpr int kQuad = 16;
constexpr int kQuadGroups = kQuad / kGroup;
constexpr int kRotation = 64;  // the size of the Hadamard matrix
constexpr int kWideZero = 128;  // the zero of the formats whose levels take all 8 bits. Other levels are below it

struct Coding {
    int32_t bits, block_inputs, scale_inputs, zero, has_offsets, rotated;
    uint8_t levels[16];  // of 4-bit codes
};
static_assert(sizeof(Coding) <= kLine);

static constexpr int quad_bytes(int bits) { return kQuad * kPanel * bits / 8; }
static constexpr bool has_multipliers(const Coding& coding) { return coding.scale_inputs > coding.block_inputs; }

static constexpr int stored_inputs(const Coding& coding, int inputs) {
    return coding.rotated ? round_up(inputs, kRotation) : inputs;
}

// Where the parts of one span start, in bytes.
struct SpanLayout {
    int64_t offsets, multipliers, offset_multipliers, codes, end;
};

static constexpr SpanLayout span_layout(const Coding& coding, int64_t inputs) {
    const int64_t scale_bytes = ceil_div(inputs, coding.scale_inputs) * kPanel * 2;
    const int64_t multiplier_bytes = has_multipliers(coding) ? inputs / coding.block_inputs * kPanel : 0;
    const int64_t multipliers = (1 + coding.has_offsets) * scale_bytes;
    const int64_t codes = multipliers + (1 + coding.has_offsets) * multiplier_bytes;
    return {scale_bytes, multipliers, multipliers + multiplier_bytes, codes, codes + inputs / kQuad * quad_bytes(coding.bits)};
}

static inline const Coding& coding_of(const Matrix& matrix) {
    return *reinterpret_cast<const Coding*>(reinterpret_cast<const uint8_t*>(&matrix) + kLine);
}

// Returns the factor of each stored input, or null if the matrix is not rotated.
static inline const float* column_factors(const Matrix& matrix) {
    const uint8_t* factors = reinterpret_cast<const uint8_t*>(&matrix) + matrix.extras_offset;
    return coding_of(matrix).rotated ? reinterpret_cast<const float*>(factors) : nullptr;
}

// Returns a panel's offset from its Matrix. Its spans together take what one span of all the inputs would.
static inline int64_t integer_panel_offset(const Matrix& matrix, int64_t panel) {
    return matrix.panels_offset + panel * span_layout(coding_of(matrix), matrix.groups * kGroup).end;
}

// One span of one row of inputs. A block of rows is staged as [span][row].
struct alignas(kLine) StagedSpan {
    int8_t values[kSpan];
    struct Block {
        float scale;
        int32_t start;  // the values' sum times -zero, from which a sum of levels times values starts
        float sum;      // of the inputs as rounded, which the weights' offset multiplies
    } blocks[kSpan / kQuad];
};

// One span of one panel, with its scales widened.
struct WeightSpan {
    const Coding& coding;
    const uint8_t* codes;
    int inputs;
    const float *scales, *offsets;  // [block][output]; the offsets may be null
    const uint8_t* ahead;           // the memory to prefetch meanwhile
    int ahead_bytes;
};

// One matrix in plain arrays, as in kernels/integer_matrix.py. Those that its format lacks are null.
struct IntegerArrays {
    const uint8_t* codes;
    const uint16_t *scales, *offsets;
    const uint8_t *multipliers, *offset_multipliers;
    const float* columns;
};

}  // namespace splitfire
