// Stands in for kernels/cpu/src/amx/tiles.h, with the hardware's exact bits, on any x86 CPU that has FMA.
// Give it to the compiler with -include. Where the hardware would fault, it aborts.
#ifndef SPLITFIRE_AMX_TILES_H
#define SPLITFIRE_AMX_TILES_H
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

namespace splitfire {
namespace {

struct TileUnit {
    struct {
        uint8_t palette, start_row, reserved[14];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } config;
    uint32_t tiles[8][16][16];

    // Only rows of 64 bytes are modelled.
    int rows(int tile) const {
        if (config.palette != 1 || config.row_bytes[tile] != 64 || config.rows[tile] - 1u >= 16) abort();
        return config.rows[tile];
    }
};

inline TileUnit& tile_unit() {
    static thread_local TileUnit unit;
    return unit;
}

inline bool request_tiles() { return true; }
inline bool has_byte_tiles() { return true; }
inline void release_tiles() { tile_unit() = {}; }
inline void store_tile_config(void* config) { memcpy(config, &tile_unit().config, 64); }

inline void load_tile_config(const void* config) {
    release_tiles();
    memcpy(&tile_unit().config, config, 64);
}

template <int kTile>
inline void zero_tile() {
    memset(tile_unit().tiles[kTile], 0, 64 * tile_unit().rows(kTile));
}

template <int kTile>
inline void load_tile(const void* from, int64_t stride) {
    for (int row = 0; row < tile_unit().rows(kTile); ++row) {
        memcpy(tile_unit().tiles[kTile][row], static_cast<const uint8_t*>(from) + row * stride, 64);
    }
}

template <int kTile>
inline void stream_tile(const void* from, int64_t stride) {
    load_tile<kTile>(from, stride);
}

template <int kTile>
inline void store_tile(void* to, int64_t stride) {
    for (int row = 0; row < tile_unit().rows(kTile); ++row) {
        memcpy(static_cast<uint8_t*>(to) + row * stride, tile_unit().tiles[kTile][row], 64);
    }
}

inline float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

// The even products and the odd ones each make a chain from zero. It is not inlined, so that no arithmetic can move
// across the caller's change of the rounding mode.
template <int kSums, int kInputs, int kWeights>
__attribute__((noinline, target("fma"))) void add_chains(TileUnit& unit) {
    // For the test of the check at start: a unit that is right to rounding, but adds in another order.
    static const bool other_order = getenv("STAND_IN_OTHER_ORDER");
    for (int row = 0; row < unit.rows(kSums); ++row) {
        float even[16] = {}, odd[16] = {};
        for (int pair = 0; pair < 16; ++pair) {
            const uint32_t a = unit.tiles[kInputs][row][pair], *b = unit.tiles[kWeights][pair];
            for (int i = 0; i < 16; ++i) {
                even[i] = __builtin_fmaf(float_of(a << 16), float_of(b[i] << 16), even[i]);
                odd[i] = __builtin_fmaf(float_of(a & 0xffff0000), float_of(b[i] & 0xffff0000), odd[i]);
            }
        }
        for (int i = 0; i < 16; ++i) {
            const float before = float_of(unit.tiles[kSums][row][i]);
            const float after = other_order ? before + even[i] + odd[i] : before + (even[i] + odd[i]);
            memcpy(&unit.tiles[kSums][row][i], &after, 4);
        }
    }
}

template <int kSums, int kInputs, int kWeights>
inline void multiply_tiles() {
    static_assert(kSums != kInputs && kSums != kWeights && kInputs != kWeights);
    TileUnit& unit = tile_unit();
    if (unit.rows(kSums) != unit.rows(kInputs) || unit.rows(kWeights) != 16) abort();
    constexpr unsigned kNearestWithoutSubnormals = 0x9fc0;
    const unsigned mode = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(kNearestWithoutSubnormals);
    add_chains<kSums, kInputs, kWeights>(unit);
    __builtin_ia32_ldmxcsr(mode);
}

template <int kSums, int kInputs, int kWeights>
inline void multiply_byte_tiles() {
    static_assert(kSums != kInputs && kSums != kWeights && kInputs != kWeights);
    // For the test of the check at start: a unit that takes the weights for signed.
    static const bool wrong_sign = getenv("STAND_IN_WRONG_SIGN");
    TileUnit& unit = tile_unit();
    if (unit.rows(kSums) != unit.rows(kInputs) || unit.rows(kWeights) != 16) abort();
    for (int row = 0; row < unit.rows(kSums); ++row) {
        for (int k = 0; k < 64; ++k) {
            const int input = int8_t(unit.tiles[kInputs][row][k / 4] >> k % 4 * 8);
            for (int i = 0; i < 16; ++i) {
                const uint8_t weight = unit.tiles[kWeights][k / 4][i] >> k % 4 * 8;
                unit.tiles[kSums][row][i] += input * (wrong_sign ? int8_t(weight) : weight);
            }
        }
    }
}

}  // namespace
}  // namespace splitfire
#endif
