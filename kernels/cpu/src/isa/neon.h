// The vectors of Arm's NEON.
#pragma once
#include <arm_neon.h>

constexpr int kLanes = 4, kAccumulators = 24, kDirectRows = 8;
#include "../simd/vector.h"

namespace splitfire {
namespace {

SF_INLINE Vec fused(Vec a, Vec b, Vec sum) { return Vec(vfmaq_f32(float32x4_t(sum), float32x4_t(a), float32x4_t(b))); }
SF_INLINE Vec from_f16(Shorts values) { return Vec(vcvt_f32_f16(float16x4_t(values))); }
SF_INLINE Bits load_palette(const uint8_t* bytes) { return load<Bits>(bytes); }
SF_INLINE Bits look_up(Bits table, Bits indices) { return Bits(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices))); }
SF_INLINE Bits minus_or_zero(Bits a, Bits b) { return Bits(vqsubq_u16(uint16x8_t(a), uint16x8_t(b))); }

SF_INLINE Slice<Bits> unpack(Bits palette, Bits indices, Bits low) {
    const uint8x16_t high = vqtbl1q_u8(uint8x16_t(palette), uint8x16_t(indices));
    return {Bits(vzip1q_u8(uint8x16_t(low), high)), Bits(vzip2q_u8(uint8x16_t(low), high))};
}

}  // namespace
}  // namespace splitfire
