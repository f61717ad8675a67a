// Converts one head's page between its panels (layout.h) and the stored layout, in which each token is its key and then
// its value: in bf16, or as 8-bit codes that are followed by their two fp32 scales.
#pragma once
#include "layout.h"

namespace splitfire {

// Prefetches the next unit from within the loops that work on this one. It walks the unit's four quarters side by side,
// since the hardware prefetcher then follows four streams.
class Lookahead {
public:
    Lookahead() = default;
    Lookahead(const uint8_t* unit, int64_t bytes) : next_(unit), quarter_(bytes / 4), end_(unit + quarter_) {}

    int64_t steps_left() const { return ceil_div(end_ - next_, kLine); }

    void advance() {
        if (next_ >= end_) return;
        for (int i = 0; i < 4; ++i) __builtin_prefetch(next_ + i * quarter_);
        next_ += kLine;
    }

private:
    const uint8_t* next_ = nullptr;
    int64_t quarter_ = 0;
    const uint8_t* end_ = nullptr;
};

static inline int64_t token_bytes(const Cache& cache) {
    const int64_t values = first_part_dim(cache) + second_part_dim(cache);
    return cache.type == KvType::kBf16 ? 2 * values : values + 2 * sizeof(float);
}

// Both convert the first `tokens` tokens, and leave the rest of the page alone.
void export_unit(const Cache&, const uint8_t* page, int tokens, uint8_t* unit, Lookahead&);
void import_unit(const Cache&, uint8_t* page, int tokens, const uint8_t* unit, Lookahead&);

// Rounds a token to 8 bits, and writes it in the stored layout. `value` is not read if the values are in the keys.
void quantise_token(const Cache&, const float* key, const float* value, uint8_t* token);

}  // namespace splitfire
