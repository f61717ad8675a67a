// Rounds keys and values to 8 bits, as kernels/reference/quantised_kv.py defines it. There is no ISA dispatch, so equal
// floats give equal bytes on every CPU.
constexpr int kLanes = 4;
#include "pages.h"
#include "simd/vector.h"

namespace splitfire {
namespace {

typedef uint8_t Codes __attribute__((vector_size(kLanes)));

constexpr float kLargest = 0x1.fep127f, kLeastPeak = 0x1p-60f;

// A scale must be finite, for the reason given at to_finite_bf16. NaN becomes the lowest value, as it does there.
SF_INLINE Vec load_finite(const float* x, int count) {
    Vec value = load_some(x, count);
    value = value > splat(-kLargest) ? value : splat(-kLargest);
    return value < splat(kLargest) ? value : splat(kLargest);
}

SF_INLINE Vec magnitude(Vec value) { return Vec(Bits(value) & 0x7fffffff); }

// Both round to nearest, ties to even, and leave the code in the low byte.
SF_INLINE Bits to_int8(Vec value) { return Bits(value + 0x1.8p23f); }

SF_INLINE Bits to_normal_e4m3(Vec value) {
    const Vec least_normal = splat(0x1p-6f);
    const Bits bits = Bits(magnitude(value) > least_normal ? magnitude(value) : least_normal);
    return (((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3)) | (Bits(value) >> 24 & 0x80);
}

// Writes the codes of one part of a token, and returns their scale.
float quantise(KvType type, const float* x, int width, uint8_t* codes) {
    Vec peaks = splat(kLeastPeak);
    for (int i = 0; i < width; i += kLanes) {
        const Vec size = magnitude(load_finite(x + i, width - i));
        peaks = size > peaks ? size : peaks;
    }
    float peak = peaks[0];
    for (int lane = 1; lane < kLanes; ++lane) peak = peaks[lane] > peak ? peaks[lane] : peak;
    const float scale = peak / (type == KvType::kInt8 ? 127 : 448);
    for (int i = 0; i < width; i += kLanes) {
        const Vec value = load_finite(x + i, width - i) / scale;
        const Bits rounded = type == KvType::kInt8 ? to_int8(value) : to_normal_e4m3(value);
        store_some(codes + i, __builtin_convertvector(rounded, Codes), width - i);
    }
    return scale;
}

}  // namespace

void quantise_token(const Cache& cache, const float* key, const float* value, uint8_t* token) {
    const int first = first_part_dim(cache), second = second_part_dim(cache);
    const float scales[] = {quantise(cache.type, key, first, token),
                            quantise(cache.type, cache.values_in_keys ? key + first : value, second, token + first)};
    memcpy(token + first + second, scales, sizeof scales);
}

}  // namespace splitfire
