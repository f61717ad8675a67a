// What the integer kernels of AVX-512 VNNI and of AMX share.
#pragma once
#include "../isa/avx512.h"

namespace splitfire {
namespace {

SF_INLINE Ints widen_bytes(const uint8_t* bytes) { return Ints(_mm512_cvtepi8_epi32(load<__m128i>(bytes))); }

}  // namespace
}  // namespace splitfire
