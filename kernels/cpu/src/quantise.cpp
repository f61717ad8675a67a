// Lays an int4 or FP8 matrix out in panels, with its values and scales unchanged. layout.h describes the result.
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
        for (int column = 0; column < kPanel; ++column) {
            const int64_t row = source_row(matrix, panel, column);
            if (row < 0) continue;
            put_values(matrix.format, values + row * matrix.inputs, matrix.inputs, column,
                       out + matrix.panels_offset + panel * panel_bytes);
            put_scales(matrix.scaling, scales + row * blocks, blocks, column,
                       out + matrix.extras_offset + panel * panel_scale_bytes(matrix));
        }
    }
    return total_bytes;
}

}  // namespace splitfire
