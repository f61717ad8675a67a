// Gated DeltaNet: shares a step's (sequence, key head) pairs among the threads, and follows each one's state pages.
#include <algorithm>

#include "engine.h"

namespace splitfire {
namespace {

// Treats subnormal floats as zeros while it lives. A state decays into them, and x86 takes a hundred cycles for each.
struct FlushSubnormals {
#if defined(__x86_64__)
    const unsigned saved = __builtin_ia32_stmxcsr();
    FlushSubnormals() { __builtin_ia32_ldmxcsr(saved | 0x8040); }
    ~FlushSubnormals() { __builtin_ia32_ldmxcsr(saved); }
#endif
};

float* state_at(const DeltaNet& op, int page, int head) {
    return page < 0 ? nullptr : op.states + page * op.page_stride + head * state_floats(op);
}

// Runs rows [row, end) of one sequence. The state is computed in the next page that it is due in, so a decode step
// reads and writes it once. Only draft tokens, which have no such page, work in `spare`.
void run_sequence(const Isa& isa, const DeltaNet& op, int head, int row, int end, float* scratch) {
    float* const spare = scratch + round_up(deltanet_scratch_floats(op), kLine);
    const float* from = state_at(op, op.pages[row].source, head);
    while (row < end) {
        int last = row;
        while (last + 1 < end && op.pages[last].target < 0 && op.pages[last].snapshot < 0) ++last;
        float* const target = state_at(op, op.pages[last].target, head);
        float* const snapshot = state_at(op, op.pages[last].snapshot, head);
        float* const to = target ? target : snapshot ? snapshot : spare;
        if (!from) {
            std::fill_n(to, state_floats(op), 0.f);
            from = to;
        }
        for (int rows; row <= last; row += rows, from = to) {
            rows = least(last + 1 - row, kDeltaNetRows);
            isa.gated_deltanet(op, {head, row, rows, from, to}, scratch);
        }
        if (snapshot && snapshot != to) std::copy_n(to, state_floats(op), snapshot);
    }
}

void gated_deltanet(Context& context, const DeltaNet& op) {
    const int rows = *op.q.count, heads = op.q.heads;
    int* const starts = context.partials.reserve<int>(rows + 1);
    int sequences = 0;
    for (int row = 0; row < rows; ++row) {
        if (row == 0 || op.q.sequences[row] != op.q.sequences[row - 1]) starts[sequences++] = row;
    }
    starts[sequences] = rows;
    const int64_t floats = round_up(deltanet_scratch_floats(op), kLine) + state_floats(op);
    context.run_with_scratch(sequences * heads, floats * sizeof(float), [&](int task, uint8_t* scratch) {
        [[maybe_unused]] const FlushSubnormals flush;
        const int* bounds = starts + task / heads;
        run_sequence(context.isa, op, task % heads, bounds[0], bounds[1], reinterpret_cast<float*>(scratch));
    });
}

}  // namespace

SF_API bool sf_gated_deltanet(Engine* engine, DeltaNet op) {
    return submit(engine, [=] { gated_deltanet(*engine, op); });
}

}  // namespace splitfire
