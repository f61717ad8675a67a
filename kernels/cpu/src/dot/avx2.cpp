// AVX2 adds pairs of byte products in 16 bits, which saturate unless the unsigned side stays within 128.
#include "avx2.h"

namespace splitfire {
namespace {

constexpr int kDotRows = 4;
constexpr bool kTakesWideLevels = false;

// A signed weight gives its sign to the input, and keeps its magnitude.
template <bool kSigned>
struct Weights {
    __m256i signs, magnitudes;
    SF_INLINE explicit Weights(Bits levels)
        : signs(__m256i(levels ^ 0x80808080)), magnitudes(kSigned ? _mm256_abs_epi8(signs) : __m256i(levels)) {}
    SF_INLINE Ints dot(Bits inputs, Ints sum) const {
        const __m256i x = kSigned ? _mm256_sign_epi8(__m256i(inputs), signs) : __m256i(inputs);
        sum += Ints(_mm256_madd_epi16(_mm256_maddubs_epi16(magnitudes, x), _mm256_set1_epi16(1)));
        asm("" : "+x"(sum));  // or the sums are regrouped, and the products spilled meanwhile
        return sum;
    }
};

}  // namespace
}  // namespace splitfire

#include "../integer/table.h"

const splitfire::Dot splitfire::kAvx2Dot = kTable;
