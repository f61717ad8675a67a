// The source of an 8-bit page's codes, which are exact in bf16. Their scales are left to the caller.
#pragma once
#include "prefetch.h"
#include "sources.h"

namespace splitfire {
namespace {

// A lane holds one output's four codes. They are unpacked by the cheapest route, which leaves them too large by a power
// of two. This makes up for it.
template <KvType type>
constexpr float kCodeCorrection = type == KvType::kInt8 ? 0x1p-24f : 0x1p-8f;

#ifdef SF_BF16_DOT
constexpr uint32_t kZeroByte = 0x80;

// Rearranges each lane. A byte of `order` is the number of the byte that goes there, or kZeroByte.
SF_INLINE Bits rearranged(Bits codes, uint32_t order) {
    return Bits(_mm512_shuffle_epi8(__m512i(codes), __m512i(order + Bits(lane_numbers() & 3) * 0x04040404)));
}

SF_INLINE Bits in_top_byte(Bits codes, int input) { return rearranged(codes, input << 24 | kZeroByte * 0x010101); }
#else
SF_INLINE Bits in_top_byte(Bits codes, int input) { return codes << (24 - 8 * input) & 0xff000000; }
#endif

// An e4m3 code is never zero or subnormal, so its bits only have to move.
template <KvType type>
SF_INLINE Vec code_floats(Bits codes, int input) {
    if (type == KvType::kInt8) return __builtin_convertvector(Ints(in_top_byte(codes, input)), Vec);
    return Vec((Bits(Ints(codes << (24 - 8 * input)) >> 4) & 0x87f00000) | 0x40000000);
}

template <KvType type>
struct CodeGroup {
    const uint8_t* data;

    SF_INLINE Slice<Bits> codes(int slice) const {
        return {load<Bits>(data + slice * sizeof(Bits)), load<Bits>(data + slice * sizeof(Bits) + kGroup * kHalfPanel)};
    }
    SF_INLINE Slice<Vec> floats(int input, int slice) const {
        return {code_floats<type>(codes(slice).left, input), code_floats<type>(codes(slice).right, input)};
    }
#ifdef SF_BF16_DOT
    SF_INLINE Slice<Bits> pair(int pair, int slice) const {
        const auto unpacked = [&](Bits four) SF_LAMBDA {
            if (type == KvType::kInt8) {
                return Bits(code_floats<type>(four, 2 * pair)) >> 16 | Bits(code_floats<type>(four, 2 * pair + 1));
            }
            typedef int16_t Halves __attribute__((vector_size(sizeof(Bits))));
            const Halves spread = Halves(rearranged(four, 0x01010000 + pair * 0x02020202));
            return (Bits(spread >> 4) & 0x87f087f0) | 0x40004000;
        };
        return {unpacked(codes(slice).left), unpacked(codes(slice).right)};
    }
#endif
};

// Walks through the codes of pages that will be read later, from one end to the other, for their reader to prefetch.
struct CodesAhead {
    const uint8_t* const* pages;  // at least as many as are read meanwhile
    int64_t page_bytes, offset = kPageScaleBytes;

    // Returns where the next `bytes` start. A page's scales are prefetched here.
    SF_INLINE const uint8_t* take(int64_t bytes) {
        const uint8_t* start = *pages + offset;
        if (offset == kPageScaleBytes) {
            SF_UNROLL for (int at = 0; at < kPageScaleBytes; at += kLine) __builtin_prefetch(*pages + at, 0, kToL2);
        }
        if ((offset += bytes) >= page_bytes) ++pages, offset = kPageScaleBytes;
        return start;
    }
};

// The same groups of codes in each of several pages. It prefetches as many bytes as it reads.
template <KvType type>
struct CodeRun {
    static constexpr Format kFormat = Format::kBf16;
    const uint8_t* const* pages;
    int page_count;
    int64_t offset;
    int groups;
    CodesAhead& ahead;
    int passes = 1;  // that the reader makes. Each prefetches its share, so that memory is busy throughout

    template <class Use>
    SF_INLINE void each_group(Use use) const {
        const int step = kGroupValues / passes;
        for (int page = 0; page < page_count; ++page) {
            const uint8_t *at = pages[page] + offset, *end = at + groups * kGroupValues;
            for (const uint8_t* next = ahead.take(groups * step); at < end; at += kGroupValues, next += step) {
                __builtin_prefetch(next, 0, kToL2);
                __builtin_prefetch(next + step / 2, 0, kToL2);
                use(CodeGroup<type>{at});
            }
        }
    }
};

// Reads two dimensions of a vector of tokens from an 8-bit page, as Bf16Latent does from a bf16 one.
template <KvType type>
struct QuantisedLatent {
    static SF_INLINE void prefetch_next(const uint8_t* page, int dimension) {
        __builtin_prefetch(page + kPageScaleBytes + (dimension + kGroup) * kPanel);
    }

    static SF_INLINE void read(const uint8_t* page, int dimension, int token, Vec& first, Vec& second) {
        const uint8_t* group = page + kPageScaleBytes + dimension / kGroup * kGroupValues;
        const Bits codes = load<Bits>(group + kGroup * token) >> 8 * (dimension % kGroup);
        first = code_floats<type>(codes, 0), second = code_floats<type>(codes, 1);
    }
};

}  // namespace
}  // namespace splitfire
