// Converts one head's page between its panels (layout.h) and the stored layout, in which each token is its key and then
// its value, in bf16.
#pragma once
#include "layout.h"

namespace splitfire {

// Prefetches the next unit a line at a time, from within the loops that work on this one.
struct Lookahead {
    const uint8_t *next = nullptr, *end = nullptr;

    void advance() {
        if (next >= end) return;
        __builtin_prefetch(next, 0, 2);
        next += kLine;
    }
};

static inline int64_t token_bytes(const Cache& cache) {
    return 2 * (cache.key_width + (cache.values_in_keys ? 0 : cache.value_width));
}

// Both convert the first `tokens` tokens, and leave the rest of the page alone.
void export_unit(const Cache&, const uint8_t* page, int tokens, uint8_t* unit, Lookahead&);
void import_unit(const Cache&, uint8_t* page, int tokens, const uint8_t* unit, Lookahead&);

}  // namespace splitfire
