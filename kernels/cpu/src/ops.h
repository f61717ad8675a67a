// The operations of kernels/interface.py. Each splits its outputs among the pool's threads, and never a sum.
#pragma once
#include <memory>
#include <vector>

#include "isa.h"
#include "pool.h"

namespace splitfire {

// Aligned memory that only grows, and keeps nothing when it does.
class Scratch {
public:
    template <class T = uint8_t>
    T* reserve(int64_t count) {
        const int64_t lines = ceil_div(count * sizeof(T), kLine);
        if (lines > lines_) {
            memory_.reset(new Line[lines]);
            lines_ = lines;
        }
        return reinterpret_cast<T*>(memory_.get());
    }

private:
    struct alignas(kLine) Line {
        uint8_t bytes[kLine];
    };
    std::unique_ptr<Line[]> memory_;
    int64_t lines_ = 0;
};

struct Context {
    Context(const Isa& isa, int threads, CoreBoard board) : isa(isa), pool(threads, board) {}

    // Calls work(task, scratch), where the scratch memory is the thread's own.
    template <class Work>
    void run_with_scratch(int tasks, int64_t bytes, const Work& work) {
        bytes = round_up(bytes, 4096);
        uint8_t* memory = threads_.reserve(bytes * pool.threads());
        pool.run(tasks, [&](int task, int thread) { work(task, memory + thread * bytes); });
    }

    // Calls work(row) for cheap rows: a few are not worth another thread.
    template <class Work>
    void each_row(int rows, const Work& work) {
        constexpr int kRows = 8;
        pool.run(ceil_div(rows, kRows), [&](int task, int) {
            for (int row = task * kRows; row < least(rows, (task + 1) * kRows); ++row) work(row);
        });
    }

    const Isa& isa;
    Pool pool;
    Scratch staged, partials, expert_rows;

private:
    Scratch threads_;
};

inline float* head_at(const Rows& rows, int64_t row, int64_t head = 0) {
    return rows.data + row * rows.row_stride + head * rows.head_stride;
}

inline const int32_t* page_table(const Rows& rows, int row) {
    return rows.page_tables + rows.sequences[row] * rows.table_stride;
}

// Rows, anywhere in memory, each to be multiplied by one matrix of a stack.
class Product {
public:
    // Rows of one matrix should be added together.
    void add(int matrix, const float* input, float scale, float* output);
    void run(Context& context, const Matrix& stack, const float* bias);

private:
    struct Block {
        int matrix, first, rows;
    };
    struct Input {
        const float* values;
        float scale;
        int block;
    };
    std::vector<Block> blocks_;
    std::vector<Input> inputs_;
    std::vector<float*> outputs_;
};

void embed(Context&, const Matrix& table, const int32_t* token_ids, const Rows& out);
void norm(Context&, const Rows& x, const float* weight, float eps, const Rows& out, const Rows& add);
void rope(Context&, const Rows& x, const float* table, bool interleaved, const Rows& out);
void take_rows(Context&, const Rows& x, const int32_t* indices, const Rows& out);
void sample(Context&, const Rows& logits, const Draw* draws, Drawn* drawn);
void linear(Context&, const Rows& x, const Matrix& stack, const Rows& out, const float* bias);
void attend(Context&, const Cache&, int layer, const Rows& queries, float scale, const Rows& out, int chunk_tokens,
            const float* position_scales);
void route(Context&, const Rows& scores, const Routing&, const float* bias, const Rows& choices);
void experts(Context&, const Rows& x, const Rows& choices, const Matrix& up, const Matrix& down, bool weighs_input,
             const Rows& out);
void write_kv(Context&, const Cache&, int layer, const Rows& keys, const Rows& values);
void export_page(const Cache&, int page, int tokens, uint8_t* block, int64_t unit_stride);
void import_page(const Cache&, int page, int tokens, const uint8_t* block, int64_t unit_stride);

// `values` are [count][rows][inputs]. `shape` has its first five fields set; kPacked is a wish that may be declined.
int64_t encoded_bytes_at_most(Matrix shape);
int64_t encode(Matrix shape, const uint8_t* values, uint8_t* out);

}  // namespace splitfire
