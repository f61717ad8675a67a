// Mixtures of experts: choosing them, and running each on the rows that chose it.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops.h"

namespace splitfire {
namespace {

float sigmoid(float x) { return 1 / (1 + std::exp(-double{x})); }

// The index of the first largest value, which is then struck out. It is in range whatever the values are.
int take_largest(float* values, int count) {
    const int index = std::max_element(values, values + count) - values;
    values[index] = -INFINITY;
    return index;
}

void keep_best_groups(const Routing& routing, int size, float* ranks, float* group_ranks) {
    for (int group = 0; group < routing.groups; ++group) {
        float best = -INFINITY, second = -INFINITY;
        for (int i = group * size; i < (group + 1) * size; ++i) {
            second = std::max(second, std::min(best, ranks[i]));
            best = std::max(best, ranks[i]);
        }
        group_ranks[group] = -(best + second);
    }
    for (int dropped = routing.top_groups; dropped < routing.groups; ++dropped) {
        std::fill_n(ranks + take_largest(group_ranks, routing.groups) * size, size, -INFINITY);
    }
}

}  // namespace

void route(Context& context, const Rows& scores, const Routing& routing, const float* bias, const Rows& choices) {
    const int count = scores.width;
    context.run_with_scratch(*scores.count, (count + routing.groups) * sizeof(float), [&](int row, uint8_t* scratch) {
        const float* logits = head_at(scores, row);
        float *ranks = reinterpret_cast<float*>(scratch), *chosen = head_at(choices, row);
        for (int i = 0; i < count; ++i) ranks[i] = bias ? sigmoid(logits[i]) + bias[i] : logits[i];
        keep_best_groups(routing, count / routing.groups, ranks, ranks + count);
        float *weights = chosen + routing.top_k, total = 1e-20f;
        for (int slot = 0; slot < routing.top_k; ++slot) {
            const int expert = take_largest(ranks, count);
            chosen[slot] = expert;
            total += weights[slot] = sigmoid(logits[expert]);
        }
        for (int slot = 0; slot < routing.top_k; ++slot) weights[slot] *= routing.scale / (routing.normalise ? total : 1);
    });
}

void experts(Context& context, const Rows& x, const Rows& choices, const Matrix& up, const Matrix& down,
             bool weighs_input, const Rows& out) {
    // Choices are numbered row * top_k + slot.
    const int top_k = choices.width / 2, count = *x.count * top_k;
    const auto expert_of = [&](int choice) { return int(head_at(choices, choice / top_k)[choice % top_k]); };
    const auto weight_of = [&](int choice) { return head_at(choices, choice / top_k)[top_k + choice % top_k]; };
    std::vector<int> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return expert_of(a) < expert_of(b); });

    const int64_t stride = up.outputs + down.outputs;
    float* memory = context.expert_rows.reserve<float>(count * stride);
    Product first, second;
    for (const int choice : order) {
        float* gated = memory + choice * stride;
        first.add(expert_of(choice), head_at(x, choice / top_k), weighs_input ? weight_of(choice) : 1, gated);
        second.add(expert_of(choice), gated, 1, gated + up.outputs);
    }
    first.run(context, up, nullptr);
    second.run(context, down, nullptr);

    context.each_row(*x.count, [&](int row) {
        float* sums = head_at(out, row);
        for (int choice = row * top_k; choice < (row + 1) * top_k; ++choice) {
            const float *result = memory + choice * stride + up.outputs, weight = weighs_input ? 1 : weight_of(choice);
            for (int i = 0; i < down.outputs; ++i) sums[i] += weight * result[i];
        }
    });
}

}  // namespace splitfire
