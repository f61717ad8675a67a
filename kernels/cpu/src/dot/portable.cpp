// For any little-endian CPU: the compiler's generic vectors, and no intrinsics.
#include "../isa/portable.h"

namespace splitfire {
namespace {

constexpr int kDotRows = 2;
constexpr bool kTakesWideLevels = true;

SF_INLINE Ints widen_bytes(const uint8_t* bytes) {
    return Ints{int8_t(bytes[0]), int8_t(bytes[1]), int8_t(bytes[2]), int8_t(bytes[3])};
}

// A product of two bytes fits in 16 bits, where any vector unit multiplies quickly.
template <bool>
struct Weights {
    typedef int16_t Halves __attribute__((vector_size(sizeof(Bits))));
    Halves even, odd;
    SF_INLINE explicit Weights(Bits levels) : even(Halves(levels & 0x00ff00ff)), odd(Halves(levels >> 8 & 0x00ff00ff)) {}
    SF_INLINE Ints dot(Bits inputs, Ints sum) const {
        const auto pairs = [](Halves products) SF_LAMBDA { return (Ints(Bits(products) << 16) >> 16) + (Ints(products) >> 16); };
        return sum + pairs(even * (Halves(inputs << 8) >> 8)) + pairs(odd * (Halves(inputs) >> 8));
    }
};

}  // namespace
}  // namespace splitfire

#include "../integer/table.h"

const splitfire::Dot splitfire::kPortableDot = kTable;
