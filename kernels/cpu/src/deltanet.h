// The operands of Gated DeltaNet. kernels/deltanet.py has the arithmetic, and the layout of a head's state.
#pragma once
#include "layout.h"

namespace splitfire {

constexpr int kStrip = 32;         // columns of a state's matrix that are stored together
constexpr int kDeltaNetRows = 32;  // the most tokens that go over one strip before the next strip's turn

// A row of Batch.state_pages. A negative page is none.
struct StatePages {
    int32_t source, target, snapshot;
};

// cpu/deltanet.py mirrors this, field for field.
struct DeltaNet {
    Rows q, k, v, z, b, a, out;
    const float *conv_weight, *a_log, *dt_bias, *norm_weight;
    const StatePages* pages;
    float* states;  // the layer's, in page 0
    int64_t page_stride;
    int32_t key_dim, value_dim, value_heads, conv_taps;
    float norm_eps;
};

// Up to kDeltaNetRows adjacent tokens of one sequence, for one key head.
struct DeltaNetTask {
    int head, first_row, rows;
    const float* from;  // the head's state before them
    float* to;          // and after them, which may be the same memory
};

static constexpr int64_t conv_channels(const DeltaNet& op) { return 2 * op.key_dim + op.value_heads * op.value_dim; }
static constexpr int64_t history_floats(const DeltaNet& op) { return (op.conv_taps - 1) * conv_channels(op); }
static constexpr int64_t state_floats(const DeltaNet& op) {
    return history_floats(op) + op.value_heads * round_up(op.value_dim, kStrip) * op.key_dim;
}

// The convolution's inputs after their history, and then its outputs.
static constexpr int64_t deltanet_scratch_floats(const DeltaNet& op) {
    return history_floats(op) + 2 * kDeltaNetRows * conv_channels(op);
}

}  // namespace splitfire
