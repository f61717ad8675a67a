// Runs each expert on the rows that chose it. A row's results are added up in the order of its experts' numbers.
#include <cstring>
#include <utility>

#include "ops.h"

namespace splitfire {
namespace {

// A wave is some whole blocks of choices. Its rows stay in the cache from one product to the next.
constexpr int kWaveRows = 2 * kBlockRows;  // kernels/formats.py knows this
constexpr int kCombinedColumns = 256;

// A counting sort by expert, without the foreign ones. Afterwards `ends` says where each expert's choices end.
const Choice* sort_choices(Context& context, const Rows& choices, int first_expert, int experts, int* ends) {
    const int top_k = choices.width / 2;
    const auto each_choice = [&](auto visit) {
        for (int row = 0; row < *choices.count; ++row) {
            const float* chosen = head_at(choices, row);
            for (int slot = 0; slot < top_k; ++slot) {
                const int expert = int(chosen[slot]) - first_expert;
                if (expert >= 0 && expert < experts) visit(Choice{expert, row, chosen[top_k + slot]});
            }
        }
    };
    std::fill_n(ends, experts, 0);
    each_choice([&](const Choice& choice) { ++ends[choice.expert]; });
    int total = 0;
    for (int expert = 0; expert < experts; ++expert) total += std::exchange(ends[expert], total);
    Choice* sorted = context.choices.reserve<Choice>(total);
    each_choice([&](const Choice& choice) { sorted[ends[choice.expert]++] = choice; });
    return sorted;
}

void run_wave(Context& context, const Rows& x, const Choice* wave, int count, const Experts& experts, const Rows& out) {
    const int width = matrix_at(*experts.up, wave->expert).outputs;
    // An odd number of cache lines, as in every buffer of rows.
    const int64_t stride = (ceil_div(width + out.width, kHalfPanel) | 1) * kHalfPanel;
    float *gated = context.expert_rows.reserve<float>(count * stride), *results = gated + width;
    Product& product = context.product;
    product.clear();
    for (int i = 0; i < count; ++i) {
        const float weight = experts.weighs_input ? wave[i].weight : 1;
        product.add(wave[i].expert, head_at(x, wave[i].row), weight, gated + i * stride);
    }
    product.run(context, *experts.up, nullptr);
    product.clear();
    for (int i = 0; i < count; ++i) product.add(wave[i].expert, gated + i * stride, 1, results + i * stride);
    product.run(context, *experts.down, nullptr);

    context.pool.run(ceil_div(out.width, kCombinedColumns), [&](int task, int) {
        const int first = task * kCombinedColumns, columns = least(out.width - first, kCombinedColumns);
        for (int i = 0; i < count; ++i) {
            const float weight = experts.weighs_input ? 1 : wave[i].weight;
            context.isa.add(head_at(out, wave[i].row) + first, results + i * stride + first, weight, columns);
        }
    });
}

}  // namespace

void experts(Context& context, const Rows& x, const Rows& choices, const Experts& experts, bool adds, const Rows& out) {
    if (!adds) context.each_row(*x.count, [&](int row) { memset(head_at(out, row), 0, out.width * sizeof(float)); });
    const int count = experts.up->count;
    int* ends = context.expert_ends.reserve<int>(count);
    const Choice* sorted = sort_choices(context, choices, experts.first, count, ends);
    for (int first = 0, end = 0; first < ends[count - 1]; first = end) {
        while (end < ends[count - 1]) {
            const int block_end = least(ends[sorted[end].expert], end + context.isa.block_rows);
            if (block_end - first > kWaveRows) break;
            end = block_end;
        }
        run_wave(context, x, sorted + first, end - first, experts, out);
    }
}

}  // namespace splitfire
