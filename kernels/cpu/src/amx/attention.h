// Attention's two matmuls on the tiles. A page is one step of the second, so a query's sums do not depend on the page
// that its task starts at: one that it does not see adds an exact zero.
#pragma once
#include "../simd/attention.h"
#include "prefetch.h"
#include "registers.h"

namespace splitfire {
namespace {

constexpr int kQueryStepBytes = kAmxRows * kLine;

static_assert(kChunkBytes == 2 * kStepBytes && kValuePanelBytes == kStepBytes);

// Adds the product of tile kInputs and a step of a page, which is the first or second `half` of its chunk.
template <int kSums, int kInputs>
SF_INLINE void add_step(const uint8_t* step, const KvPrefetcher& ahead, int half) {
    ahead.burst(2 * half);
    load_tile<kLeftTile>(step, kPanelStride);
    multiply_tiles<kSums, kInputs, kLeftTile>();
    ahead.burst(2 * half + 1);
    load_tile<kRightTile>(step + kLine, kPanelStride);
    multiply_tiles<kSums + 1, kInputs, kRightTile>();
}

// scores[row][token] = queries[row][k] * keys[k][token], for one page.
template <int kSums>
SF_INLINE void score_page(const uint8_t* keys, int key_bytes, const uint8_t* queries, bool load_queries,
                          KvPrefetcher& ahead, float* scores) {
    // What follows the keys may be another page, and hold NaN, so a last step that is not whole is copied.
    alignas(kLine) uint8_t padded[kStepBytes];
    const auto step_at = [&](int offset) SF_LAMBDA -> const uint8_t* {
        if (__builtin_expect(offset + kStepBytes <= key_bytes, 1)) return keys + offset;
        SF_UNROLL for (int i = 0; i < kStepBytes; i += kLine) {
            store(padded + i, offset + i < key_bytes ? load<Bits>(keys + offset + i) : Bits{});
        }
        return padded;
    };
    Sums<kSums>::zero();
    for (int offset = 0; offset < key_bytes; offset += kChunkBytes, queries += 2 * kQueryStepBytes) {
        ahead.next_chunk();
        if (load_queries) load_tile<kInputTile>(queries, kLine);
        add_step<kSums, kInputTile>(step_at(offset), ahead, 0);
        if (offset + kStepBytes < key_bytes) {
            if (load_queries) load_tile<kOtherInputTile>(queries + kQueryStepBytes, kLine);
            add_step<kSums, kOtherInputTile>(step_at(offset + kStepBytes), ahead, 1);
        } else {
            ahead.skip_step();
        }
    }
    Sums<kSums>::store(scores);
}

// Computes one span's partial result. MLA's values are weighed in fp32 on the vector units, where they lie.
struct AmxAttention {
    // Stages the queries as [step][row][kStepInputs], and asks for the cache lines of their outputs.
    static void stage_queries(const AttentionTask& task, const AttentionScratch& scratch) {
        for (int row = 0; row < task.rows; ++row) {
            const Query& query = task.queries[row];
            stage_steps(query.vector, task.key_dim, 1, scratch.queries + row * kLine, kQueryStepBytes);
            for (int i = 0; i < task.value_dim; i += kLanes) __builtin_prefetch(query.output + i, 1);
        }
    }

    static void compute_span(const AttentionTask& task, const SpanPages& span, float* partial,
                             const AttentionScratch& scratch) {
        const PageLayout& layout = task.layout;
        const uint8_t* const* pages = span.pages;
        const int rows = task.rows;
        const int key_bytes = layout.values_offset;
        KvPrefetcher ahead(task, span);
        configure_tiles(rows);
        for (int page = 0; page < span.count; ++page) {
            const bool load_queries = page == 0 || key_bytes > kChunkBytes;  // narrow ones stay in their two tiles
            float* scores = scratch.scores + page * rows * kPanel;
            // Pages take turns on two pairs of tiles, so that one is stored while the next is computed.
            if (page % 2) score_page<2>(pages[page], key_bytes, scratch.queries, load_queries, ahead, scores);
            else score_page<0>(pages[page], key_bytes, scratch.queries, load_queries, ahead, scores);
        }
        if (layout.values_in_keys) return weigh_latent(task, span, partial, scratch);
        softmax_rows(task, span, true, partial, scratch);
        for (int panel = 0; panel < layout.value_panels; panel += 2) {
            const int64_t offset = layout.values_offset + panel * kValuePanelBytes;
            const bool both = panel + 1 < layout.value_panels;
            Sums<0>::zero();
            Sums<2>::zero();
            for (int page = 0; page < span.count; ++page) {
                ahead.next_chunk();
                load_tile<kInputTile>(scratch.weights + page * kLine, kRowBytes<Format::kBf16>);
                add_step<0, kInputTile>(pages[page] + offset, ahead, 0);
                if (both) add_step<2, kInputTile>(pages[page] + offset + kValuePanelBytes, ahead, 1);
                else ahead.skip_step();
            }
            float* sums = partial + kPanel + panel * rows * kPanel;
            Sums<0>::store(sums);
            if (both) Sums<2>::store(sums + rows * kPanel);
        }
    }
};

}  // namespace
}  // namespace splitfire
