// Multiplies an 8-bit page's codes on the tiles, by unpacking a few steps at a time to bf16 in front of them.
#pragma once
#include "../simd/quantised_attention.h"
#include "registers.h"

namespace splitfire {
namespace {

struct UnpackingTiles {
    static void prepare(int rows) { configure_tiles(rows); }

    // A page's values are one step, so the sums do not depend on the page that a task starts at.
    template <class Source>
    static void multiply(int, const Source& codes, const uint8_t* inputs, float* sums, bool resume) {
        constexpr int kSteps = 4, kBytes = group_bytes(Format::kBf16);
        alignas(kLine) uint8_t unpacked[kSteps * kStepBytes];
        int filled = 0;
        const auto drain = [&]() SF_LAMBDA {
            for (int at = 0; at < filled; at += kStepBytes, inputs += kLine) {
                load_tile<kInputTile>(inputs, kRowBytes<Format::kBf16>);
                Sums<0>::add<kInputTile>(unpacked + at);
            }
            filled = 0;
        };
        if (resume) Sums<0>::load(sums);
        else Sums<0>::zero();
        codes.each_group([&](const auto& group) SF_LAMBDA {
            copy_group<Format::kBf16>(group, unpacked + filled);
            if ((filled += kBytes) == sizeof unpacked) drain();
        });
        memset(unpacked + filled, 0, round_up(filled, kStepBytes) - filled);
        drain();
        Sums<0>::store(sums);
    }
};

}  // namespace
}  // namespace splitfire
