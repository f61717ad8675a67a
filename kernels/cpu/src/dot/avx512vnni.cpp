// AVX-512 VNNI: one instruction adds 64 products of bytes.
#include "avx512.h"

namespace splitfire {
namespace {

constexpr int kDotRows = 6;

SF_INLINE Ints add_products(Ints sum, Bits levels, Bits inputs) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(levels), __m512i(inputs)));
}

}  // namespace
}  // namespace splitfire

#include "vnni.h"

const splitfire::Dot splitfire::kAvx512VnniDot = kTable;
