// AVX-512 VNNI: one instruction adds 64 products of bytes.
#include "avx512.h"

namespace splitfire {
namespace {

constexpr int kDotRows = 6;
constexpr bool kTakesWideLevels = true;

template <bool>
struct Weights {
    Bits levels;
    SF_INLINE explicit Weights(Bits levels) : levels(levels) {}
    SF_INLINE Ints dot(Bits inputs, Ints sum) const {
        return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(levels), __m512i(inputs)));
    }
};

}  // namespace
}  // namespace splitfire

#include "../integer/table.h"

const splitfire::Dot splitfire::kAvx512VnniDot = kTable;
