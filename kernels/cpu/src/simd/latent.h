// Weighs values that are a prefix of their keys, as MLA's are, where they lie: in panels whose outputs are the tokens.
// Each lane adds up the positions that fall to it, in ascending order, and the lanes are added last.
#pragma once
#include "tile.h"

namespace splitfire {
namespace {

// Reads two dimensions of a vector of tokens from a bf16 page.
struct Bf16Latent {
    static constexpr int kPairBytes = 4 * kPanel;

    static SF_INLINE void prefetch_next(const uint8_t* page, int dimension) {
        const uint8_t* next = page + (dimension / 2 + 1) * kPairBytes;
        SF_UNROLL for (int at = 0; at < kPairBytes; at += kLine) __builtin_prefetch(next + at);
    }

    static SF_INLINE void read(const uint8_t* page, int dimension, int token, Vec& first, Vec& second) {
        const Bits pair = load<Bits>(page + dimension / 2 * kPairBytes + 4 * token);
        first = Vec(pair << 16), second = Vec(pair & 0xffff0000);
    }
};

// sums[value panel][row][dimension] = weights[row][token] * keys[token][dimension], with fp32 weights.
template <int kRows, class Latent>
__attribute__((noinline)) void weigh_keys(const uint8_t* const* pages, int page_count, int width, const float* weights,
                                          float* sums) {
    for (int dimension = 0; dimension < width; dimension += 2) {
        Vec even[kRows]{}, odd[kRows]{};
        for (int page = 0; page < page_count; ++page) {
            Latent::prefetch_next(pages[page], dimension);
            SF_UNROLL for (int token = 0; token < kPanel; token += kLanes) {
                Vec first, second;
                Latent::read(pages[page], dimension, token, first, second);
                SF_UNROLL for (int row = 0; row < kRows; ++row) {
                    const Vec weight = load(weights + row * kSpan + page * kPanel + token);
                    even[row] = fused(first, weight, even[row]);
                    odd[row] = fused(second, weight, odd[row]);
                }
            }
        }
        float* out = sums + dimension / kPanel * kRows * kPanel + dimension % kPanel;
        SF_UNROLL for (int row = 0; row < kRows; ++row) {
            out[row * kPanel] = sum_lanes(even[row]);
            out[row * kPanel + 1] = sum_lanes(odd[row]);
        }
    }
}

template <int kMost, class Latent>
SF_INLINE void weigh_keys_of(int rows, const uint8_t* const* pages, int page_count, int width, const float* weights,
                             float* sums) {
    if (rows == kMost) weigh_keys<kMost, Latent>(pages, page_count, width, weights, sums);
    else if constexpr (kMost > 1) weigh_keys_of<kMost - 1, Latent>(rows, pages, page_count, width, weights, sums);
}

}  // namespace
}  // namespace splitfire
