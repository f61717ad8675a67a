// Rows times one panel, a span at a time.
#pragma once
#include "../simd/outputs.h"
#include "unpack.h"

namespace splitfire {
namespace {

// Up to this many rows wait for memory, and prefetch into the L1 cache. More read a span several times, and meanwhile
// bring a later one into the L2 cache.
constexpr int kStreamingRows = 2;
constexpr int kSpanAheadBytes = 20 << 10;

// Returns the running sums of a vector of outputs, with one block's exact sums added.
SF_INLINE Vec with_block(Vec sums, Ints exact, const StagedSpan::Block& inputs, Vec scales) {
    return fused(__builtin_convertvector(exact, Vec), scales * inputs.scale, sums);
}

// Adds what a span's offsets contribute. It needs only the sum of each block of inputs.
inline void add_offsets(const WeightSpan& span, const StagedSpan* inputs, int rows, float* sums) {
    constexpr int kVectors = kPanel / kLanes;
    const int blocks = span.inputs / span.coding.block_inputs;
    for (int row = 0; row < rows; ++row, sums += kPanel) {
        Vec totals[kVectors] = {};
        for (int block = 0; block < blocks; ++block) {
            const Vec sum = splat(inputs[row].blocks[block].sum);
            SF_UNROLL for (int i = 0; i < kVectors; ++i) {
                totals[i] = fused(load(span.offsets + block * kPanel + i * kLanes), sum, totals[i]);
            }
        }
        SF_UNROLL for (int i = 0; i < kVectors; ++i) store(sums + i * kLanes, load(sums + i * kLanes) + totals[i]);
    }
}

template <decltype(Dot::multiply_span) multiply_span>
void multiply_panel(const Matrix& matrix, int panel, const PanelTask& task, uint8_t* scratch) {
    float* sums = reinterpret_cast<float*>(scratch);
    memset(sums, 0, task.rows * kPanel * sizeof(float));
    const int distance = task.rows <= kStreamingRows ? kStreamAheadBytes : kSpanAheadBytes;
    each_weight_span(matrix, panel, distance, [&](int first, const WeightSpan& span) SF_LAMBDA {
        const auto* inputs = reinterpret_cast<const StagedSpan*>(task.staged) + first / kSpan * task.rows;
        multiply_span(span, inputs, task.rows, sums, scratch + kBlockRows * kPanel * sizeof(float));
        if (span.offsets) add_offsets(span, inputs, task.rows, sums);
    });
    write_outputs(task, sums, 0, task.rows);
}

}  // namespace
}  // namespace splitfire
