// For any little-endian CPU: the compiler's generic vectors, and no intrinsics.
#pragma once
constexpr int kLanes = 4, kAccumulators = 8, kDirectRows = 1;
#include "../simd/vector.h"

namespace splitfire {
namespace {

SF_INLINE Vec fused(Vec a, Vec b, Vec sum) { return a * b + sum; }

SF_INLINE Vec from_f16(Shorts values) {
    const Bits bits = __builtin_convertvector(values, Bits), magnitude = (bits & 0x7fff) << 13;
    // The product moves the exponent's bias, and normalises a subnormal.
    const Bits finite = Bits(Vec(magnitude) * 0x1p112f);
    return Vec((magnitude >= 0x7c00 << 13 ? magnitude | 0x7f800000 : finite) | bits >> 15 << 31);
}

SF_INLINE Bits load_palette(const uint8_t* bytes) { return load<Bits>(bytes); }

inline Bits look_up(Bits table, Bits indices) {
    uint8_t levels[16], bytes[16];
    store(levels, table);
    store(bytes, indices);
    for (uint8_t& byte : bytes) byte = levels[byte];
    return load<Bits>(bytes);
}

SF_INLINE Bits minus_or_zero(Bits a, Bits b) {
    typedef uint16_t Halves __attribute__((vector_size(sizeof(Bits))));
    return Bits((Halves(a) - Halves(b)) & Halves(Halves(a) > Halves(b)));
}

inline Slice<Bits> unpack(Bits palette, Bits indices, Bits low) {
    typedef uint8_t Bytes __attribute__((vector_size(16)));
    uint8_t table[16];
    uint16_t values[16];
    store(table, palette);
    for (int i = 0; i < 16; ++i) values[i] = table[Bytes(indices)[i]] << 8 | Bytes(low)[i];
    return load<Slice<Bits>>(values);
}

}  // namespace
}  // namespace splitfire
