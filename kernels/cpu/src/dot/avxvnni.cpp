// AVX-VNNI: the dot product of bytes, on CPUs without AVX-512.
#include "avx2.h"

namespace splitfire {
namespace {

constexpr int kDotRows = 4;

SF_INLINE Ints add_products(Ints sum, Bits levels, Bits inputs) {
    return Ints(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(levels), __m256i(inputs)));
}

}  // namespace
}  // namespace splitfire

#include "vnni.h"

const splitfire::Dot splitfire::kAvxVnniDot = kTable;
