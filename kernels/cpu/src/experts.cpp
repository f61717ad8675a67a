// Runs each expert on the rows that chose it. A row's results are added up in the order of its experts' numbers,
// whichever ranks computed them.
#include <cstring>
#include <utility>

#include "ops.h"

namespace splitfire {
namespace {

// A wave is some whole blocks of choices. Its rows stay in the cache from one GEMM to the next.
constexpr int kWaveRows = 2 * kBlockRows;  // plan counts on this
constexpr int kCombinedColumns = 256;

// One row's choice of one expert.
struct Choice {
    int expert, row;
    float weight;
    int owner;  // the rank that holds the expert, under EP
    int place;  // of its result, among those that are held with it
};

struct Choices {
    Choice* begin() const { return data; }
    Choice* end() const { return data + count; }
    Choice* data;
    int count;
};

bool holds(Range range, int index) { return index >= range.first && index < range.end; }

// Lists the choices row by row, and a row's by expert. Each choice of this rank's experts gets the next place.
Choices list_choices(Context& context, const Rows& rows, const Experts& experts) {
    const int top_k = rows.width / 2, count = *rows.count * top_k;
    const Choices choices{context.choices.reserve<Choice>(count), count};
    for (int row = 0; row < *rows.count; ++row) {
        const float* chosen = head_at(rows, row);
        Choice* own = choices.data + row * top_k;
        for (int slot = 0; slot < top_k; ++slot) own[slot] = {int(chosen[slot]), row, chosen[top_k + slot], 0, 0};
        std::sort(own, own + top_k, [](const Choice& a, const Choice& b) { return a.expert < b.expert; });
    }
    if (!experts.expert_parallel) return choices;
    int held = 0;
    for (Choice& choice : choices) {
        int& owner = choice.owner;
        while (owner + 1 < context.peers.size && !holds(experts.parts[owner], choice.expert)) ++owner;
        if (owner == context.peers.rank) choice.place = held++;
    }
    return choices;
}

// A counting sort of the choices of this rank's experts. Afterwards `ends` says where each expert's choices end.
Choices sort_by_expert(Context& context, Choices choices, const Experts& experts, int* ends) {
    const int count = experts.up->count;
    const Range own{experts.first, experts.first + count};
    std::fill_n(ends, count, 0);
    for (const Choice& choice : choices) {
        if (holds(own, choice.expert)) ++ends[choice.expert - own.first];
    }
    int total = 0;
    for (int expert = 0; expert < count; ++expert) total += std::exchange(ends[expert], total);
    Choice* sorted = context.sorted_choices.reserve<Choice>(total);
    for (const Choice& choice : choices) {
        if (holds(own, choice.expert)) sorted[ends[choice.expert - own.first]++] = choice;
    }
    return {sorted, total};
}

// Adds result_of(choice) to each choice's row, in the order of the list.
template <class ResultOf>
void add_results(Context& context, Choices choices, const Experts& experts, const Rows& out, ResultOf result_of) {
    context.pool.run(ceil_div(out.width, kCombinedColumns), [&](int task, int) {
        const int first = task * kCombinedColumns, columns = least(out.width - first, kCombinedColumns);
        for (const Choice& choice : choices) {
            const float weight = experts.weighs_input ? 1 : choice.weight;
            context.isa.add(head_at(out, choice.row) + first, result_of(choice) + first, weight, columns);
        }
    });
}

// Adds the wave's results to `out`, or under EP, leaves them at their places in `held`.
void run_wave(Context& context, const Rows& x, Choices wave, const Experts& experts, float* held, const Rows& out) {
    const int width = matrix_at(*experts.down, 0).inputs;
    // An odd number of cache lines, as in every buffer of rows.
    const int64_t stride = (ceil_div(width + (held ? 0 : out.width), kHalfPanel) | 1) * kHalfPanel;
    float* gated = context.expert_rows.reserve<float>(wave.count * stride);
    const auto gated_of = [&](const Choice& choice) { return gated + (&choice - wave.data) * stride; };
    const auto result_of = [&](const Choice& choice) {
        return held ? held + choice.place * x.width : gated_of(choice) + width;
    };
    const bool split = !experts.parts.empty() && !experts.expert_parallel;
    const int first_column = split ? experts.parts[context.peers.rank].first : 0;

    Matmul& matmul = context.matmul;
    matmul.clear();
    for (const Choice& choice : wave) {
        const float weight = experts.weighs_input ? choice.weight : 1;
        matmul.add(choice.expert - experts.first, head_at(x, choice.row), weight, gated_of(choice) + first_column);
    }
    matmul.run(context, *experts.up, experts.up_bias, experts.activation);
    const Rows gated_rows{gated, stride, 0, 1, width, &wave.count, nullptr, nullptr, nullptr, 0};
    if (split) all_gather(context, gated_rows, experts.parts);
    matmul.clear();
    for (const Choice& choice : wave) matmul.add(choice.expert - experts.first, gated_of(choice), 1, result_of(choice));
    matmul.run(context, *experts.down, experts.down_bias);
    if (!held) add_results(context, wave, experts, out, result_of);
}

// Sends each rank its columns of the results that this one holds, and adds up its own columns of everyone's.
// A round takes the next choices in the list, until the results of one rank would overflow its slot.
void exchange_results(Context& context, Choices choices, const Experts& experts, const float* held, int width,
                      const Rows& out) {
    Communicator& peers = context.peers;
    const int64_t piece = widest(experts.outputs), room = peers.slot_floats / (peers.size * piece);
    int* counts = context.expert_ends.reserve<int>(peers.size);
    for (Choices round{choices.data, 0}; round.end() < choices.end();) {
        std::fill_n(counts, peers.size, 0);
        round = {round.end(), 0};
        for (Choice* next = round.data; next < choices.end() && counts[next->owner] < room; ++next, ++round.count) {
            next->place = counts[next->owner]++;
        }
        const int64_t floats = *std::max_element(counts, counts + peers.size) * piece;
        float* slot = peers.begin_round();
        context.each_row(counts[peers.rank], [&](int place) {
            for (int rank = 0; rank < peers.size; ++rank) {
                const auto [first, end] = experts.outputs[rank];
                float* packed = slot + rank * floats + place * piece;
                memcpy(packed, held + place * width + first, (end - first) * sizeof(float));
            }
        });
        held += counts[peers.rank] * width;
        peers.all_to_all(context.pool, floats);
        add_results(context, round, experts, out,
                    [&](const Choice& choice) { return peers.received(choice.owner) + choice.place * piece; });
    }
}

}  // namespace

void experts(Context& context, const Rows& x, const Rows& choices, const Experts& experts, bool adds, const Rows& out) {
    if (!adds) context.each_row(*x.count, [&](int row) { memset(head_at(out, row), 0, out.width * sizeof(float)); });
    int* ends = context.expert_ends.reserve<int>(experts.up->count);
    const Choices listed = list_choices(context, choices, experts);
    const Choices sorted = sort_by_expert(context, listed, experts, ends);
    float* held = experts.expert_parallel ? context.expert_results.reserve<float>(sorted.count * x.width) : nullptr;
    for (int first = 0, end = 0; first < sorted.count; first = end) {
        while (end < sorted.count) {
            const int block_end = least(ends[sorted.data[end].expert - experts.first], end + context.isa.block_rows);
            if (block_end - first > kWaveRows) break;
            end = block_end;
        }
        run_wave(context, x, {sorted.data + first, end - first}, experts, held, out);
    }
    if (experts.expert_parallel) exchange_results(context, listed, experts, held, x.width, out);
}

}  // namespace splitfire
