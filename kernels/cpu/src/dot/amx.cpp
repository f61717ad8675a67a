// AVX-512 VNNI, with Intel's tiles for each 16 rows. A block's sums are exact on both, so the bits are the same.
#include "avx512.h"

#include "../amx/registers.h"
#include "../integer/panel.h"

namespace splitfire {
namespace {

constexpr int kTileInputs = kAmxRows * kGroup;  // that one instruction multiplies
constexpr int kGroupBytes = kGroup * kPanel;    // of unpacked levels

// Unpacks a span to bytes, as [group][output][input]. Each block is followed by zeros up to a whole tile.
inline const uint8_t* unpacked_levels(const WeightSpan& span, uint8_t* out) {
    const int block_inputs = span.coding.block_inputs;
    if (span.coding.bits == 8 && block_inputs >= kTileInputs) return span.codes;
    const Bits table = load_palette(span.coding.levels);
    const int padding_bytes = most(kTileInputs - block_inputs, 0) * kPanel;
    uint8_t* at = out;
    with_bits(span.coding.bits, [&](auto bits) {
        const uint8_t* quad = span.codes;
        for (int input = kQuad; input <= span.inputs; input += kQuad, quad += quad_bytes(bits.value)) {
            SF_UNROLL for (int group = 0; group < kQuadGroups; ++group, at += kGroupBytes) {
                store(at, group_levels<bits.value>(quad, group, table));
            }
            if (input & (block_inputs - 1)) continue;
            for (const uint8_t* end = at + padding_bytes; at < end; at += kLine) store(at, Bits{});
        }
    });
    return out;
}

// Leaves one block's sums for 16 rows in tiles kFirst and kFirst + 1, and moves `levels` past the block.
template <int kFirst>
SF_INLINE void multiply_block(const StagedSpan* inputs, int first, int end, const uint8_t*& levels) {
    Sums<kFirst>::zero();
    for (int input = first; input < end; input += kTileInputs, levels += kStepBytes) {
        load_tile<kInputTile>(inputs->values + input, sizeof(StagedSpan));
        load_tile<kLeftTile>(levels, kPanelStride);
        multiply_byte_tiles<kFirst, kInputTile, kLeftTile>();
        load_tile<kRightTile>(levels + kLine, kPanelStride);
        multiply_byte_tiles<kFirst + 1, kInputTile, kRightTile>();
    }
}

// The vector units scale each block's sums while the tiles multiply the next block.
inline void multiply_strip(const WeightSpan& span, const uint8_t* levels, const StagedSpan* inputs, float* sums) {
    const int block_inputs = span.coding.block_inputs, blocks = ceil_div(span.inputs, block_inputs);
    alignas(kLine) float exact[2][kAmxRows * kPanel];  // int32, as the tiles store them
    for (int block = 0; block <= blocks; ++block) {
        const int first = block * block_inputs, end = least(first + block_inputs, span.inputs);
        if (block < blocks) {
            if (block % 2) multiply_block<2>(inputs, first, end, levels);
            else multiply_block<0>(inputs, first, end, levels);
        }
        for (int row = 0; block && row < kAmxRows; ++row) {
            const StagedSpan::Block staged = inputs[row].blocks[block - 1];
            SF_UNROLL for (int i = 0; i < kPanel; i += kLanes) {
                const Ints sum = load<Ints>(exact[(block - 1) % 2] + row * kPanel + i) + staged.start;
                float* at = sums + row * kPanel + i;
                store(at, with_block(load(at), sum, staged, load(span.scales + (block - 1) * kPanel + i)));
            }
        }
        if (block < blocks) block % 2 ? Sums<2>::store(exact[1]) : Sums<0>::store(exact[0]);
    }
}

// Blocks of 16 inputs would leave three quarters of each tile empty, so they stay on the vector units.
void multiply_span(const WeightSpan& span, const StagedSpan* inputs, int rows, float* sums, uint8_t* scratch) {
    const int tiled_rows = span.coding.block_inputs > kQuad ? rows - rows % kAmxRows : 0;
    if (tiled_rows) {
        configure_tiles(kAmxRows);
        const uint8_t *levels = unpacked_levels(span, scratch), *ahead = span.ahead;
        const int share_bytes = ceil_div(span.ahead_bytes, tiled_rows / kAmxRows);
        for (int row = 0; row < tiled_rows; row += kAmxRows, ahead += share_bytes) {
            for (int line = 0; line < share_bytes; line += kLine) __builtin_prefetch(ahead + line, 0, 2);
            multiply_strip(span, levels, inputs + row, sums + row * kPanel);
        }
    }
    if (rows > tiled_rows) {
        kAvx512VnniDot.multiply_span(span, inputs + tiled_rows, rows - tiled_rows, sums + tiled_rows * kPanel, scratch);
    }
}

// Says whether the tiles give the vector units' bits on a span of noise.
inline bool byte_tiles_are_exact() {
    constexpr int kInputs = 3 * kTileInputs;
    uint32_t state = 1;
    const auto noise = [&] { return (state = state * 1664525 + 1013904223) >> 24; };
    alignas(kLine) uint8_t codes[kInputs * kPanel];
    alignas(kLine) float scales[2 * kPanel], tiled[kAmxRows * kPanel] = {}, expected[kAmxRows * kPanel] = {};
    StagedSpan inputs[kAmxRows];
    for (uint8_t& code : codes) code = noise();
    for (float& scale : scales) scale = noise();
    for (StagedSpan& row : inputs) {
        for (int8_t& value : row.values) value = noise();
        for (StagedSpan::Block& block : row.blocks) block = {float(noise()), int(noise()), 0};
    }
    const Coding coding{8, 2 * kTileInputs, 2 * kTileInputs, kWideZero, 0, 0, {}};
    const WeightSpan span{coding, codes, kInputs, scales, nullptr, codes, 0};
    multiply_span(span, inputs, kAmxRows, tiled, nullptr);
    release_tiles();
    kAvx512VnniDot.multiply_span(span, inputs, kAmxRows, expected, nullptr);
    return memcmp(tiled, expected, sizeof tiled) == 0;
}

Dot with_tiles(Dot dot) {
    dot.multiply_panel = multiply_panel<multiply_span>;
    dot.multiply_span = multiply_span;
    return dot;
}

}  // namespace

const Dot* amx_dot() {
    static const bool usable = has_byte_tiles() && byte_tiles_are_exact();
    static const Dot dot = with_tiles(kAvx512VnniDot);
    return usable ? &dot : nullptr;
}

}  // namespace splitfire
