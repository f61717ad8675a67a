// Arm's dot product, whose bytes are all signed.
#include "../isa/neon.h"

namespace splitfire {
namespace {

constexpr int kDotRows = 6;
constexpr bool kTakesWideLevels = false;

SF_INLINE Ints widen_bytes(const uint8_t* bytes) {
    return Ints(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(bytes))))));
}

template <bool kSigned>
struct Weights {
    Bits values;
    SF_INLINE explicit Weights(Bits levels) : values(kSigned ? levels ^ 0x80808080 : levels) {}
    SF_INLINE Ints dot(Bits inputs, Ints sum) const {
        return Ints(vdotq_s32(int32x4_t(sum), int8x16_t(values), int8x16_t(inputs)));
    }
};

}  // namespace
}  // namespace splitfire

#include "../integer/table.h"

const splitfire::Dot splitfire::kNeonDot = kTable;
