// Rounds weights to a rotated format. Each lane has a row of its own and nothing is fused, so every instruction set
// gives the same bytes.
#pragma once
#include "staging.h"

namespace splitfire {
namespace {

constexpr int kMaxBlockInputs = 2 * kRotation;

SF_INLINE Vec magnitude(Vec value) { return Vec(Bits(value) & 0x7fffffff); }
SF_INLINE Vec inverse_or_zero(Vec value) { return magnitude(value) > 0x1p-100f ? 1 / value : Vec{}; }

SF_INLINE Vec nearest_f16(Vec value) {
    const Vec size = magnitude(value) < 65504 ? magnitude(value) : splat(65504);
    const Vec normal = Vec((Bits(size) + 0x1000) & ~0x1fffu), subnormal = size + 0.5f - 0.5f;
    return Vec(Bits(size < 0x1p-14f ? subnormal : normal) | (Bits(value) & 0x80000000));
}

// Returns each lane's value of the largest magnitude.
SF_INLINE Vec peak_of(const Vec* x, int count) {
    Vec peak{};
    for (int i = 0; i < count; ++i) peak = magnitude(x[i]) > magnitude(peak) ? x[i] : peak;
    return peak;
}

inline Vec round_to_8_bits(const Vec* x, int count, Ints* codes) {
    const Vec scale = nearest_f16(magnitude(peak_of(x, count)) / 127), inverse = inverse_or_zero(scale);
    for (int i = 0; i < count; ++i) {
        const Vec value = larger(x[i] * inverse, splat(-127));
        codes[i] = round_to_ints(value < 127 ? value : splat(127)) + kWideZero;
    }
    return scale;
}

// A grid gives a value's nearest level, less the zero, and that level's code. kPeakLevels are where a block's peak may fall.
struct FourBitGrid {
    static constexpr float kPeakLevels[] = {-54, -58, -62, -66, -70, -74, 50, 55, 60, 65};
    float levels[16], bounds[15];

    explicit FourBitGrid(const Coding& coding) {
        for (int code = 0; code < 16; ++code) levels[code] = coding.levels[code] - coding.zero;
        for (int code = 0; code < 15; ++code) bounds[code] = (levels[code] + levels[code + 1]) / 2;
    }
    SF_INLINE Vec level(Vec value) const {
        Vec level = splat(levels[0]);
        SF_UNROLL for (int code = 0; code < 15; ++code) level = value > bounds[code] ? splat(levels[code + 1]) : level;
        return level;
    }
    SF_INLINE Ints code(Vec value) const {
        Ints code{};
        SF_UNROLL for (const float bound : bounds) code -= value > bound;
        return code;
    }
};

template <int kZero>
struct EvenGrid {
    static constexpr float kTop = kZero - 1;
    static constexpr float kPeakLevels[] = {-kTop,        -kTop - 0.3f, -kTop - 0.6f, -kTop - 0.9f, -kTop - 1.2f,
                                            -kTop - 1.5f, -kTop - 1.8f, -kTop - 2.1f, -kTop - 2.4f, -kTop - 2.7f};

    SF_INLINE Ints code(Vec value) const {
        return round_to_ints(larger(value < kTop ? value : splat(kTop), splat(-kZero))) + kZero;
    }
    SF_INLINE Vec level(Vec value) const { return __builtin_convertvector(code(value) - kZero, Vec); }
};

// Tries several scales, refits each by least squares, and keeps the best.
template <class Grid>
SF_INLINE Vec round_to_grid(const Grid& grid, const Vec* x, int count, Ints* codes) {
    const Vec inverse_peak = inverse_or_zero(peak_of(x, count));
    Vec best_scale{}, best_gain{};
    for (const float peak_level : Grid::kPeakLevels) {
        const Vec inverse = inverse_peak * peak_level;
        Vec product{}, power{};
        for (int i = 0; i < count; ++i) {
            const Vec level = grid.level(x[i] * inverse);
            product += level * x[i];
            power += level * level;
        }
        const Vec scale = product * inverse_or_zero(power), gain = scale * product;
        best_scale = gain > best_gain ? scale : best_scale;
        best_gain = larger(gain, best_gain);
    }
    const Vec scale = nearest_f16(best_scale), inverse = inverse_or_zero(scale);
    for (int i = 0; i < count; ++i) codes[i] = grid.code(x[i] * inverse);
    return scale;
}

inline void quantise(const Coding& coding, const float* weights, int rows, int inputs, const float* columns,
                     uint8_t* codes, float* scales) {
    const int64_t stored = stored_inputs(coding, inputs), blocks = ceil_div(stored, coding.block_inputs);
    for (int64_t first_row = 0; first_row < rows; first_row += kLanes) {
        const int lanes = least(rows - first_row, kLanes);
        for (int first = 0; first < stored; first += kMaxBlockInputs) {
            const int count = least(stored - first, kMaxBlockInputs), given = least(inputs - first, count);
            Vec x[kMaxBlockInputs] = {};
            Ints rounded[kMaxBlockInputs];
            for (int lane = 0; lane < lanes; ++lane) {
                for (int i = 0; i < given; ++i) x[i][lane] = weights[(first_row + lane) * inputs + first + i];
            }
            for (int i = 0; i < given; ++i) x[i] *= kRotationScale / columns[first + i];
            for (int i = 0; i < count; i += kRotation) butterflies<kRotation>(x + i);
            for (int i = 0; i < count; i += coding.block_inputs) {
                const int size = least(count - i, coding.block_inputs);
                const Vec scale = coding.bits == 8   ? round_to_8_bits(x + i, size, rounded + i)
                                  : coding.bits == 6 ? round_to_grid(EvenGrid<32>{}, x + i, size, rounded + i)
                                  : coding.bits == 5 ? round_to_grid(EvenGrid<16>{}, x + i, size, rounded + i)
                                                     : round_to_grid(FourBitGrid(coding), x + i, size, rounded + i);
                float* out = scales + first_row * blocks + (first + i) / coding.block_inputs;
                for (int lane = 0; lane < lanes; ++lane) out[lane * blocks] = scale[lane];
            }
            for (int lane = 0; lane < lanes; ++lane) {
                for (int i = 0; i < count; ++i) codes[(first_row + lane) * stored + first + i] = rounded[i][lane];
            }
        }
    }
}

}  // namespace
}  // namespace splitfire
