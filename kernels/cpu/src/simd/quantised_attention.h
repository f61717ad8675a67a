// Attention over 8-bit pages. The codes are multiplied as they are: a key's scale is applied to its scores, and a value's
// to its softmax weights.
#pragma once
#include "attention.h"
#include "codes.h"

namespace splitfire {
namespace {

// Multiplies codes on the register tile. amx/quantised_attention.h has the other way to do so.
struct VectorTile {
    static void prepare(int) {}

    template <class Source>
    static SF_INLINE void multiply(int rows, Source codes, const uint8_t* inputs, float* sums, bool resume) {
        codes.passes = kSlices / slices_at_once(rows);
        tile_of<kTileRows>(rows, codes, inputs, sums, resume);
    }
};

// Computes one span's partial result, as VectorAttention does for bf16.
template <KvType type, class Tile>
struct QuantisedAttention {
    static constexpr int kStagedSpanBytes = kMaxTileRows * kQueryBytes;

    // Each part of a key has its own spans of staged queries, which are padded with zeros to whole steps of AMX.
    static void stage_queries(const AttentionTask& task, const AttentionScratch& scratch) {
        const auto stage_part = [&](int first, int width, uint8_t* staged) {
            for (int row = 0; row < task.rows; ++row, staged += kQueryBytes) {
                for (int i = 0; i < round_up(width, kPanel); i += kLanes) {
                    const Vec values = load_some(task.queries[row].vector + first + i, width - i);
                    stage(staged + i / kSpan * kStagedSpanBytes, i % kSpan, values * kCodeCorrection<type>, kBf16Dot);
                }
            }
        };
        const int width = task.layout.values_in_keys ? task.value_dim : task.key_dim;
        stage_part(0, width, scratch.queries);
        stage_part(width, task.key_dim - width, rest_of_queries(task, scratch));
    }

    static void compute_span(const AttentionTask& task, const SpanPages& span, float* partial,
                             const AttentionScratch& scratch) {
        const PageLayout& layout = task.layout;
        const int rows = task.rows;
        const uint8_t* next_pages[kSpanPages];
        list_next_pages(task, span, next_pages);
        CodesAhead ahead{next_pages, layout.bytes};
        alignas(kLine) float value_scales[kSpan];
        Tile::prepare(rows);
        for (int page = 0; page < span.count; ++page) {
            score_page(task, span.pages + page, ahead, scratch, scratch.scores + page * rows * kPanel);
            const float* scales = reinterpret_cast<const float*>(span.pages[page]) + (layout.values_in_keys ? 0 : kPanel);
            SF_UNROLL for (int i = 0; i < kPanel; i += kLanes) {
                store(value_scales + page * kPanel + i, load(scales + i) * kCodeCorrection<type>);
            }
        }
        if (layout.values_in_keys) return weigh_latent<QuantisedLatent<type>>(task, span, partial, scratch, value_scales);
        softmax_rows(task, span, kBf16Dot, partial, scratch, value_scales);
        for (int panel = 0; panel < layout.value_panels; ++panel) {
            const int64_t offset = layout.values_offset + panel * kCodePanelBytes;
            const CodeRun<type> values{span.pages, span.count, offset, kPanel / kGroup, ahead};
            Tile::multiply(rows, values, scratch.weights, partial + kPanel + panel * rows * kPanel, false);
        }
    }

private:
    static uint8_t* rest_of_queries(const AttentionTask& task, const AttentionScratch& scratch) {
        return scratch.queries + ceil_div(task.layout.key_groups, kSpanGroups) * kStagedSpanBytes;
    }

    // Lists the pages that are read a span later, by this task or the next.
    static void list_next_pages(const AttentionTask& task, const SpanPages& span, const uint8_t** pages) {
        const PageList& next = task.next_task;
        const int end = task.queries[task.rows - 1].last / kPanel + 1;
        const int distance = least(kSpanPages, end - task.queries[0].first / kPanel);
        for (int i = 0, block = span.first + distance; i < span.count; ++i, ++block) {
            pages[i] = block < end ? task.pages + task.page_table[block] * task.page_stride
                                   : next.page_zero + next.numbers[least(block - end, next.count - 1)] * task.page_stride;
        }
    }

    // scores[row][token] = the sum over the key's parts of queries[row] . codes[token] * scale[token], for `*page`.
    static SF_INLINE void score_page(const AttentionTask& task, const uint8_t* const* page, CodesAhead& ahead,
                                     const AttentionScratch& scratch, float* scores) {
        const PageLayout& layout = task.layout;
        const float* scales = reinterpret_cast<const float*>(*page);
        multiply_keys(task.rows, page, kPageScaleBytes, layout.key_groups, ahead, scratch.queries, scores);
        for (int i = 0; i < task.rows * kPanel; i += kLanes) {
            store(scores + i, load(scores + i) * load(scales + i % kPanel));
        }
        if (!layout.rest_groups) return;
        alignas(kLine) float rest[kMaxTileRows * kPanel];
        const uint8_t* queries = rest_of_queries(task, scratch);
        multiply_keys(task.rows, page, layout.values_offset, layout.rest_groups, ahead, queries, rest);
        for (int i = 0; i < task.rows * kPanel; i += kLanes) {
            store(scores + i, fused(load(rest + i), load(scales + kPanel + i % kPanel), load(scores + i)));
        }
    }

    static void multiply_keys(int rows, const uint8_t* const* page, int64_t offset, int groups, CodesAhead& ahead,
                              const uint8_t* queries, float* sums) {
        for (int group = 0; group < groups; group += kSpanGroups, queries += kStagedSpanBytes) {
            const int count = least(groups - group, kSpanGroups);
            const CodeRun<type> keys{page, 1, offset + group * kGroupValues, count, ahead};
            Tile::multiply(rows, keys, queries, sums, group > 0);
        }
    }
};

// These two choose the method by the type of the task's pages.

template <class Bf16, class Tile>
void attend_any(const AttentionTask& task, uint8_t* memory) {
    switch (task.layout.type) {
        case KvType::kBf16: return attend<Bf16>(task, memory);
        case KvType::kInt8: return attend<QuantisedAttention<KvType::kInt8, Tile>>(task, memory);
        case KvType::kFp8: return attend<QuantisedAttention<KvType::kFp8, Tile>>(task, memory);
    }
}

template <class Bf16, class Tile>
void attend_span_any(const AttentionTask& task, int span, float* partial, uint8_t* memory) {
    switch (task.layout.type) {
        case KvType::kBf16: return attend_span<Bf16>(task, span, partial, memory);
        case KvType::kInt8: return attend_span<QuantisedAttention<KvType::kInt8, Tile>>(task, span, partial, memory);
        case KvType::kFp8: return attend_span<QuantisedAttention<KvType::kFp8, Tile>>(task, span, partial, memory);
    }
}

}  // namespace
}  // namespace splitfire
