// Moves tokens into and out of KV pages.
#include "pages.h"

#include <cstring>

#include "ops.h"

#if defined(__clang__)
#define SF_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SF_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, decltype(a ^ b){__VA_ARGS__})
#endif

namespace splitfire {
namespace {

// Every CPU has vectors of 16 bytes, so there is no ISA dispatch.
typedef uint32_t Pairs __attribute__((vector_size(16)));
typedef uint16_t Values __attribute__((vector_size(16)));
typedef uint8_t Codes __attribute__((vector_size(16)));
constexpr int kTileTokens = 4, kTileValues = 8, kTileCodes = 16;
constexpr int kLookaheadValues = 64;  // so that a transpose prefetches half a unit, and leaves half to the copy after it

template <class Vector>
Vector load(const uint8_t* from) {
    Vector vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
}

template <class Vector>
void store(uint8_t* to, Vector vector) {
    memcpy(to, &vector, sizeof vector);
}

// Interleaves two vectors: `a` gets their first halves, and `b` their second.
void zip(Pairs& a, Pairs& b) {
    const Pairs first = SF_SHUFFLE(a, b, 0, 4, 1, 5);
    b = SF_SHUFFLE(a, b, 2, 6, 3, 7), a = first;
}

void zip(Values& a, Values& b) {
    const Values first = SF_SHUFFLE(a, b, 0, 8, 1, 9, 2, 10, 3, 11);
    b = SF_SHUFFLE(a, b, 4, 12, 5, 13, 6, 14, 7, 15), a = first;
}

void zip(Codes& a, Codes& b) {
    const Codes first = SF_SHUFFLE(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    b = SF_SHUFFLE(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31), a = first;
}

// Transposes 4 rows of 16 codes into 16 rows of 4 in one round, and back in two.
template <int kRounds>
inline void transpose_codes(const uint8_t* from, int64_t from_stride, uint8_t* to, int64_t to_stride) {
    Codes a = load<Codes>(from), b = load<Codes>(from + from_stride);
    Codes c = load<Codes>(from + 2 * from_stride), d = load<Codes>(from + 3 * from_stride);
    for (int round = 0; round < kRounds; ++round) zip(a, c), zip(b, d), zip(a, b), zip(c, d);
    store(to, a), store(to + to_stride, b), store(to + 2 * to_stride, c), store(to + 3 * to_stride, d);
}

// Transposes 4 rows of 4 pairs.
inline void transpose(const uint8_t* from, int64_t from_stride, uint8_t* to, int64_t to_stride) {
    Pairs a = load<Pairs>(from), b = load<Pairs>(from + from_stride);
    Pairs c = load<Pairs>(from + 2 * from_stride), d = load<Pairs>(from + 3 * from_stride);
    zip(a, c), zip(b, d), zip(a, b), zip(c, d);
    store(to, a), store(to + to_stride, b), store(to + 2 * to_stride, c), store(to + 3 * to_stride, d);
}

// The functions below read the page if kExports, and otherwise write it.

template <bool kExports>
inline void move(uint8_t* paged, uint8_t* stored, int bytes) {
    kExports ? memcpy(stored, paged, bytes) : memcpy(paged, stored, bytes);
}

// Moves one token, of any even key width.
template <bool kExports>
void move_token(const Cache& cache, uint8_t* page, int slot, uint8_t* token) {
    const int64_t key_dim = cache.key_dim, value_dim = cache.values_in_keys ? 0 : cache.value_dim;
    uint8_t *keys = page + 2 * paired_index(0, slot), *value = token + 2 * key_dim;
    for (int64_t i = 0; i < key_dim; i += 2) move<kExports>(keys + 2 * kPanel * i, token + 2 * i, 4);
    uint8_t* panel = page + page_layout(cache).values_offset + 2 * paired_index(slot, 0);
    for (int64_t first = 0; first < value_dim; first += kPanel, panel += kValuePanelBytes) {
        for (int64_t i = 0, count = least(value_dim - first, kPanel); i < count; ++i) {
            move<kExports>(panel + 4 * i, value + 2 * (first + i), 2);
        }
    }
}

// Moves whole tiles of tokens. The widths must be whole tiles too.
template <bool kExports>
void move_tiles(const Cache& cache, uint8_t* page, int tokens, uint8_t* unit, Lookahead& lookahead) {
    const int64_t key_dim = cache.key_dim, value_dim = cache.values_in_keys ? 0 : cache.value_dim;
    const int64_t stride = token_bytes(cache), pair_stride = 2 * paired_index(2, 0);
    uint8_t* panels = page + page_layout(cache).values_offset;
    Lookahead ahead = lookahead;  // a copy that stays in registers
    for (int slot = 0; slot < tokens; slot += kTileTokens, unit += kTileTokens * stride) {
        uint8_t* keys = page + 2 * paired_index(0, slot);
        for (uint64_t i = 0; i < uint64_t(key_dim); i += kTileValues, keys += kTileValues / 2 * pair_stride) {
            if (i % kLookaheadValues == 0) ahead.advance();
            if (kExports) transpose(keys, pair_stride, unit + 2 * i, stride);
            else transpose(unit + 2 * i, stride, keys, pair_stride);
        }
        uint8_t* values = panels + slot / 2 * pair_stride;
        for (uint64_t i = 0; i < uint64_t(value_dim); i += kTileValues) {
            if (i % kLookaheadValues == 0) ahead.advance();
            for (int pair = 0; pair < kTileTokens / 2; ++pair) {
                uint8_t* paged = values + i / kPanel * kValuePanelBytes + pair * pair_stride + i % kPanel * 4;
                uint8_t* stored = unit + 2 * pair * stride + 2 * (key_dim + i);
                if (kExports) {
                    Values a = load<Values>(paged), b = load<Values>(paged + 16);
                    zip(a, b), zip(a, b), zip(a, b);  // four zips change nothing, so three undo one
                    store(stored, a), store(stored + stride, b);
                } else {
                    Values a = load<Values>(stored), b = load<Values>(stored + stride);
                    zip(a, b);
                    store(paged, a), store(paged + 16, b);
                }
            }
        }
    }
    lookahead = ahead;
}

// Moves an 8-bit token's scales, which follow its codes.
template <bool kExports>
void move_scales(uint8_t* page, int slot, uint8_t* scales) {
    for (int part = 0; part < 2; ++part) move<kExports>(page + 4 * (part * kPanel + slot), scales + 4 * part, 4);
}

// Moves one 8-bit token, of any widths.
template <bool kExports>
void move_quantised_token(const Cache& cache, uint8_t* page, int slot, uint8_t* token) {
    const auto move_keys = [&](uint8_t* panel, uint8_t* stored, int64_t width) {
        uint8_t* paged = panel + kGroup * slot;
        for (; width >= kGroup; width -= kGroup, paged += kGroupValues, stored += kGroup) {
            move<kExports>(paged, stored, kGroup);
        }
        if (width) move<kExports>(paged, stored, width);
    };
    const uint64_t first = first_part_dim(cache), second = second_part_dim(cache);
    uint8_t* panels = page + page_layout(cache).values_offset;
    move_keys(page + kPageScaleBytes, token, first);
    if (cache.values_in_keys) {
        move_keys(panels, token + first, second);
    } else {
        uint8_t* values = panels + slot / kGroup * kGroupValues + slot % kGroup;
        for (uint64_t i = 0; i < second; ++i) {
            move<kExports>(values + i / kPanel * kCodePanelBytes + i % kPanel * kGroup, token + first + i, 1);
        }
    }
    move_scales<kExports>(page, slot, token + first + second);
}

// Moves whole tiles of 8-bit tokens. Both parts must be whole tiles too.
template <bool kExports>
void move_quantised_tiles(const Cache& cache, uint8_t* page, int tokens, uint8_t* unit, Lookahead& lookahead) {
    const uint64_t first = first_part_dim(cache), second = second_part_dim(cache), stride = token_bytes(cache);
    const uint64_t key_dim = cache.key_dim;  // the panel of a key's second part continues that of its first
    uint8_t* panels = page + page_layout(cache).values_offset;
    Lookahead ahead = lookahead;
    for (int slot = 0; slot < tokens; slot += kTileTokens, unit += kTileTokens * stride) {
        for (uint64_t i = 0; i < first + second; i += kTileCodes) {
            if (i % (2 * kLookaheadValues) == 0) ahead.advance();
            if (i < key_dim) {
                uint8_t* keys = page + kPageScaleBytes + i * kPanel + kGroup * slot;
                if (kExports) transpose(keys, kGroupValues, unit + i, stride);
                else transpose(unit + i, stride, keys, kGroupValues);
            } else {
                const uint64_t column = i - key_dim;
                uint8_t* values = panels + column / kPanel * kCodePanelBytes + slot * kPanel + column % kPanel * kGroup;
                if (kExports) transpose_codes<2>(values, kTileCodes, unit + i, stride);
                else transpose_codes<1>(unit + i, stride, values, kTileCodes);
            }
        }
        for (int i = 0; i < kTileTokens; ++i) move_scales<kExports>(page, slot + i, unit + i * stride + first + second);
    }
    lookahead = ahead;
}

template <bool kExports>
void move_quantised_unit(const Cache& cache, uint8_t* page, int tokens, uint8_t* unit, Lookahead& ahead) {
    const bool tiles_fit = cache.key_dim % kTileCodes == 0 && cache.value_dim % kTileCodes == 0;
    const int tiled = tiles_fit ? tokens - tokens % kTileTokens : 0;
    move_quantised_tiles<kExports>(cache, page, tiled, unit, ahead);
    for (int slot = tiled; slot < tokens; ++slot) {
        move_quantised_token<kExports>(cache, page, slot, unit + slot * token_bytes(cache));
    }
}

template <bool kExports>
void move_unit(const Cache& cache, uint8_t* page, int tokens, uint8_t* unit, Lookahead& ahead) {
    if (cache.type != KvType::kBf16) return move_quantised_unit<kExports>(cache, page, tokens, unit, ahead);
    const bool tiles_fit = cache.key_dim % kTileValues == 0 && cache.value_dim % kTileValues == 0;
    const int tiled = tiles_fit ? tokens - tokens % kTileTokens : 0;
    move_tiles<kExports>(cache, page, tiled, unit, ahead);
    for (int slot = tiled; slot < tokens; ++slot) {
        move_token<kExports>(cache, page, slot, unit + slot * token_bytes(cache));
    }
}

}  // namespace

void write_kv(Context& context, const Cache& cache, int layer, const Rows& keys, const Rows& values) {
    const int rows = *keys.count, heads = cache.heads;
    const int runs = ceil_div(rows, kPanel), splits = rows > 1 ? heads : 1;
    context.run_with_scratch(runs * splits, token_bytes(cache), [&](int task, uint8_t* scratch) {
        uint16_t* token = reinterpret_cast<uint16_t*>(scratch);
        const int first = task / splits * kPanel;
        for (int head = task % splits; head < heads; head += splits) {
            for (int row = first; row < least(rows, first + kPanel); ++row) {
                const int position = keys.positions[row];
                uint8_t* page = page_at(cache, layer * heads + head, page_table(keys, row)[position / kPanel]);
                if (cache.type != KvType::kBf16) {
                    quantise_token(cache, head_at(keys, row, head), head_at(values, row, head), scratch);
                    move_quantised_token<false>(cache, page, position % kPanel, scratch);
                    continue;
                }
                context.isa.to_finite_bf16(head_at(keys, row, head), cache.key_dim, token);
                if (!cache.values_in_keys) {
                    context.isa.to_finite_bf16(head_at(values, row, head), cache.value_dim, token + cache.key_dim);
                }
                move_token<false>(cache, page, position % kPanel, scratch);
            }
        }
    });
}

void export_unit(const Cache& cache, const uint8_t* page, int tokens, uint8_t* unit, Lookahead& ahead) {
    move_unit<true>(cache, const_cast<uint8_t*>(page), tokens, unit, ahead);
}

void import_unit(const Cache& cache, uint8_t* page, int tokens, const uint8_t* unit, Lookahead& ahead) {
    move_unit<false>(cache, page, tokens, const_cast<uint8_t*>(unit), ahead);
}

void export_page(const Cache& cache, int page, int tokens, uint8_t* block, int64_t units, int64_t unit_stride) {
    Lookahead none;
    for (int64_t i = 0; i < units; ++i) export_unit(cache, page_at(cache, i, page), tokens, block + i * unit_stride, none);
}

void import_page(const Cache& cache, int page, int tokens, const uint8_t* block, int64_t units, int64_t unit_stride) {
    Lookahead none;
    for (int64_t i = 0; i < units; ++i) import_unit(cache, page_at(cache, i, page), tokens, block + i * unit_stride, none);
}

}  // namespace splitfire
