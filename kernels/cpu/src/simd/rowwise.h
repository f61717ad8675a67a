// Operations on one head of one row.
#pragma once
#include "math.h"

namespace splitfire {
namespace {

SF_INLINE Vec added(Vec x, const float* delta, float scale, int count) { return x + load_some(delta, count) * scale; }

void add(float* x, const float* delta, float scale, int width) {
    for (int i = 0; i < width; i += kLanes) {
        store_some(x + i, added(load_some(x + i, width - i), delta + i, scale, width - i), width - i);
    }
}

void norm(float* x, const float* add, float add_scale, const float* weight, int width, float eps, float* out) {
    Vec squares{};
    for (int i = 0; i < width; i += kLanes) {
        Vec value = load_some(x + i, width - i);
        if (add) store_some(x + i, value = added(value, add + i, add_scale, width - i), width - i);
        squares += value * value;
    }
    const float scale = 1 / __builtin_sqrtf(sum_lanes(squares) / width + eps);
    for (int i = 0; i < width; i += kLanes) {
        const Vec value = load_some(x + i, width - i) * scale;
        store_some(out + i, weight ? value * load_some(weight + i, width - i) : value, width - i);
    }
}

void multiply_by(float* x, float factor, int width) {
    for (int i = 0; i < width; i += kLanes) store_some(x + i, load_some(x + i, width - i) * factor, width - i);
}

void soft_cap(float* x, float cap, int width) {
    for (int i = 0; i < width; i += kLanes) {
        const Vec value = load_some(x + i, width - i), nan_unless_finite = value - value;
        store_some(x + i, 2 * cap / one_plus_exp_minus(value * (2 / cap)) - cap + nan_unless_finite, width - i);
    }
}

// Applies each column's gate, or if `shared`, the one gate.
void gate(float* x, const float* gates, bool shared, const Activation& activation, int width) {
    for (int i = 0; i < width; i += kLanes) {
        const Vec logits = shared ? splat(*gates) : load_some(gates + i, width - i);
        store_some(x + i, gated(logits, load_some(x + i, width - i), activation), width - i);
    }
}

void rope(const float* x, const float* table, int width, bool interleaved, float* out) {
    const int half = width / 2;
    if (interleaved) {
        for (int i = 0; i < half; ++i) {
            const float a = x[2 * i], b = x[2 * i + 1], cos = table[i], sin = table[half + i];
            out[2 * i] = a * cos - b * sin;
            out[2 * i + 1] = b * cos + a * sin;
        }
        return;
    }
    for (int i = 0; i < half; i += kLanes) {
        const int count = half - i;
        const Vec a = load_some(x + i, count), b = load_some(x + half + i, count);
        const Vec cos = load_some(table + i, count), sin = load_some(table + half + i, count);
        store_some(out + i, a * cos - b * sin, count);
        store_some(out + half + i, b * cos + a * sin, count);
    }
}

// Attention multiplies a page's unused slots by zero, so whatever an earlier request left there must be finite.
// A token that overflows still ends in logits that are not finite, through its own residual stream.
void to_finite_bf16(const float* x, int width, uint16_t* out) {
    const Vec limit = splat(0x1.fep127f);
    for (int i = 0; i < width; i += kLanes) {
        store_some(out + i, to_bf16(-larger(-larger(load_some(x + i, width - i), -limit), -limit)), width - i);
    }
}

}  // namespace
}  // namespace splitfire
