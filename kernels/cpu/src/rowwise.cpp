// Operations whose rows are independent.
#include <cstring>

#include "ops.h"

namespace splitfire {

void embed(Context& context, const Matrix& table, const int32_t* token_ids, int first_token, float scale,
           const Rows& out) {
    context.pool.run(*out.count, [&](int row, int) {
        const int token = token_ids[row] - first_token;
        float* values = head_at(out, row);
        if (token < 0 || token >= table.outputs) {
            std::fill_n(values, table.inputs, 0.f);
            return;
        }
        if (table.format == Format::kIntegers) context.dot->read_output(table, token, values);
        else context.isa.read_output(panel_at(table, token / kPanel), token % kPanel, table.inputs, values);
        if (scale != 1) std::for_each(values, values + table.inputs, [&](float& value) { value *= scale; });
    });
}

void add(Context& context, const Rows& x, const Rows& delta, float scale) {
    context.each_row(*x.count, [&](int row) {
        for (int head = 0; head < x.heads; ++head) {
            context.isa.add(head_at(x, row, head), head_at(delta, row, head), scale, x.width);
        }
    });
}

void norm(Context& context, const Rows& x, const float* weight, float eps, const Rows& out, const Rows& add,
          float add_scale) {
    context.each_row(*x.count, [&](int row) {
        for (int head = 0; head < x.heads; ++head) {
            const float* added = add.data ? head_at(add, row, head) : nullptr;
            context.isa.norm(head_at(x, row, head), added, add_scale, weight, x.width, eps, head_at(out, row, head));
        }
    });
}

void scale(Context& context, const Rows& x, const float* factor) {
    context.each_row(*x.count, [&](int row) {
        for (int head = 0; head < x.heads; ++head) context.isa.scale(head_at(x, row, head), *factor, x.width);
    });
}

// It is for logits, whose rows are few and long, so the threads share each.
void soft_cap(Context& context, const Rows& x, float cap) {
    constexpr int kColumns = 16384;
    const int pieces = ceil_div(x.width, kColumns);
    context.pool.run(*x.count * pieces, [&](int task, int) {
        const int first = task % pieces * kColumns;
        for (int head = 0; head < x.heads; ++head) {
            context.isa.soft_cap(head_at(x, task / pieces, head) + first, cap, least(x.width - first, kColumns));
        }
    });
}

void gate(Context& context, const Rows& x, const Rows& gates, Activation activation) {
    context.each_row(*x.count, [&](int row) {
        for (int head = 0; head < x.heads; ++head) {
            context.isa.gate(head_at(x, row, head), head_at(gates, row, head), gates.width == 1, activation, x.width);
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

}  // namespace splitfire
