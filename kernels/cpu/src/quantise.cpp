// Lays an int4, FP8 or MXFP4 matrix out in panels, with its values and scales unchanged. layout.h describes the result.
#include <cstring>

#include "ops.h"

namespace splitfire {
namespace {

Matrix laid_out(Matrix shape) {
    shape.panels = ceil_div(shape.outputs, shape.gated ? kHalfPanel : kPanel);
    shape.groups = ceil_div(shape.inputs, kGroup);
    shape.extras_offset = kLine;
    shape.panels_offset = round_up(kLine + shape.panels * panel_scale_bytes(shape), kLine);
    return shape;
}

void put_values(Format format, const uint8_t* row, int inputs, int column, uint8_t* panel) {
    if (format == Format::kFp8) {
        for (int input = 0; input < inputs; ++input) panel[paired_index(input, column)] = row[input];
        return;
    }
    uint8_t* first = panel + column % kHalfPanel * 4 + column / kHalfPanel * 2;
    for (uint32_t input = 0; input < uint32_t(inputs); ++input) {
        first[input / kGroup * group_bytes(Format::kInt4) + input % kGroup / 2] |= (row[input] & 15) << input % 2 * 4;
    }
}

void put_scales(const Scaling& scaling, const float* row, int blocks, int column, uint8_t* out) {
    const int half = column / kHalfPanel, place = column % kHalfPanel;
    if (scaling.shared && place) return;
    const int index = scaling.shared ? half : scaling.bytes == 2 ? 2 * place + half : column;
    for (int block = 0; block < blocks; ++block, out += block_scale_bytes(scaling)) {
        // A bf16 is the last two bytes of its float.
        const auto* end = reinterpret_cast<const uint8_t*>(row + block + 1);
        memcpy(out + index * scaling.bytes, end - scaling.bytes, scaling.bytes);
    }
}

// Writes one row's codes and scales. A block whose weights would not all be normal floats is left as zeros.
void put_mxfp4(const uint8_t* row, const float* row_scales, int blocks, int column, uint8_t* panel, uint8_t* scales) {
    constexpr int kBlockInputs = 32;
    panel += packed_byte(2 * column);
    scales += 2 * (column % kHalfPanel) + column / kHalfPanel;
    for (int block = 0; block < blocks; ++block) {
        uint32_t bits;
        memcpy(&bits, row_scales + block, sizeof bits);
        const int exponent = bits >> 23;
        if (exponent < kLeastMxfp4Exponent) continue;
        scales[block * kPanel] = kMostMxfp4Exponent - exponent;
        for (int input = block * kBlockInputs; input < (block + 1) * kBlockInputs; input += kGroup) {
            uint8_t* out = panel + input / kGroup * group_bytes(Format::kMxfp4);
            out[0] = row[input] | row[input + 2] << 4;
            out[1] = row[input + 1] | row[input + 3] << 4;
        }
    }
}

}  // namespace

int64_t encode_quantised(Matrix shape, const uint8_t* values, const float* scales, uint8_t* out) {
    const Matrix matrix = laid_out(shape);
    const int64_t panel_bytes = int64_t{matrix.groups} * group_bytes(matrix.format);
    const int64_t total_bytes = matrix.panels_offset + matrix.panels * panel_bytes;
    if (!out) return total_bytes;
    memset(out, 0, total_bytes);
    memcpy(out, &matrix, sizeof matrix);
    const int blocks = ceil_div(matrix.groups, matrix.scaling.groups);
    for (int64_t panel = 0; panel < matrix.panels; ++panel) {
        uint8_t* own_values = out + matrix.panels_offset + panel * panel_bytes;
        uint8_t* own_scales = out + matrix.extras_offset + panel * panel_scale_bytes(matrix);
        for (int column = 0; column < kPanel; ++column) {
            const int64_t row = source_row(matrix, panel, column);
            if (row < 0) continue;
            if (matrix.format == Format::kMxfp4) {
                put_mxfp4(values + row * matrix.inputs, scales + row * blocks, blocks, column, own_values, own_scales);
            } else {
                put_values(matrix.format, values + row * matrix.inputs, matrix.inputs, column, own_values);
                put_scales(matrix.scaling, scales + row * blocks, blocks, column, own_scales);
            }
        }
    }
    return total_bytes;
}

}  // namespace splitfire
