// AVX-512 BF16, with Intel's tiles for the matmuls of bf16 weights and of attention.
// Everything else is avx512bf16.cpp's own code, called through its table.
#include "avx512bf16.h"

#include "../amx/attention.h"
#include "../amx/check.h"
#include "../amx/matmul.h"
#include "../amx/quantised_attention.h"

namespace splitfire {
namespace {

void stage_input(const StagingTask& task) { task.bf16 ? stage_strips(task) : kAvx512Bf16.stage_input(task); }

void multiply_panel(const PanelTask& task, uint8_t* scratch) {
    switch (task.panel.format) {
        case Format::kBf16: return multiply_on_tiles<Format::kBf16>(task, scratch);
        case Format::kPacked: return multiply_on_tiles<Format::kPacked>(task, scratch);
        case Format::kMxfp4: return multiply_on_tiles<Format::kMxfp4>(task, scratch);
        default: return kAvx512Bf16.multiply_panel(task, scratch);
    }
}

// Runs only the tiles' multiply instruction.
double burn(int64_t rounds) {
    alignas(kLine) const uint8_t zeros[kStepBytes] = {};
    configure_tiles(kAmxRows);
    load_tile<kInputTile>(zeros, kLine);
    load_tile<kLeftTile>(zeros, kPanelStride);
    load_tile<kRightTile>(zeros, kPanelStride);
    const int64_t steps = ceil_div(rounds, 4);  // which take about as long as the vector loop's rounds
    for (int64_t step = 0; step < steps; ++step) {
        Sums<0>::add<kInputTile>();
        Sums<2>::add<kInputTile>();
    }
    return 2.0 * steps * kStripRows * kStepInputs * kPanel;
}

Isa with_tiles(Isa isa) {
    isa.tile_rows = kAmxRows;
    isa.block_rows = kAmxBlockRows;
    isa.stage_input = stage_input;
    isa.multiply_panel = multiply_panel;
    isa.attend = attend_any<AmxAttention, UnpackingTiles>;
    isa.attend_span = attend_span_any<AmxAttention, UnpackingTiles>;
    isa.burn = burn;
    return isa;
}

}  // namespace

const Isa* amx_isa() {
    static const bool usable = request_tiles() && tiles_are_exact();
    static const Isa isa = with_tiles(kAvx512Bf16);
    return usable ? &isa : nullptr;
}

}  // namespace splitfire
