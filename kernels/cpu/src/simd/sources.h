// Where a tile's weights come from. A source calls `use(group)` for each of its groups, in order.
#pragma once
#include "math.h"

namespace splitfire {
namespace {

#ifdef SF_BF16_DOT
constexpr bool kBf16Dot = true;
#else
constexpr bool kBf16Dot = false;
#endif

// A group gives a slice of one input's weights as floats; those of bf16 also give two inputs' at once, as bits.
template <Format format>
struct Group;

SF_INLINE Slice<Vec> widen(Slice<Bits> pair, int input) {
    if (input % 2) return {Vec(pair.left & 0xffff0000), Vec(pair.right & 0xffff0000)};
    return {Vec(pair.left << 16), Vec(pair.right << 16)};
}

template <>
struct Group<Format::kBf16> {
    const uint8_t* data;
    SF_INLINE Slice<Bits> pair(int pair, int slice) const {
        const uint8_t* left = data + 4 * (pair * kPanel + slice * kLanes);
        return {load<Bits>(left), load<Bits>(left + 4 * kHalfPanel)};
    }
    SF_INLINE Slice<Vec> floats(int input, int slice) const { return widen(pair(input / 2, slice), input); }
};

template <>
struct Group<Format::kPacked> {
    const uint8_t* data;
    Bits palette;
    SF_INLINE Slice<Bits> pair(int pair, int slice) const {
        const uint8_t* indices = data + slice * sizeof(Bits);
        return unpack(palette, load<Bits>(indices) >> 4 * pair & 0x0f0f0f0f, load<Bits>(indices + (1 + pair) * 64));
    }
    SF_INLINE Slice<Vec> floats(int input, int slice) const { return widen(pair(input / 2, slice), input); }
};

template <>
struct Group<Format::kF16> {
    const uint8_t* data;
    SF_INLINE Slice<Vec> floats(int input, int slice) const {
        const uint8_t* left = data + 2 * (input * kPanel + slice * kLanes);
        return {from_f16(load<Shorts>(left)), from_f16(load<Shorts>(left + 2 * kHalfPanel))};
    }
};

template <>
struct Group<Format::kF32> {
    const uint8_t* data;
    SF_INLINE Slice<Vec> floats(int input, int slice) const {
        const uint8_t* left = data + 4 * (input * kPanel + slice * kLanes);
        return {load(left), load(left + 4 * kHalfPanel)};
    }
};

template <Format format>
constexpr bool kPaired = kBf16Dot && holds_bf16(format);

// Writes a group out as kBf16 or as kF32.
template <Format to, class From>
SF_INLINE void copy_group(const From& group, uint8_t* out) {
    constexpr int kRows = to == Format::kBf16 ? 2 : kGroup;
    SF_UNROLL for (int row = 0; row < kRows; ++row) {
        SF_UNROLL for (int slice = 0; slice < kSlices; ++slice) {
            const auto put = [&](auto values) SF_LAMBDA {
                store(out + 4 * (row * kPanel + slice * kLanes), values.left);
                store(out + 4 * (row * kPanel + slice * kLanes + kHalfPanel), values.right);
            };
            if constexpr (to == Format::kBf16) put(group.pair(row, slice));
            else put(group.floats(row, slice));
        }
    }
}

// Asks for memory that will be needed later, a little with each group, so that loading overlaps arithmetic.
template <int kLines, int kLocality>
struct Prefetcher {
    const uint8_t* next;
    int64_t step;
    SF_INLINE void advance() {
        SF_UNROLL for (int line = 0; line < kLines; ++line) __builtin_prefetch(next + line * kLine, 0, kLocality);
        next += step;
    }
};

template <Format format, class Ahead>
struct Run {
    static constexpr Format kFormat = format;
    const uint8_t* data;
    int groups;
    Ahead ahead;

    template <class Use>
    SF_INLINE void each_group(Use use) const {
        Ahead prefetcher = ahead;
        for (const uint8_t *at = data, *end = data + groups * group_bytes(format); at < end; at += group_bytes(format)) {
            prefetcher.advance();
            use(Group<format>{at});
        }
    }
};

// Between escapes a packed group is unpacked in registers. A group with an escape is patched on the stack.
template <class Ahead>
struct PackedRun {
    static constexpr Format kFormat = Format::kPacked;
    const Panel& panel;
    int first, groups;
    const Escape* escapes;  // the first in or after group `first`
    Ahead ahead;

    template <class Use>
    SF_INLINE void each_group(Use use) const {
        constexpr int kBytes = group_bytes(kFormat);
        const Bits palette = load_palette(panel.palette);
        const uint8_t *at = panel.data + int64_t{first} * kBytes, *end = at + groups * kBytes;
        Ahead prefetcher = ahead;
        for (const Escape* escape = escapes;; at += kBytes) {
            const uint32_t patched = *escape >> kEscapeGroupShift;
            for (const uint8_t* stop = panel.data + least(patched, first + groups) * kBytes; at < stop; at += kBytes) {
                prefetcher.advance();
                use(Group<kFormat>{at, palette});
            }
            if (at == end) return;
            alignas(kLine) uint8_t dense[group_bytes(Format::kBf16)];
            copy_group<Format::kBf16>(Group<kFormat>{at, palette}, dense);
            for (; *escape >> kEscapeGroupShift == patched; ++escape) dense[(*escape >> 8 & 127) * 2 + 1] = *escape;
            prefetcher.advance();
            use(Group<Format::kBf16>{dense});
        }
    }
};

// One panel of values in each of several pages.
struct PagedRun {
    static constexpr Format kFormat = Format::kBf16;
    const uint8_t* const* pages;
    int page_count;
    int64_t offset;
    const uint8_t* const* ahead;  // for each page, the one to prefetch the same panel of

    template <class Use>
    SF_INLINE void each_group(Use use) const {
        constexpr int kBytes = group_bytes(kFormat);
        for (int page = 0; page < page_count; ++page) {
            using Ahead = Prefetcher<kBytes / kLine, 3>;
            Run<kFormat, Ahead>{pages[page] + offset, kPanel / kGroup, {ahead[page] + offset, kBytes}}.each_group(use);
        }
    }
};

}  // namespace
}  // namespace splitfire
