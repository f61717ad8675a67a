// Matrix products: the inputs are staged once, then the threads share the panels.
#include "ops.h"

namespace splitfire {

void Product::add(int matrix, const float* input, float scale, float* output) {
    if (blocks_.empty() || blocks_.back().matrix != matrix || blocks_.back().rows == kBlockRows) {
        blocks_.push_back({matrix, int(inputs_.size()), 0});
    }
    ++blocks_.back().rows;
    inputs_.push_back({input, scale, int(blocks_.size()) - 1});
    outputs_.push_back(output);
}

void Product::run(Context& context, const Matrix& stack, const float* bias) {
    const Isa& isa = context.isa;
    const bool bf16 = isa.bf16_inputs && (stack.format == Format::kBf16 || stack.format == Format::kPacked);
    const int64_t row_bytes = kSpan * (bf16 ? 2 : 4), spans = ceil_div(stack.inputs, kSpan);
    uint8_t* staged = context.staged.reserve(inputs_.size() * spans * row_bytes);
    context.each_row(inputs_.size(), [&](int row) {
        const Input& input = inputs_[row];
        const Block& block = blocks_[input.block];
        uint8_t* out = staged + (block.first * spans + row - block.first) * row_bytes;
        isa.stage_row(input.values, stack.inputs, input.scale, bf16, out, block.rows * row_bytes);
    });

    const int width = stack.gated ? kHalfPanel : kPanel;
    context.run_with_scratch(blocks_.size() * stack.panels, kPanelScratchBytes, [&](int index, uint8_t* scratch) {
        const Block& block = blocks_[index / stack.panels];
        const int panel = index % stack.panels, first = panel * width;
        PanelTask task{};
        task.panel = panel_at(stack, int64_t{block.matrix} * stack.panels + panel);
        task.staged = staged + block.first * spans * row_bytes;
        task.rows = block.rows;
        task.gated = stack.gated;
        if (bias) {
            task.left_bias = bias + first;
            task.right_bias = task.left_bias + (stack.gated ? stack.outputs : kHalfPanel);
        }
        task.outputs = outputs_.data() + block.first;
        task.first_output = first;
        task.output_count = least(stack.outputs - first, width);
        isa.multiply_panel(task, scratch);
    });
}

void linear(Context& context, const Rows& x, const Matrix& stack, const Rows& out, const float* bias) {
    Product product;
    for (int head = 0; head < stack.count; ++head) {
        for (int row = 0; row < *x.count; ++row) product.add(head, head_at(x, row, head), 1, head_at(out, row, head));
    }
    product.run(context, stack, bias);
}

}  // namespace splitfire
