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

// bf16 keys and values, [page][layer][head]. layout.h describes a page.
struct Cache {
    uint8_t* data;
    int64_t layers, heads, key_width, value_width, values_in_keys;
};

struct Range {
    int32_t first, end;
};

struct Window {
    int32_t tokens, chunked;  // no tokens: no window
};

struct Routing {
    int32_t top_k, groups, top_groups, normalise, softmax;
    float scale;
};

constexpr int kMaxTopLogprobs = 20;

struct Draw {
    float temperature, top_p, min_p, uniform;
    int32_t top_k;
    int32_t top_logprobs;  // -1 for no log-probabilities at all
    int64_t edits;
    const int32_t* edit_tokens;
    const float *penalties, *shifts;
    const uint32_t* allowed = nullptr;  // a bit for each token; null allows all
    int32_t scored_token = -1;          // if there is one, it stands in for the pick
};

struct Drawn {
    int32_t token;
    float logit, logprob, log_sum_exp;
    int32_t top_tokens[kMaxTopLogprobs];
    float top_logprobs[kMaxTopLogprobs];
};

}  // namespace splitfire
