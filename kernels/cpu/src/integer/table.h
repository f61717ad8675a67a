// Included last by each file under dot/ but amx.cpp. Beyond its header under isa/, that has supplied:
//   kDotRows                  the most rows in a tile
//   Weights<kSigned>(levels)  whose dot(inputs, sum) adds to each lane the products of its 4 levels and 4 int8 inputs.
//                             With kSigned, 128 is taken from each level
//   kTakesWideLevels          whether Weights<false> is exact for levels above 127; then kSigned is never needed
//   widen_bytes(bytes)        a vector of int8, as int32
#pragma once
#include "quantise.h"
#include "tile.h"

namespace splitfire {
namespace {

double burn(int64_t rounds) {
    static volatile uint32_t opaque = 0x01020304;
    Ints sums[2 * kDotRows];
    SF_UNROLL for (Ints& sum : sums) sum = Ints{} + int(opaque);
    const Weights<false> weights(Bits{} + opaque);
    for (int64_t round = 0; round < rounds; ++round) {
        SF_UNROLL for (Ints& sum : sums) sum = weights.dot(Bits(sum), sum);
    }
    volatile float kept;
    SF_UNROLL for (const Ints& sum : sums) kept = sum_lanes(Vec(sum));
    (void)kept;
    return 2.0 * rounds * 2 * kDotRows * kLanes * kGroup;
}

constexpr Dot kTable{stage, multiply_panel<multiply_span>, multiply_span, read_output, quantise, burn};

}  // namespace
}  // namespace splitfire
