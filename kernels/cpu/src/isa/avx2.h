// The vectors of AVX2, with FMA and F16C.
#pragma once
#include <immintrin.h>

constexpr int kLanes = 8, kAccumulators = 12, kDirectRows = 4;
#include "../simd/vector.h"

namespace splitfire {
namespace {

SF_INLINE Vec fused(Vec a, Vec b, Vec sum) { return _mm256_fmadd_ps(a, b, sum); }
SF_INLINE Vec from_f16(Shorts values) { return _mm256_cvtph_ps(__m128i(values)); }
SF_INLINE Bits load_palette(const uint8_t* bytes) { return Bits(_mm256_broadcastsi128_si256(load<__m128i>(bytes))); }
SF_INLINE Bits look_up(Bits table, Bits indices) { return Bits(_mm256_shuffle_epi8(__m256i(table), __m256i(indices))); }
SF_INLINE Bits minus_or_zero(Bits a, Bits b) { return Bits(_mm256_subs_epu16(__m256i(a), __m256i(b))); }

SF_INLINE Slice<Bits> unpack(Bits palette, Bits indices, Bits low) {
    const __m256i high = _mm256_shuffle_epi8(__m256i(palette), __m256i(indices));
    return {Bits(_mm256_unpacklo_epi8(__m256i(low), high)), Bits(_mm256_unpackhi_epi8(__m256i(low), high))};
}

}  // namespace
}  // namespace splitfire
