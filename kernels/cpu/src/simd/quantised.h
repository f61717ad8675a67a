// Sources of int4 and FP8 weights. A weight is its value times its scale in fp32 on every instruction set, since
// bf16 would round that product to 8 bits.
#pragma once
#include "sources.h"

namespace splitfire {
namespace {

template <Format format>
constexpr bool kQuantised = format == Format::kInt4 || format == Format::kFp8;

// Values are unpacked by the cheapest route, which leaves them off by a power of two. The scales make up for it.
template <>
struct Group<Format::kInt4> {
    static constexpr float kCorrection = 0x1p-28f;
    const uint8_t* data;
    const Slice<Vec>* scales;  // [slice]
    SF_INLINE Slice<Vec> floats(int input, int slice) const {
        const Bits nibbles = load<Bits>(data + slice * sizeof(Bits));
        const auto value = [&](int nibble) SF_LAMBDA {
            return __builtin_convertvector(Ints(nibbles << (28 - 4 * nibble) & 0xf0000000), Vec);
        };
        return {value(input) * scales[slice].left, value(kGroup + input) * scales[slice].right};
    }
};

// By way of fp16, whose conversion takes no longer for a subnormal.
template <>
struct Group<Format::kFp8> {
    static constexpr float kCorrection = 0x1p8f;
    const uint8_t* data;
    const Slice<Vec>* scales;
    SF_INLINE Slice<Vec> floats(int input, int slice) const {
        typedef int16_t Signed __attribute__((vector_size(sizeof(Shorts))));
        const auto value = [&](int output) SF_LAMBDA {
            const Shorts pairs = load<Shorts>(data + paired_index(input & ~1, output));
            return from_f16(Shorts(Signed(input % 2 ? pairs : pairs << 8) >> 1) & 0xbf80);
        };
        return {value(slice * kLanes) * scales[slice].left, value(kHalfPanel + slice * kLanes) * scales[slice].right};
    }
};

SF_INLINE Slice<Vec> load_scales(const Scaling& scaling, const uint8_t* block, int slice) {
    if (scaling.bytes == 2) {
        const Bits pairs = scaling.shared ? load<uint32_t>(block) + Bits{} : load<Bits>(block + slice * sizeof(Bits));
        return {Vec(pairs << 16), Vec(pairs & 0xffff0000)};
    }
    if (scaling.shared) return {splat(load<float>(block)), splat(load<float>(block + 4))};
    return {load(block + slice * sizeof(Vec)), load(block + slice * sizeof(Vec) + 4 * kHalfPanel)};
}

template <Format format, class Ahead>
struct QuantisedRun {
    static constexpr Format kFormat = format;
    const Panel& panel;
    int first, groups;
    Ahead ahead;

    template <class Use>
    SF_INLINE void each_group(Use use) const {
        constexpr int kBytes = group_bytes(format), kScalesAheadBytes = 1024;
        const Scaling scaling = panel.scaling;
        const int64_t block = first / scaling.groups, block_bytes = int64_t{scaling.groups} * kBytes;
        const uint8_t *at = panel.data + int64_t{first} * kBytes, *end = at + groups * kBytes;
        const uint8_t* stored = panel.scales + block * block_scale_bytes(scaling);
        Ahead prefetcher = ahead;
        for (const uint8_t* stop = panel.data + block * block_bytes; at < end; stored += block_scale_bytes(scaling)) {
            __builtin_prefetch(stored + kScalesAheadBytes);
            Slice<Vec> scales[kSlices];
            SF_UNROLL for (int slice = 0; slice < kSlices; ++slice) {
                const Slice<Vec> loaded = load_scales(scaling, stored, slice);
                scales[slice] = {loaded.left * Group<format>::kCorrection, loaded.right * Group<format>::kCorrection};
            }
            for (stop += least(block_bytes, end - stop); at < stop; at += kBytes) {
                prefetcher.advance();
                use(Group<format>{at, scales});
            }
        }
    }
};

}  // namespace
}  // namespace splitfire
