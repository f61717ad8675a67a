// Arithmetic on whole vectors. None of it calls the C library, whose results differ between hosts.
#pragma once
#include "vector.h"

namespace splitfire {
namespace {

constexpr float kLog2E = 1.4426950408889634f;

// Returns `b` if either is NaN.
SF_INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }

SF_INLINE Ints lane_numbers() {
    Ints numbers{};
    SF_UNROLL for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
    return numbers;
}

template <class Combine>
SF_INLINE float reduce(Vec value, Combine combine) {
    SF_UNROLL for (int distance = kLanes / 2; distance; distance /= 2) {
        Vec other{};
        SF_UNROLL for (int lane = 0; lane < kLanes; ++lane) other[lane] = value[lane ^ distance];
        value = combine(value, other);
    }
    return value[0];
}

SF_INLINE float sum_lanes(Vec value) {
    return reduce(value, [](Vec a, Vec b) SF_LAMBDA { return a + b; });
}

SF_INLINE float max_lanes(Vec value) { return reduce(value, larger); }

// 2^x for x up to 127, within 3e-7. It is exactly 1 at 0, and exactly 0 from -127 down.
SF_INLINE Vec power_of_two(Vec x) {
    x = larger(splat(-127), x);
    const Vec rounder = splat(0x1.8p23f + 127);  // leaves the biased exponent in the low bits of the sum
    const Vec rounded = x + rounder, fraction = x - (rounded - rounder);
    Vec power = splat(1.32647272e-3f);
    power = fused(power, fraction, splat(9.67151265e-3f));
    power = fused(power, fraction, splat(5.55073374e-2f));
    power = fused(power, fraction, splat(2.40222421e-1f));
    power = fused(power, fraction, splat(6.93146978e-1f));
    power = fused(power, fraction, splat(1));
    return power * Vec(Bits(rounded) << 23);
}

// The reciprocal of the sigmoid.
SF_INLINE Vec one_plus_exp_minus(Vec x) { return 1 + power_of_two(-larger(splat(-126), x * kLog2E)); }

SF_INLINE Vec silu(Vec x) { return x / one_plus_exp_minus(x); }

// Keeps a NaN.
SF_INLINE Vec at_most(Vec x, float limit) { return x > limit ? splat(limit) : x; }

SF_INLINE Vec gated(Vec gates, Vec values, const Activation& activation) {
    if (__builtin_expect(activation.kind == Activation::kSilu, 1)) return silu(gates) * values;
    Vec logits = gates;
    if (activation.kind == Activation::kGeluTanh) {  // since 1 + tanh(y) is 2 * sigmoid(2 * y)
        constexpr float kTwiceRootOfTwoOverPi = 1.5957691216057308f;
        logits *= fused(gates * gates, splat(0.044715f * kTwiceRootOfTwoOverPi), splat(kTwiceRootOfTwoOverPi));
        values *= gates;
    } else if (activation.kind == Activation::kClampedSwiglu) {
        gates = at_most(gates, activation.limit);
        logits = gates * activation.alpha;
        values = (at_most(larger(splat(-activation.limit), values), activation.limit) + 1) * gates;
    }
    return values / one_plus_exp_minus(logits);
}

// To nearest, ties to even.
SF_INLINE Shorts to_bf16(Vec value) {
#ifdef SF_BF16_DOT
    return round_to_bf16(value);
#else
    const Bits bits = Bits(value);
    return __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, Shorts);
#endif
}

}  // namespace
}  // namespace splitfire
