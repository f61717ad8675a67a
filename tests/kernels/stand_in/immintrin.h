// Stands in for the AVX-512 intrinsics that the kernels use, so that their 16-lane code can run on AVX2.
#pragma once
#include_next <immintrin.h>
#include <stdint.h>
#include <string.h>

#define asm(...)  // its constraints name registers that are not there

namespace stand_in {
namespace {

#define STAND_IN inline __attribute__((always_inline))

template <class Whole, class Half>
union Halves {
    Whole whole;
    Half half[2];
};

template <class Whole, class Half, class Operation, class... Rest>
STAND_IN Whole by_halves(Operation operation, Halves<Whole, Half> first, Rest... rest) {
    first.half[0] = operation(first.half[0], rest.half[0]...);
    first.half[1] = operation(first.half[1], rest.half[1]...);
    return first.whole;
}

using Floats = Halves<__v16sf, __v8sf>;
using Integers = Halves<__v8di, __v4di>;

STAND_IN __v16sf fmadd(__v16sf a, __v16sf b, __v16sf sum) {
    return by_halves([](auto... each) { return _mm256_fmadd_ps(each...); }, Floats{a}, Floats{b}, Floats{sum});
}

// The odd pair is added first. Unlike the instruction, this keeps subnormals.
STAND_IN __v16sf dpbf16(__v16sf sum, __v16su a, __v16su b) {
    return fmadd(__v16sf(a << 16), __v16sf(b << 16), fmadd(__v16sf(a & 0xffff0000), __v16sf(b & 0xffff0000), sum));
}

// To the nearest even. A subnormal becomes zero, and a NaN stays one.
STAND_IN __v16hu cvtneps(__v16su bits) {
    __v16hu result;
    for (int lane = 0; lane < 16; ++lane) {
        const uint32_t value = bits[lane], magnitude = value & 0x7fffffff;
        if (magnitude > 0x7f800000) result[lane] = value >> 16 | 0x40;
        else if (magnitude < 0x00800000) result[lane] = value >> 16 & 0x8000;
        else result[lane] = (value + 0x7fff + (value >> 16 & 1)) >> 16;
    }
    return result;
}

STAND_IN __v8di cvtne2ps(__v16su high, __v16su low) {
    return Halves<__v8di, __v16hu>{.half = {cvtneps(low), cvtneps(high)}}.whole;
}

STAND_IN __v16sf cvtph(__m256i values) {
    Floats result;
    result.half[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(values));
    result.half[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(values, 1));
    return result.whole;
}

STAND_IN __v8di dpbusd(__v16si sum, __v16si levels, __v16si inputs) {
    for (int shift = 0; shift < 32; shift += 8) sum += (levels >> shift & 255) * (inputs << (24 - shift) >> 24);
    return __v8di(sum);
}

STAND_IN __v8di broadcast(__m128i bytes) {
    Integers result;
    result.half[0] = result.half[1] = _mm256_broadcastsi128_si256(bytes);
    return result.whole;
}

}  // namespace
}  // namespace stand_in

// These work within each 16 bytes, at either width.
#define BY_HALVES(name, a, b) \
    stand_in::by_halves([](auto x, auto y) { return _mm256_##name(x, y); }, stand_in::Integers{a}, stand_in::Integers{b})
#define _mm512_shuffle_epi8(a, b) BY_HALVES(shuffle_epi8, a, b)
#define _mm512_subs_epu16(a, b) BY_HALVES(subs_epu16, a, b)
#define _mm512_unpacklo_epi8(a, b) BY_HALVES(unpacklo_epi8, a, b)
#define _mm512_unpackhi_epi8(a, b) BY_HALVES(unpackhi_epi8, a, b)

#define _mm512_dpbusd_epi32(sum, a, b) stand_in::dpbusd(__v16si(sum), __v16si(a), __v16si(b))
#define _mm512_cvtepi8_epi32(bytes) __builtin_convertvector(__v16qs(bytes), __v16si)
#define _mm512_fmadd_ps stand_in::fmadd
#define _mm512_cvtph_ps stand_in::cvtph
#define _mm512_broadcast_i32x4 stand_in::broadcast
#define _mm512_dpbf16_ps(sum, a, b) stand_in::dpbf16(sum, __v16su(a), __v16su(b))
#define _mm512_cvtneps_pbh(values) stand_in::cvtneps(__v16su(values))
#define _mm512_cvtne2ps_pbh(high, low) stand_in::cvtne2ps(__v16su(high), __v16su(low))
