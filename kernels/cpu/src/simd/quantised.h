// Sources of int4, FP8 and MXFP4 weights. The first two are a value times a scale in fp32 on every instruction set,
// since bf16 would round that product to 8 bits. MXFP4's are exact in bf16.
#pragma once
#include "sources.h"

namespace splitfire {
namespace {

constexpr int kScalesAheadBytes = 1024;

template <Format format>
constexpr bool kQuantised = format == Format::kInt4 || format == Format::kFp8 || format == Format::kMxfp4;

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

// Each code's bf16 at the largest scale is looked up, and its exponent is then lowered. That saturates for zeros alone.
template <>
struct Group<Format::kMxfp4> {
    const uint8_t* data;
    const Slice<Bits>* scales;  // [slice], as what to subtract from a pair of bf16
    SF_INLINE Slice<Bits> pair(int pair, int slice) const {
        static constexpr uint8_t kHigh[] = {0, 0x7d, 0x7e, 0x7e, 0x7e, 0x7e, 0x7f, 0x7f,
                                            0, 0xfd, 0xfe, 0xfe, 0xfe, 0xfe, 0xff, 0xff};
        static constexpr uint8_t kLow[] = {0, 0x80, 0, 0x40, 0x80, 0xc0, 0, 0x40, 0, 0x80, 0, 0x40, 0x80, 0xc0, 0, 0x40};
        const Bits codes = load<Bits>(data + slice * sizeof(Bits)) >> 4 * pair & 0x0f0f0f0f;
        const Slice<Bits> largest = unpack(load_palette(kHigh), codes, look_up(load_palette(kLow), codes));
        return {minus_or_zero(largest.left, scales[slice].left), minus_or_zero(largest.right, scales[slice].right)};
    }
    SF_INLINE Slice<Vec> floats(int input, int slice) const { return widen(pair(input / 2, slice), input); }
};

SF_INLINE Slice<Vec> load_scales(const Scaling& scaling, const uint8_t* block, int slice) {
    if (scaling.bytes == 2) {
        const Bits pairs = scaling.shared ? load<uint32_t>(block) + Bits{} : load<Bits>(block + slice * sizeof(Bits));
        return {Vec(pairs << 16), Vec(pairs & 0xffff0000)};
    }
    if (scaling.shared) return {splat(load<float>(block)), splat(load<float>(block + 4))};
    return {load(block + slice * sizeof(Vec)), load(block + slice * sizeof(Vec) + 4 * kHalfPanel)};
}

// Returns a slice of a block's scales, as the format's groups take them.
template <Format format>
SF_INLINE auto group_scales(const Scaling& scaling, const uint8_t* block, int slice) {
    if constexpr (format == Format::kMxfp4) {
        const Bits both = __builtin_convertvector(load<Shorts>(block + slice * sizeof(Shorts)), Bits);
        const Bits left = both & 0xff, right = both >> 8;
        return Slice<Bits>{left << 7 | left << 23, right << 7 | right << 23};
    } else {
        const Slice<Vec> loaded = load_scales(scaling, block, slice);
        return Slice<Vec>{loaded.left * Group<format>::kCorrection, loaded.right * Group<format>::kCorrection};
    }
}

template <Format format, class Ahead>
struct QuantisedRun {
    static constexpr Format kFormat = format;
    const Panel& panel;
    int first, groups;
    Ahead ahead;

    template <class Use>
    SF_INLINE void each_group(Use use) const {
        constexpr int kBytes = group_bytes(format);
        const Scaling scaling = panel.scaling;
        const int64_t block = first / scaling.groups, block_bytes = int64_t{scaling.groups} * kBytes;
        const uint8_t *at = panel.data + int64_t{first} * kBytes, *end = at + groups * kBytes;
        const uint8_t* stored = panel.scales + block * block_scale_bytes(scaling);
        Ahead prefetcher = ahead;
        for (const uint8_t* stop = panel.data + block * block_bytes; at < end; stored += block_scale_bytes(scaling)) {
            __builtin_prefetch(stored + kScalesAheadBytes);
            decltype(group_scales<format>(scaling, stored, 0)) scales[kSlices];
            SF_UNROLL for (int slice = 0; slice < kSlices; ++slice) {
                scales[slice] = group_scales<format>(scaling, stored, slice);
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
