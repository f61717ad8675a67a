// What Python passes to the library. abi.py mirrors these structs, field for field.
#pragma once
#include <stddef.h>
#include <stdint.h>

namespace splitfire {

// fp32 activations, [row][head][width]. The pointers to integers lead into the batch, which is read at run time.
struct Rows {
    float* data;
    int64_t row_stride, head_stride, heads, width;
    const int32_t *count, *positions, *sequences, *page_tables;
    int64_t table_stride;
};

enum class KvType : int64_t { kBf16, kInt8, kFp8 };

// Keys and values, [page][layer][head]. layout.h describes a page.
struct Cache {
    uint8_t* data;
    int64_t layers, heads, key_dim, value_dim, values_in_keys;
    KvType type;
};

struct Range {
    int32_t first, end;
};

struct Window {
    int32_t tokens, chunked;  // no tokens: no window
};

// As in kernels/shapes.py.
struct Activation {
    enum Kind : int32_t { kSilu, kGeluTanh, kClampedSwiglu, kSigmoid } kind;
    float alpha, limit;
};

struct Routing {
    int32_t top_k, groups, top_groups, normalise, softmax;
    float scale;
};

constexpr int kMaxTopLogprobs = 20;

// These three mirror the array types of kernels/sampler.py, which describes their fields.
struct SamplingRow {
    float temperature, top_p, min_p, uniform;
    int32_t top_k, top_logprobs, first_edit, end_edit, mask, scored_token, slot;
};

struct LogitEdit {
    int32_t token_id;
    float penalty, shift;
};

struct SampledToken {
    int32_t token_id;
    float logprob;
    int32_t top_token_ids[kMaxTopLogprobs];
    float top_logprobs[kMaxTopLogprobs];
};

}  // namespace splitfire
