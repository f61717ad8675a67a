// What AVX-512 with and without BF16 share.
#pragma once
#include <immintrin.h>

constexpr int kLanes = 16, kAccumulators = 24, kDirectRows = 12;
#include "../simd/vector.h"

namespace splitfire {
namespace {

SF_INLINE Vec fused(Vec a, Vec b, Vec sum) { return _mm512_fmadd_ps(a, b, sum); }
SF_INLINE Vec from_f16(Shorts values) { return _mm512_cvtph_ps(__m256i(values)); }
SF_INLINE Bits load_palette(const uint8_t* bytes) { return Bits(_mm512_broadcast_i32x4(load<__m128i>(bytes))); }
SF_INLINE Bits look_up(Bits table, Bits indices) { return Bits(_mm512_shuffle_epi8(__m512i(table), __m512i(indices))); }
SF_INLINE Bits minus_or_zero(Bits a, Bits b) { return Bits(_mm512_subs_epu16(__m512i(a), __m512i(b))); }

SF_INLINE Slice<Bits> unpack(Bits palette, Bits indices, Bits low) {
    asm("" : "+v"(low));  // or it is loaded once for each use
    const __m512i high = _mm512_shuffle_epi8(__m512i(palette), __m512i(indices));
    return {Bits(_mm512_unpacklo_epi8(__m512i(low), high)), Bits(_mm512_unpackhi_epi8(__m512i(low), high))};
}

}  // namespace
}  // namespace splitfire
