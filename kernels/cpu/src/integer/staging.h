// Rounds a matmul's inputs to int8, after the rotation that its matrix asks for.
#pragma once
#include "../simd/math.h"
#include "dot.h"

namespace splitfire {
namespace {

typedef int8_t Int8s __attribute__((vector_size(kLanes)));

template <int kDistance, class T>
SF_INLINE T swap_lanes(T value) {
    T other{};
    SF_UNROLL for (int lane = 0; lane < kLanes; ++lane) other[lane] = value[lane ^ kDistance];
    return other;
}

// Gives every lane the combination of all.
template <int kDistance = kLanes / 2, class Combine>
SF_INLINE Ints spread(Ints value, Combine combine) {
    if constexpr (kDistance == 0) return value;
    else return spread<kDistance / 2>(combine(value, swap_lanes<kDistance>(value)), combine);
}

template <int kDistance = 1>
SF_INLINE Vec butterflies_in_lanes(Vec value) {
    if constexpr (kDistance == kLanes) {
        return value;
    } else {
        const Bits signs = Bits((lane_numbers() & kDistance) != 0) << 31;
        return butterflies_in_lanes<2 * kDistance>(swap_lanes<kDistance>(value) + Vec(Bits(value) ^ signs));
    }
}

template <int kCount>
SF_INLINE void butterflies(Vec* values) {
    SF_UNROLL for (int distance = 1; distance < kCount; distance *= 2) {
        SF_UNROLL for (int pair = 0; pair < kCount / 2; ++pair) {
            const int low = pair / distance * 2 * distance + pair % distance;
            const Vec a = values[low], b = values[low + distance];
            values[low] = a + b;
            values[low + distance] = a - b;
        }
    }
}

constexpr float kRotationScale = 0.125f;
static_assert(kRotationScale * kRotationScale * kRotation == 1);

// Multiplies each kRotation values by the orthonormal Hadamard matrix, which is its own inverse.
inline void rotate(float* x, int count) {
    constexpr int kVectors = kRotation / kLanes;
    for (float* end = x + count; x < end; x += kRotation) {
        Vec values[kVectors];
        SF_UNROLL for (int i = 0; i < kVectors; ++i) values[i] = butterflies_in_lanes(load(x + i * kLanes));
        butterflies<kVectors>(values);
        SF_UNROLL for (int i = 0; i < kVectors; ++i) store(x + i * kLanes, values[i] * kRotationScale);
    }
}

// To nearest, ties to even, for magnitudes below 2^22.
SF_INLINE Ints round_to_ints(Vec value) { return Ints(value + 0x1.8p23f) - Ints(splat(0x1.8p23f)); }

// Magnitudes are compared as integers, so that a NaN or an infinity reaches the scale, and thus the outputs.
SF_INLINE StagedSpan::Block round_block(const float* x, int count, int zero, int8_t* out) {
    const auto greater = [](Ints a, Ints b) SF_LAMBDA { return a > b ? a : b; };
    Ints peak{}, sum{};
    for (int i = 0; i < count; i += kLanes) peak = greater(peak, load<Ints>(x + i) & 0x7fffffff);
    const float largest = Vec(spread(peak, greater))[0], inverse = largest > 0x1p-100f ? 127 / largest : 0;
    for (int i = 0; i < count; i += kLanes) {
        const Ints rounded = round_to_ints(load(x + i) * inverse) << 24 >> 24;
        store(out + i, __builtin_convertvector(rounded, Int8s));
        sum += rounded;
    }
    const int total = spread(sum, [](Ints a, Ints b) SF_LAMBDA { return a + b; })[0];
    const float scale = largest * (1.f / 127);
    return {scale, -zero * total, scale * total};
}

inline void stage(const Matrix& matrix, const float* values, float scale, StagedSpan* staged, int rows) {
    const Coding& coding = coding_of(matrix);
    const float* factors = column_factors(matrix);
    const int inputs = matrix.groups * kGroup, block_inputs = coding.block_inputs, zero = coding.zero;
    alignas(kLine) float x[kSpan];
    for (int first = 0; first < inputs; first += kSpan, staged += rows) {
        const int count = least(inputs - first, kSpan);
        for (int i = 0; i < count; i += kLanes) {
            const Vec some = load_some(values + first + i, matrix.inputs - first - i) * scale;
            store(x + i, factors ? some * load(factors + first + i) : some);
        }
        if (factors) rotate(x, count);
        StagedSpan::Block* block = staged->blocks;
        for (int i = 0; i < count; i += block_inputs) {
            *block++ = round_block(x + i, least(count - i, block_inputs), zero, staged->values + i);
        }
    }
}

}  // namespace
}  // namespace splitfire
