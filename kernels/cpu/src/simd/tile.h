// The register tile that matmuls and attention run on without AMX. The including file has defined kAccumulators.
#pragma once
#include "sources.h"

namespace splitfire {
namespace {

constexpr int kTileRows = kAccumulators / 2;
static_assert(kTileRows <= kMaxTileRows);

// The bytes of one input, and of a row of them, when staged for weights of this format.
template <Format format>
constexpr int kInputBytes = kPaired<format> ? 2 : 4;
template <Format format>
constexpr int kRowBytes = kSpan * kInputBytes<format>;

SF_INLINE void stage(uint8_t* row, int index, Vec values, bool bf16) {
    if (bf16) store(row + 2 * index, to_bf16(values));
    else store(row + 4 * index, values);
}

// Lays a row out as tiles read it: in spans, and padded with zeros to whole groups.
inline void stage_row(const float* x, int width, float scale, bool bf16, uint8_t* staged, int64_t span_bytes) {
    for (int first = 0; first < width; first += kSpan, staged += span_bytes) {
        const int count = least(width - first, kSpan);
        for (int i = 0; i < count; i += kLanes) stage(staged, i, load_some(x + first + i, count - i) * scale, bf16);
    }
}

// With few rows, more slices at once keep enough sums in flight.
constexpr int slices_at_once(int rows) {
    int slices = kSlices;
    while (slices > 1 && 2 * rows * slices > kAccumulators * 2 / 3) slices /= 2;
    return slices;
}

// sums[row][output] (+)= inputs[row][k] * weights[k][output], for k ascending.
template <int kRows, class Source>
__attribute__((noinline)) void tile(const Source& source, const uint8_t* inputs, float* sums, bool resume) {
    constexpr Format kFormat = Source::kFormat;
    constexpr int kWide = slices_at_once(kRows);
    for (int first = 0; first < kSlices; first += kWide) {
        Vec left[kRows][kWide], right[kRows][kWide];
        const auto each_sum = [&](auto visit) SF_LAMBDA {
            SF_UNROLL for (int row = 0; row < kRows; ++row) {
                SF_UNROLL for (int s = 0; s < kWide; ++s) {
                    visit(left[row][s], sums + row * kPanel + (first + s) * kLanes);
                    visit(right[row][s], sums + row * kPanel + (first + s) * kLanes + kHalfPanel);
                }
            }
        };
        if (resume) each_sum([](Vec& sum, const float* at) SF_LAMBDA { sum = load(at); });
        else each_sum([](Vec& sum, const float*) SF_LAMBDA { sum = Vec{}; });

        const uint8_t* x = inputs;
        // A step takes 4 bytes of each row: one float, or a pair of bf16.
        constexpr int kSteps = kGroup * kInputBytes<kFormat> / 4;
        source.each_group([&](const auto& group) SF_LAMBDA {
            SF_UNROLL for (int step = 0; step < kSteps; ++step, x += 4) {
                SF_UNROLL for (int s = 0; s < kWide; ++s) {
                    const auto multiply = [&](auto weights) SF_LAMBDA {
                        SF_UNROLL for (int row = 0; row < kRows; ++row) {
                            const auto input = decltype(weights.left)(splat(load<float>(x + row * kRowBytes<kFormat>)));
                            left[row][s] = fused(weights.left, input, left[row][s]);
                            right[row][s] = fused(weights.right, input, right[row][s]);
                        }
                    };
                    if constexpr (kPaired<kFormat>) multiply(group.pair(step, first + s));
                    else multiply(group.floats(step, first + s));
                }
            }
        });
        each_sum([](Vec& sum, float* at) SF_LAMBDA { store(at, sum); });
    }
}

template <int kMost, class Source>
SF_INLINE void tile_of(int rows, const Source& source, const uint8_t* inputs, float* sums, bool resume) {
    if (rows == kMost) tile<kMost>(source, inputs, sums, resume);
    else if constexpr (kMost > 1) tile_of<kMost - 1>(rows, source, inputs, sums, resume);
}

}  // namespace
}  // namespace splitfire
