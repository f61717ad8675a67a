// One instruction multiplies two pairs of bf16 and adds both to a float, for twice the arithmetic of fp32.
#pragma once
#include "avx512.h"

#define SF_BF16_DOT

namespace splitfire {
namespace {

SF_INLINE Vec fused(Bits a, Bits b, Vec sum) { return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b)); }
SF_INLINE Shorts round_to_bf16(Vec values) { return Shorts(_mm512_cvtneps_pbh(values)); }

}  // namespace
}  // namespace splitfire
