// Loops that meet the machine's limits, for the benchmarks to measure the kernels against.
#pragma once
#include "tile.h"

namespace splitfire {
namespace {

double burn(int64_t rounds) {
    static volatile float opaque = 1e-3f;
    Vec sums[kAccumulators];
    SF_UNROLL for (int i = 0; i < kAccumulators; ++i) sums[i] = splat(opaque);
    const Vec a = splat(opaque);
    for (int64_t round = 0; round < rounds; ++round) {
        SF_UNROLL for (int i = 0; i < kAccumulators; ++i) {
#ifdef SF_BF16_DOT
            sums[i] = fused(Bits(a), Bits(a), sums[i]);
#else
            sums[i] = fused(sums[i], a, a);
#endif
        }
    }
    SF_UNROLL for (int i = 1; i < kAccumulators; ++i) sums[0] += sums[i];
    volatile float kept = sum_lanes(sums[0]);
    (void)kept;
    return 2.0 * rounds * kAccumulators * kLanes * (kBf16Dot ? 2 : 1);
}

uint32_t stream(const uint8_t* data, int64_t bytes) {
    Bits seen{};
    for (const uint8_t* end = data + bytes; data + kLine <= end; data += kLine) {
        __builtin_prefetch(data + 4096);
        SF_UNROLL for (int i = 0; i < kLine; i += sizeof(Bits)) seen ^= load<Bits>(data + i);
    }
    uint32_t result = 0;
    for (int lane = 0; lane < kLanes; ++lane) result ^= seen[lane];
    return result;
}

}  // namespace
}  // namespace splitfire
