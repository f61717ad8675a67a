// AVX-VNNI: the dot product of bytes, on CPUs without AVX-512.
#include "avx2.h"

namespace splitfire {
namespace {

constexpr int kDotRows = 4;
constexpr bool kTakesWideLevels = true;

template <bool>
struct Weights {
    Bits levels;
    SF_INLINE explicit Weights(Bits levels) : levels(levels) {}
    SF_INLINE Ints dot(Bits inputs, Ints sum) const {
        return Ints(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(levels), __m256i(inputs)));
    }
};

}  // namespace
}  // namespace splitfire

#include "../integer/table.h"

const splitfire::Dot splitfire::kAvxVnniDot = kTable;
