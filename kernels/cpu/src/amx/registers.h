// How the kernels use the eight tile registers.
//
// Every sum advances in steps of 32 inputs, counted from its first, with one instruction for each step. The rows of a
// tile do not affect each other, so a row has the same bits whatever the tile's height, and whatever lies beside it.
#pragma once
#include "../simd/vector.h"
#include "tiles.h"

namespace splitfire {
namespace {

constexpr int kAmxRows = 16;  // in a full tile, each of one cache line
constexpr int kStepInputs = 32;
constexpr int kStepGroups = kStepInputs / kGroup;
// A step of a kBf16 panel is two tiles side by side, one for each half of the panel. So are its rows of fp32 sums.
constexpr int kPanelStride = 2 * kLine;
constexpr int kStepBytes = kAmxRows * kPanelStride;

// Tiles 0 to 3 hold sums.
constexpr int kInputTile = 4, kOtherInputTile = 5, kLeftTile = 6, kRightTile = 7;

// Gives the tiles of sums and inputs this many rows. Loading a configuration is slow, so the thread's own is kept if it
// fits. It is read from the CPU, since another library may have used the tiles on this thread.
inline void configure_tiles(int rows) {
    struct alignas(kLine) Config {
        uint8_t palette, start_row, reserved[14];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    };
    Config wanted{}, current;
    wanted.palette = 1;
    SF_UNROLL for (int tile = 0; tile <= kRightTile; ++tile) {
        wanted.row_bytes[tile] = kLine;
        wanted.rows[tile] = tile < kLeftTile ? rows : kAmxRows;
    }
    store_tile_config(&current);
    if (memcmp(&current, &wanted, sizeof wanted) != 0) load_tile_config(&wanted);
}

// Rounds a row to bf16, and writes a cache line of it for each step. The last one is padded with zeros.
inline void stage_steps(const float* x, int width, float scale, uint8_t* out, int64_t step_bytes) {
    for (int i = 0; i < width; i += kStepInputs, out += step_bytes) {
        const Vec first = load_some(x + i, width - i), second = load_some(x + i + kLanes, width - i - kLanes);
        store(out, _mm512_cvtne2ps_pbh(second * scale, first * scale));
    }
}

// The sums of up to 16 rows for one panel, in tiles kFirst and kFirst + 1. In memory they are [row][kPanel].
template <int kFirst>
struct Sums {
    static SF_INLINE void zero() {
        zero_tile<kFirst>();
        zero_tile<kFirst + 1>();
    }
    static SF_INLINE void load(const float* from) {
        stream_tile<kFirst>(from, kPanelStride);
        stream_tile<kFirst + 1>(from + kHalfPanel, kPanelStride);
    }
    static SF_INLINE void store(float* to) {
        store_tile<kFirst>(to, kPanelStride);
        store_tile<kFirst + 1>(to + kHalfPanel, kPanelStride);
    }
    // Adds the product of tile kInputs and the weights that are already in their tiles.
    template <int kInputs>
    static SF_INLINE void add() {
        multiply_tiles<kFirst, kInputs, kLeftTile>();
        multiply_tiles<kFirst + 1, kInputs, kRightTile>();
    }
    // Loads a step of a kBf16 panel, and adds its product with tile kInputs.
    template <int kInputs>
    static SF_INLINE void add(const uint8_t* step) {
        load_tile<kLeftTile>(step, kPanelStride);
        multiply_tiles<kFirst, kInputs, kLeftTile>();
        load_tile<kRightTile>(step + kLine, kPanelStride);
        multiply_tiles<kFirst + 1, kInputs, kRightTile>();
    }
};

}  // namespace
}  // namespace splitfire
