// Moves tokens into and out of KV pages. Outside a page, a token is its key and then its value, in bf16.
#include <cstring>

#include "ops.h"

namespace splitfire {
namespace {

// Calls move(place in the page, index in the key, bytes) for each piece of a token's key, whose width is even.
template <class Move>
void each_key_piece(const Cache& cache, uint8_t* page, int slot, Move move) {
    uint8_t* first = page + 2 * paired_index(0, slot);
    for (int64_t i = 0, width = cache.key_width; i < width; i += 2) move(first + 2 * kPanel * i, i, 4);
}

template <class Move>
void each_value_piece(const Cache& cache, uint8_t* page, int slot, Move move) {
    uint8_t* panel = page + page_layout(cache).values_offset + 2 * paired_index(slot, 0);
    for (int64_t first = 0, width = cache.value_width; first < width; first += kPanel, panel += kValuePanelBytes) {
        for (int64_t i = 0, count = least(width - first, kPanel); i < count; ++i) move(panel + 4 * i, first + i, 2);
    }
}

void put_token(const Cache& cache, uint8_t* page, int slot, const uint8_t* token) {
    const auto from = [](const uint8_t* values) {
        return [values](uint8_t* place, int64_t index, int bytes) { memcpy(place, values + 2 * index, bytes); };
    };
    each_key_piece(cache, page, slot, from(token));
    if (!cache.values_in_keys) each_value_piece(cache, page, slot, from(token + 2 * cache.key_width));
}

void get_token(const Cache& cache, uint8_t* page, int slot, uint8_t* token) {
    const auto into = [](uint8_t* values) {
        return [values](uint8_t* place, int64_t index, int bytes) { memcpy(values + 2 * index, place, bytes); };
    };
    each_key_piece(cache, page, slot, into(token));
    if (!cache.values_in_keys) each_value_piece(cache, page, slot, into(token + 2 * cache.key_width));
}

int64_t token_bytes(const Cache& cache) { return 2 * (cache.key_width + (cache.values_in_keys ? 0 : cache.value_width)); }

// Calls move(the head's page, slot, offset in the block) for each token of the first `units` heads.
template <class Move>
void each_token(const Cache& cache, int page, int tokens, int64_t units, int64_t unit_stride, Move move) {
    const int64_t page_bytes = page_layout(cache).bytes;
    for (int64_t unit = 0; unit < units; ++unit) {
        // A page is met in an order that no prefetcher follows, so the next is asked for.
        const uint8_t* next = page_at(cache, least(unit + 1, units - 1), page);
        for (int slot = 0; slot < tokens; ++slot) {
            for (int64_t i = slot * kLine; i < page_bytes; i += tokens * kLine) __builtin_prefetch(next + i);
            move(page_at(cache, unit, page), slot, unit * unit_stride + slot * token_bytes(cache));
        }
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
                context.isa.to_finite_bf16(head_at(keys, row, head), cache.key_width, token);
                if (!cache.values_in_keys) {
                    context.isa.to_finite_bf16(head_at(values, row, head), cache.value_width, token + cache.key_width);
                }
                const int position = keys.positions[row], page = page_table(keys, row)[position / kPanel];
                put_token(cache, page_at(cache, layer * heads + head, page), position % kPanel, scratch);
            }
        }
    });
}

void export_page(const Cache& cache, int page, int tokens, uint8_t* block, int64_t units, int64_t unit_stride) {
    each_token(cache, page, tokens, units, unit_stride,
               [&](uint8_t* at, int slot, int64_t offset) { get_token(cache, at, slot, block + offset); });
}

void import_page(const Cache& cache, int page, int tokens, const uint8_t* block, int64_t units, int64_t unit_stride) {
    each_token(cache, page, tokens, units, unit_stride,
               [&](uint8_t* at, int slot, int64_t offset) { put_token(cache, at, slot, block + offset); });
}

}  // namespace splitfire
