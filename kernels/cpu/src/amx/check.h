// The check that decides whether this process's tiles are used.
#pragma once
#include "registers.h"

namespace splitfire {
namespace {

// Says whether the tiles round as the tests' stand-in does: the even products and the odd ones each make a chain of
// fused multiply-adds from zero, and the two chains are added together before they are added to the sum.
// An emulator that sums in another order would give a worker other bits than its peers of the same name.
inline bool tiles_are_exact() {
    alignas(kLine) uint16_t inputs[kAmxRows][kStepInputs], weights[kAmxRows * 2 * kPanel];
    alignas(kLine) float before[kAmxRows][kPanel], after[kAmxRows][kPanel];
    uint32_t state = 1;
    const auto noise = [&] {  // of either sign, and with 16 exponents, so that nearly every sum is rounded
        state = state * 1664525 + 1013904223;
        return uint16_t(0x3800 | (state >> 16 & 0x87ff));
    };
    const auto widened = [](uint16_t value) {
        const uint32_t bits = uint32_t{value} << 16;
        return load<float>(&bits);
    };
    for (auto& row : inputs) for (uint16_t& input : row) input = noise();
    for (uint16_t& weight : weights) weight = noise();
    for (auto& row : before) for (float& sum : row) sum = widened(noise());

    configure_tiles(kAmxRows);
    load_tile<kInputTile>(inputs, kLine);
    Sums<0>::load(before[0]);
    Sums<0>::add<kInputTile>(reinterpret_cast<const uint8_t*>(weights));
    Sums<0>::store(after[0]);
    release_tiles();

    for (int row = 0; row < kAmxRows; ++row) {
        for (int output = 0; output < kPanel; ++output) {
            float chains[2] = {};
            for (int k = 0; k < kStepInputs; ++k) {
                const float weight = widened(weights[paired_index(k, output)]);
                chains[k % 2] = __builtin_fmaf(widened(inputs[row][k]), weight, chains[k % 2]);
            }
            if (after[row][output] != before[row][output] + (chains[0] + chains[1])) return false;
        }
    }
    return true;
}

}  // namespace
}  // namespace splitfire
