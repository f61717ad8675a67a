// Chooses each row's experts.
#include <algorithm>
#include <cmath>

#include "ops.h"

namespace splitfire {
namespace {

// Turns one row's logits into scores.
class Scorer {
public:
    // A softmax needs no denominator if its results are only compared with each other.
    Scorer(const float* logits, int count, bool softmax, bool relative) : softmax_(softmax) {
        if (!softmax) return;
        highest_ = *std::max_element(logits, logits + count);
        if (relative) return;
        double total = 0;
        for (int i = 0; i < count; ++i) total += std::exp(logits[i] - highest_);
        total_ = total;
    }

    float operator()(double logit) const {
        return softmax_ ? std::exp(logit - highest_) / total_ : 1 / (1 + std::exp(-logit));
    }

private:
    bool softmax_;
    double highest_ = 0, total_ = 1;
};

// The index of the first largest value, which is then struck out. It is in range whatever the values are.
int take_largest(float* values, int count) {
    const int index = std::max_element(values, values + count) - values;
    values[index] = -INFINITY;
    return index;
}

void keep_best_groups(const Routing& routing, int size, float* ranks, float* group_ranks) {
    if (routing.top_groups >= routing.groups) return;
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

void route(Context& context, const Rows& scores, const Routing& routing, const float* bias, const Rows& choices,
           const float* expert_scales) {
    const int count = scores.width;
    context.run_with_scratch(*scores.count, (count + routing.groups) * sizeof(float), [&](int row, uint8_t* scratch) {
        const float* logits = head_at(scores, row);
        float *ranks = reinterpret_cast<float*>(scratch), *chosen = head_at(choices, row);
        const Scorer score(logits, count, routing.softmax, routing.normalise && !bias);
        for (int i = 0; i < count; ++i) ranks[i] = bias ? score(logits[i]) + bias[i] : logits[i];
        keep_best_groups(routing, count / routing.groups, ranks, ranks + count);
        float *weights = chosen + routing.top_k, total = 1e-20f;
        for (int slot = 0; slot < routing.top_k; ++slot) {
            const int expert = take_largest(ranks, count);
            chosen[slot] = expert;
            total += weights[slot] = score(logits[expert]);
        }
        for (int slot = 0; slot < routing.top_k; ++slot) weights[slot] *= routing.scale / (routing.normalise ? total : 1);
        if (!expert_scales) return;
        for (int slot = 0; slot < routing.top_k; ++slot) weights[slot] *= expert_scales[int(chosen[slot])];
    });
}

}  // namespace splitfire
