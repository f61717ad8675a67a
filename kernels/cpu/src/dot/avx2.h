// What the integer kernels of AVX2 and of AVX-VNNI share.
#pragma once
#include "../isa/avx2.h"

namespace splitfire {
namespace {

SF_INLINE Ints widen_bytes(const uint8_t* bytes) { return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(bytes)))); }

}  // namespace
}  // namespace splitfire
