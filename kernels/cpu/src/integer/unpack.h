// Unpacks codes and scales.
#pragma once
#include "staging.h"

namespace splitfire {
namespace {

// Returns the levels of one group of a quad, as [output][input] in unsigned bytes. `quad` points at the slice's bytes.
template <int kBits>
SF_INLINE Slice<Bits> group_levels(const uint8_t* quad, int group, Bits table) {
    if constexpr (kBits == 8) {
        return {load<Bits>(quad + 2 * group * kLine), load<Bits>(quad + (2 * group + 1) * kLine)};
    } else {
        const Bits nibbles = load<Bits>(quad + group * kLine), left = nibbles & 0x0f0f0f0f, right = nibbles >> 4 & 0x0f0f0f0f;
        if constexpr (kBits == 4) return {look_up(table, left), look_up(table, right)};
        constexpr int kHigh = kBits - 4;
        const int first_bit = 2 * group * kHigh;
        const Bits high = load<Bits>(quad + (kQuadGroups + first_bit / 8) * kLine);
        const auto above_nibble = [&](int bit) SF_LAMBDA {
            return (bit < 4 ? high << (4 - bit) : high >> (bit - 4)) & 0x10101010u * ((1 << kHigh) - 1);
        };
        return {left | above_nibble(first_bit % 8), right | above_nibble(first_bit % 8 + kHigh)};
    }
}

template <int kValue>
struct Constant {
    static constexpr int value = kValue;
};

template <class Visit>
SF_INLINE void with_bits(int bits, Visit visit) {
    switch (bits) {
        case 4: return visit(Constant<4>{});
        case 5: return visit(Constant<5>{});
        case 6: return visit(Constant<6>{});
        default: return visit(Constant<8>{});
    }
}

// Writes [block][output] floats from a span's fp16 scales or offsets, and their multipliers if there are any.
inline void widen_scales(const Coding& coding, const uint8_t* shared, const uint8_t* multipliers, int inputs, float* out) {
    const int blocks_per_scale = coding.scale_inputs / coding.block_inputs;
    for (int first = 0; first < inputs; first += coding.scale_inputs, shared += 2 * kPanel) {
        SF_UNROLL for (int i = 0; i < kPanel; i += kLanes) {
            const Vec scale = from_f16(load<Shorts>(shared + 2 * i));
            if (blocks_per_scale == 1) {
                store(out + i, scale);
                continue;
            }
            for (int at = i; at < blocks_per_scale * kPanel; at += kPanel) {
                store(out + at, scale * __builtin_convertvector(widen_bytes(multipliers + at), Vec));
            }
        }
        multipliers += blocks_per_scale * kPanel;
        out += blocks_per_scale * kPanel;
    }
}

constexpr int kSpanScales = kSpan / kQuad * kPanel;

// Calls visit(first input, span) for each span of a panel. Each asks to prefetch what lies `distance` bytes on.
template <class Visit>
SF_INLINE void each_weight_span(const Matrix& matrix, int panel, int distance, Visit visit) {
    const Coding& coding = coding_of(matrix);
    const uint8_t* at = reinterpret_cast<const uint8_t*>(&matrix) + integer_panel_offset(matrix, panel);
    alignas(kLine) float scales[kSpanScales], offsets[kSpanScales];
    for (int first = 0; first < matrix.groups * kGroup; first += kSpan) {
        const int inputs = least(matrix.groups * kGroup - first, kSpan);
        const SpanLayout layout = span_layout(coding, inputs);
        widen_scales(coding, at, at + layout.multipliers, inputs, scales);
        if (coding.has_offsets) widen_scales(coding, at + layout.offsets, at + layout.offset_multipliers, inputs, offsets);
        visit(first, WeightSpan{coding, at + layout.codes, inputs, scales, coding.has_offsets ? offsets : nullptr,
                                at + distance, int(layout.end)});
        at += layout.end;
    }
}

// One output's weights: a row of the embedding table.
inline void read_output(const Matrix& matrix, int output, float* out) {
    const Coding& coding = coding_of(matrix);
    const float* factors = column_factors(matrix);
    const Bits table = load_palette(coding.levels);
    const int column = output % kPanel, slice = column % kHalfPanel / kLanes;
    each_weight_span(matrix, output / kPanel, 0, [&](int first, const WeightSpan& span) {
        alignas(kLine) float weights[kSpan];
        with_bits(coding.bits, [&](auto bits) {
            for (int i = 0; i < span.inputs; i += kGroup) {
                const uint8_t* quad = span.codes + i / kQuad * quad_bytes(bits.value) + slice * sizeof(Bits);
                const Slice<Bits> both = group_levels<bits.value>(quad, i % kQuad / kGroup, table);
                const uint32_t levels = (column < kHalfPanel ? both.left : both.right)[column % kLanes];
                const int scale = i / coding.block_inputs * kPanel + column;
                for (int k = 0; k < kGroup; ++k) {
                    weights[i + k] = (int(levels >> 8 * k & 255) - coding.zero) * span.scales[scale];
                    if (span.offsets) weights[i + k] += span.offsets[scale];
                }
            }
        });
        if (factors) rotate(weights, span.inputs);
        for (int i = 0; i < least(span.inputs, matrix.inputs - first); ++i) {
            out[first + i] = factors ? weights[i] * factors[first + i] : weights[i];
        }
    });
}

}  // namespace
}  // namespace splitfire
