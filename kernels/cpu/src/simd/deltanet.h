// Gated DeltaNet for a few tokens of one key head. Each token gets the same arithmetic wherever it is among them.
#pragma once
#include "prefetch.h"
#include "rowwise.h"

namespace splitfire {
namespace {

constexpr int kStripVectors = kStrip / kLanes;
// A sum over the keys runs in this many interleaved chains, so that wide vectors do not wait for each other.
constexpr int kKeyChains = kStripVectors < 4 ? 2 : 1;
constexpr float kL2NormEps = 1e-6f;

struct StripRow {
    Vec at[kStripVectors];
};

SF_INLINE float* row_of(const Rows& rows, int64_t row, int head) {
    return rows.data + row * rows.row_stride + head * rows.head_stride;
}

SF_INLINE void prefetch_floats(const float* from, int64_t count) {
    for (int64_t i = 0; i < count; i += kLine / sizeof(float)) __builtin_prefetch(from + i, 0, kToL2);
}

// Runs ahead of a reader of states. A layer's heads are adjacent, and a thread takes them in turn.
SF_INLINE MemoryPrefetcher<kToL2> prefetcher_at(const float* state) {
    return MemoryPrefetcher<kToL2>(reinterpret_cast<const uint8_t*>(state));
}

// log(1 + e^x), as max(x, 0) + 2 atanh(u / (2 + u)) for u = e^-|x|, which keeps its precision where it is tiny.
SF_INLINE Vec softplus(Vec x) {
    const Vec u = power_of_two(-larger(x, -x) * kLog2E), ratio = u / (2 + u), square = ratio * ratio;
    Vec series = splat(2.f / 15);
    SF_UNROLL for (int power = 13; power > 0; power -= 2) series = fused(series, square, splat(2.f / power));
    return fused(series, ratio, larger(Vec{}, x));
}

// Divides by the L2 norm, and multiplies by `scale`.
void l2_norm(float* x, int width, float scale) {
    Vec squares{};
    for (int i = 0; i < width; i += kLanes) {
        const Vec value = load_some(x + i, width - i);
        squares = fused(value, value, squares);
    }
    scale /= __builtin_sqrtf(sum_lanes(squares) + kL2NormEps);
    for (int i = 0; i < width; i += kLanes) store_some(x + i, load_some(x + i, width - i) * scale, width - i);
}

// Writes each token's q, k and v to `mixed`, [token][channel], and moves the convolution's history on.
// kTaps is the convolution's width where that is known, which unrolls its loop, and otherwise 0.
template <int kTaps>
void convolve(const DeltaNet& op, const DeltaNetTask& task, float* window, float* mixed) {
    const int64_t channels = conv_channels(op), history = history_floats(op), heads = op.q.heads;
    const int taps = kTaps ? kTaps : op.conv_taps;
    memcpy(window, task.from, history * sizeof(float));
    const Rows* const parts[] = {&op.q, &op.k, &op.v};
    int64_t first = 0;
    for (const Rows* part : parts) {
        const int width = part->width;
        for (int token = 0; token < task.rows; ++token) {
            const float* inputs = row_of(*part, task.first_row + token, task.head);
            memcpy(window + history + token * channels + first, inputs, width * sizeof(float));
        }
        const float* weights = op.conv_weight + first * heads + task.head * width;
        for (int i = 0; i < width; i += kLanes) {
            for (int token = 0; token < task.rows; ++token) {
                const int64_t at = token * channels + first + i;
                Vec sum{};
                _Pragma("GCC unroll 4") for (int tap = 0; tap < taps; ++tap) {
                    const Vec weight = load_some(weights + tap * heads * channels + i, width - i);
                    sum = fused(weight, load_some(window + at + tap * channels, width - i), sum);
                }
                store_some(mixed + at, silu(sum), width - i);
            }
        }
        first += width;
    }
    memcpy(task.to, window + task.rows * channels, history * sizeof(float));
    for (int token = 0; token < task.rows; ++token) {
        l2_norm(mixed + token * channels, op.key_dim, 1 / __builtin_sqrtf(op.key_dim));
        l2_norm(mixed + token * channels + op.key_dim, op.key_dim, 1);
    }
}

struct Gates {
    float decay[kDeltaNetRows], beta[kDeltaNetRows];
};

Gates gates_of(const DeltaNet& op, const DeltaNetTask& task, int value_head) {
    Gates gates{};
    for (int token = 0; token < task.rows; ++token) {
        gates.decay[token] = row_of(op.a, task.first_row + token, task.head)[value_head];
        gates.beta[token] = row_of(op.b, task.first_row + token, task.head)[value_head];
    }
    const int index = task.head * op.value_heads + value_head;
    const Vec rate = power_of_two(splat(op.a_log[index] * kLog2E)) * -kLog2E;
    for (int i = 0; i < task.rows; i += kLanes) {
        store(gates.decay + i, power_of_two(rate * softplus(load(gates.decay + i) + op.dt_bias[index])));
        store(gates.beta + i, 1 / one_plus_exp_minus(load(gates.beta + i)));
    }
    return gates;
}

// One pass over a strip.
struct Sweep {
    const float* from;
    float* to;
    const float *q, *k, *next_k;
    MemoryPrefetcher<kToL2> ahead;
    float decay;
    StripRow delta, out, recalled;
};

// kUpdates writes S = decay * S + outer(k, delta), and sets out = q @ S. kRecalls sets recalled = next_k @ S.
// A pass that does both serves two tokens, so that a run of tokens takes one pass for each.
template <bool kUpdates, bool kRecalls>
SF_INLINE void sweep(Sweep& pass, int key_dim) {
    StripRow out[kKeyChains] = {}, recalled[kKeyChains] = {};
    const auto visit = [&](int64_t key, int chain) SF_LAMBDA {
        // A strip's first and last pass each prefetch half as much as they read.
        if (kUpdates != kRecalls && key % (2 * kBurstBytes / sizeof(StripRow)) == 0) pass.ahead.burst();
        const Vec k = kUpdates ? splat(pass.k[key]) : Vec{}, q = kUpdates ? splat(pass.q[key]) : Vec{};
        const Vec next_k = kRecalls ? splat(pass.next_k[key]) : Vec{};
        SF_UNROLL for (int i = 0; i < kStripVectors; ++i) {
            Vec state = load(pass.from + key * kStrip + i * kLanes);
            if (kUpdates) {
                state = fused(k, pass.delta.at[i], state * pass.decay);
                store(pass.to + key * kStrip + i * kLanes, state);
                out[chain].at[i] = fused(q, state, out[chain].at[i]);
            }
            if (kRecalls) recalled[chain].at[i] = fused(next_k, state, recalled[chain].at[i]);
        }
    };
    int64_t key = 0;
    for (; key + kKeyChains <= key_dim; key += kKeyChains) {
        SF_UNROLL for (int chain = 0; chain < kKeyChains; ++chain) visit(key + chain, chain);
    }
    if (key < key_dim) visit(key, 0);
    SF_UNROLL for (int i = 0; i < kStripVectors; ++i) {
        pass.out.at[i] = kKeyChains > 1 ? out[0].at[i] + out[kKeyChains - 1].at[i] : out[0].at[i];
        pass.recalled.at[i] = kKeyChains > 1 ? recalled[0].at[i] + recalled[kKeyChains - 1].at[i] : recalled[0].at[i];
    }
}

// Prefetches one strip's share of the activations that follow the recurrence: the token's z and its output, and the
// inputs of the token that has its place in the next task. They lie a whole row apart, too far for the CPU to guess.
SF_INLINE void prefetch_activations(const DeltaNet& op, int64_t row, int head, int column) {
    prefetch_floats(row_of(op.z, row, head) + column, kStrip);
    prefetch_floats(row_of(op.out, row, head) + column, kStrip);
    prefetch_floats(row_of(op.v, row + kDeltaNetRows, head) + column, kStrip);
    if (column >= op.key_dim) return;
    prefetch_floats(row_of(op.q, row + kDeltaNetRows, head) + column, kStrip);
    prefetch_floats(row_of(op.k, row + kDeltaNetRows, head) + column, kStrip);
    __builtin_prefetch(row_of(column ? op.a : op.b, row + kDeltaNetRows, head), 0, kToL2);
}

// Runs the tokens over one strip, which stays in the L1 cache. Each token's output replaces its values in `mixed`.
// The strip is at `offset` in the state, and has `columns` of the key head's values from `column` on.
void run_strip(const DeltaNet& op, const DeltaNetTask& task, const Gates& gates, int64_t offset, int column,
               int columns, float* mixed) {
    const int64_t channels = conv_channels(op), key_dim = op.key_dim;
    const auto ahead = prefetcher_at(task.from + offset);
    Sweep pass{task.from + offset, task.to + offset, nullptr, nullptr, mixed + key_dim, ahead, 0, {}, {}, {}};
    sweep<false, true>(pass, key_dim);
    for (int token = 0; token < task.rows; ++token, mixed += channels, pass.from = pass.to) {
        float* const values = mixed + 2 * key_dim + column;
        if (task.rows > 1) prefetch_activations(op, task.first_row + token, task.head, column);
        pass.q = mixed;
        pass.k = pass.next_k;
        pass.next_k += channels;
        pass.decay = gates.decay[token];
        SF_UNROLL for (int i = 0; i < kStripVectors; ++i) {
            const Vec value = load_some(values + i * kLanes, columns - i * kLanes);
            pass.delta.at[i] = (value - pass.recalled.at[i] * pass.decay) * gates.beta[token];
        }
        token + 1 < task.rows ? sweep<true, true>(pass, key_dim) : sweep<true, false>(pass, key_dim);
        SF_UNROLL for (int i = 0; i < kStripVectors; ++i) {
            store_some(values + i * kLanes, pass.out.at[i], columns - i * kLanes);
        }
    }
}

void gated_deltanet(const DeltaNet& op, const DeltaNetTask& task, float* scratch) {
    const int64_t channels = conv_channels(op), history = history_floats(op);
    const int width = op.value_dim;
    float* const mixed = scratch + history + kDeltaNetRows * channels;
    auto ahead = prefetcher_at(task.from);
    for (int64_t i = 0; i < history; i += kBurstBytes / sizeof(float)) ahead.burst();
    op.conv_taps == 4 ? convolve<4>(op, task, scratch, mixed) : convolve<0>(op, task, scratch, mixed);
    int64_t offset = history;
    for (int value_head = 0; value_head < op.value_heads; ++value_head) {
        const Gates gates = gates_of(op, task, value_head);
        for (int column = 0; column < width; column += kStrip, offset += op.key_dim * kStrip) {
            run_strip(op, task, gates, offset, value_head * width + column, least(width - column, kStrip), mixed);
        }
        for (int token = 0; token < task.rows; ++token) {
            float* const normed = mixed + token * channels + 2 * op.key_dim + value_head * width;
            norm(normed, nullptr, 0, op.norm_weight, width, op.norm_eps, normed);
            const float* z = row_of(op.z, task.first_row + token, task.head) + value_head * width;
            float* const out = row_of(op.out, task.first_row + token, task.head) + value_head * width;
            for (int i = 0; i < width; i += kLanes) {
                store_some(out + i, load_some(normed + i, width - i) * silu(load_some(z + i, width - i)), width - i);
            }
        }
    }
}

}  // namespace
}  // namespace splitfire
