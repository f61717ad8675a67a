// The single-threaded integer kernels, of which each file under dot/ builds one set for one dot-product instruction.
//
// Inputs are rounded to int8 within each block of one row. A block's sum is an exact integer, and blocks are added in
// order in fp32. So a row has the same bits in any batch, and with any instruction that fuses multiply and add.
#pragma once
#include "../isa.h"
#include "layout.h"

namespace splitfire {

struct Dot {
    // Writes one row's spans, which lie `rows` apart.
    void (*stage)(const Matrix& matrix, const float* values, float scale, StagedSpan* staged, int rows);
    // The task's `panel` is not used.
    void (*multiply_panel)(const Matrix& matrix, int panel, const PanelTask& task, uint8_t* scratch);
    // sums[row][output] += one span's products.
    void (*multiply_span)(const WeightSpan& span, const StagedSpan* inputs, int rows, float* sums, uint8_t* scratch);
    void (*read_output)(const Matrix& matrix, int output, float* out);
    // Rounds [rows][inputs] weights to a rotated format. The scales come as floats that fp16 holds exactly.
    void (*quantise)(const Coding& coding, const float* weights, int rows, int inputs, const float* columns,
                     uint8_t* codes, float* scales);
    // Runs only the dot-product instruction, and returns the multiplications and additions done.
    double (*burn)(int64_t rounds);
};

extern const Dot kPortableDot, kAvx2Dot, kAvxVnniDot, kAvx512VnniDot, kNeonDot;

// Returns the AMX kernels, or null if this process cannot use them. Call it only if amx_isa() has succeeded.
const Dot* amx_dot();

// Returns the set of this name, or null if this CPU lacks it.
const Dot* supported_dot(const char* name);

}  // namespace splitfire
