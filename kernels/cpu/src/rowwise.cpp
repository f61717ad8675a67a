// Operations whose rows are independent.
#include <cstring>

#include "ops.h"

namespace splitfire {

void embed(Context& context, const Matrix& table, const int32_t* token_ids, const Rows& out) {
    context.pool.run(*out.count, [&](int row, int) {
        const int token = token_ids[row];
        context.isa.read_output(panel_at(table, token / kPanel), token % kPanel, table.inputs, head_at(out, row));
    });
}

void norm(Context& context, const Rows& x, const float* weight, float eps, const Rows& out, const Rows& add) {
    context.each_row(*x.count, [&](int row) {
        for (int head = 0; head < x.heads; ++head) {
            const float* added = add.data ? head_at(add, row, head) : nullptr;
            context.isa.norm(head_at(x, row, head), added, weight, x.width, eps, head_at(out, row, head));
        }
    });
}

void rope(Context& context, const Rows& x, const float* table, bool interleaved, const Rows& out) {
    context.each_row(*x.count, [&](int row) {
        const float* angles = table + x.positions[row] * x.width;
        for (int head = 0; head < x.heads; ++head) {
            context.isa.rope(head_at(x, row, head), angles, x.width, interleaved, head_at(out, row, head));
        }
    });
}

void take_rows(Context& context, const Rows& x, const int32_t* indices, const Rows& out) {
    context.each_row(*out.count, [&](int row) {
        for (int head = 0; head < x.heads; ++head) {
            memcpy(head_at(out, row, head), head_at(x, indices[row], head), x.width * sizeof(float));
        }
    });
}

void sample(Context& context, const Rows& logits, const Draw* draws, Drawn* drawn) {
    context.run_with_scratch(*logits.count, sampling_scratch_bytes(logits.width), [&](int row, uint8_t* scratch) {
        context.isa.sample(head_at(logits, row), logits.width, draws[row], drawn[row], scratch);
    });
}

}  // namespace splitfire
