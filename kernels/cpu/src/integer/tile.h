// The register tile that every integer format runs on. table.h lists what the including file has supplied.
#pragma once
#include "panel.h"

namespace splitfire {
namespace {

// Multiplies kRows rows by one slice of a span. With kSigned, the levels are moved to signed bytes first.
template <int kRows, int kBits, bool kSigned>
__attribute__((noinline)) void tile(const WeightSpan& span, int slice, const StagedSpan* inputs, float* sums,
                                    const uint8_t* ahead, int ahead_step) {
    constexpr int kLocality = kRows <= kStreamingRows ? 3 : 2;
    const Bits table = load_palette(span.coding.levels);
    const uint8_t* quad = span.codes + slice * sizeof(Bits);
    const int count = span.inputs, block_inputs = span.coding.block_inputs;
    const float* scales = span.scales + slice * kLanes;
    sums += slice * kLanes;
    Slice<Vec> totals[kRows];
    SF_UNROLL for (int row = 0; row < kRows; ++row) {
        totals[row] = {load(sums + row * kPanel), load(sums + row * kPanel + kHalfPanel)};
    }
    for (int input = 0, block = 0; input < count; ++block, scales += kPanel) {
        Ints left[kRows], right[kRows];
        SF_UNROLL for (int row = 0; row < kRows; ++row) {
            left[row] = right[row] = Ints{} + (kSigned ? 0 : inputs[row].blocks[block].start);
        }
        const int end = least(input + block_inputs, count);
        do {
            for (int line = 0; line < ahead_step; line += kLine) __builtin_prefetch(ahead + line, 0, kLocality);
            ahead += ahead_step;
            SF_UNROLL for (int group = 0; group < kQuadGroups; ++group) {
                const Slice<Bits> levels = group_levels<kBits>(quad, group, table);
                const Weights<kSigned> left_weights(levels.left), right_weights(levels.right);
                SF_UNROLL for (int row = 0; row < kRows; ++row) {
                    const Bits x = Bits{} + load<uint32_t>(inputs[row].values + input + group * kGroup);
                    left[row] = left_weights.dot(x, left[row]);
                    right[row] = right_weights.dot(x, right[row]);
                }
            }
            quad += quad_bytes(kBits);
        } while ((input += kQuad) < end);
        const Vec left_scales = load(scales), right_scales = load(scales + kHalfPanel);
        SF_UNROLL for (int row = 0; row < kRows; ++row) {
            const StagedSpan::Block staged = inputs[row].blocks[block];
            totals[row].left = with_block(totals[row].left, left[row], staged, left_scales);
            totals[row].right = with_block(totals[row].right, right[row], staged, right_scales);
        }
    }
    SF_UNROLL for (int row = 0; row < kRows; ++row) {
        store(sums + row * kPanel, totals[row].left);
        store(sums + row * kPanel + kHalfPanel, totals[row].right);
    }
}

template <int kMost, int kBits, bool kSigned, class... Arguments>
SF_INLINE void tile_of(int rows, const Arguments&... arguments) {
    if (rows == kMost) tile<kMost, kBits, kSigned>(arguments...);
    else if constexpr (kMost > 1) tile_of<kMost - 1, kBits, kSigned>(rows, arguments...);
}

// Runs all rows over the span, in tiles of nearly equal height that share its prefetching.
template <int kBits, bool kSigned>
SF_INLINE void run_tiles(const WeightSpan& span, const StagedSpan* inputs, int rows, float* sums) {
    const int tiles = ceil_div(rows, kDotRows), quads = span.inputs / kQuad;
    const int step = ceil_div(span.ahead_bytes, tiles * kSlices * quads);
    const uint8_t* ahead = span.ahead;
    for (int index = 0, row = 0; index < tiles; ++index) {
        const int count = ceil_div(rows - row, tiles - index);
        for (int slice = 0; slice < kSlices; ++slice, ahead += step * quads) {
            tile_of<kDotRows, kBits, kSigned>(count, span, slice, inputs + row, sums + row * kPanel, ahead, step);
        }
        row += count;
    }
}

void multiply_span(const WeightSpan& span, const StagedSpan* inputs, int rows, float* sums, uint8_t*) {
    with_bits(span.coding.bits, [&](auto bits) {
        constexpr int kBits = bits.value;
        if constexpr (!kTakesWideLevels && kBits == 4) {
            if (span.coding.zero == kWideZero) return run_tiles<kBits, true>(span, inputs, rows, sums);
        }
        run_tiles<kBits, !kTakesWideLevels && kBits == 8>(span, inputs, rows, sums);
    });
}

}  // namespace
}  // namespace splitfire
