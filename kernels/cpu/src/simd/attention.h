// Paged attention. Spans lie at fixed absolute positions; each gets its own softmax, and they are merged in order.
// A position that a query does not see adds an exact zero, so the other queries in its tile change nothing.
#pragma once
#include "latent.h"

namespace splitfire {
namespace {

constexpr int kSpanPages = kSpan / kPanel;
constexpr int kQueryBytes = kRowBytes<Format::kBf16>;
constexpr int kSumsOffset = kHalfPanel;  // in a partial, after the maxima

struct AttentionScratch {
    float* scores;     // [page][row][kPanel]
    uint8_t* weights;  // [row][kSpan], staged
    float* partials;   // two
    uint8_t* queries;  // [span of the key's width][row][kSpan], staged

    AttentionScratch(const AttentionTask& task, uint8_t* memory) {
        scores = reinterpret_cast<float*>(memory);
        weights = reinterpret_cast<uint8_t*>(scores + kMaxTileRows * kSpan);
        partials = scores + 2 * kMaxTileRows * kSpan;
        queries = reinterpret_cast<uint8_t*>(partials + 2 * partial_floats(task.layout));
    }
};

void stage_queries(const AttentionTask& task, const AttentionScratch& scratch) {
    for (int row = 0; row < task.rows; ++row) {
        uint8_t* staged = scratch.queries + row * kQueryBytes;
        stage_row(task.queries[row].vector, task.key_width, 1, kBf16Dot, staged, kMaxTileRows * kQueryBytes);
    }
}

// Turns one query's scores, from position `start` on, into weights. Both results are in powers of two.
SF_INLINE void softmax(const Query& query, int start, int pages, int page_stride, float* scores, uint8_t* weights,
                       bool bf16, float& maximum, float& sum) {
    constexpr int kVectors = kPanel / kLanes;
    Vec highest[kVectors];
    SF_UNROLL for (int v = 0; v < kVectors; ++v) highest[v] = splat(-kInfinity);
    for (int page = 0; page < pages; ++page) {
        const int position = start + page * kPanel;
        const bool whole = query.first <= position && position + kPanel - 1 <= query.last;
        SF_UNROLL for (int v = 0; v < kVectors; ++v) {
            float* at = scores + page * page_stride + v * kLanes;
            if (!whole) {
                const Ints positions = lane_numbers() + (position + v * kLanes);
                store(at, (positions >= query.first) & (positions <= query.last) ? load(at) : splat(-kInfinity));
            }
            highest[v] = larger(load(at), highest[v]);
        }
    }
    SF_UNROLL for (int v = 1; v < kVectors; ++v) highest[0] = larger(highest[0], highest[v]);
    const float scale = query.scale * kLog2E;
    maximum = max_lanes(highest[0]) * scale;

    const Vec shift = splat(maximum == -kInfinity ? 0 : -maximum);
    Vec total{};
    for (int page = 0; page < pages; ++page) {
        SF_UNROLL for (int i = 0; i < kPanel; i += kLanes) {
            const Vec weight = power_of_two(fused(load(scores + page * page_stride + i), splat(scale), shift));
            total += weight;
            stage(weights, page * kPanel + i, weight, bf16);
        }
    }
    sum = sum_lanes(total);
}

void compute_span(const AttentionTask& task, int span, float* partial, const AttentionScratch& scratch) {
    constexpr int kGroupBytes = group_bytes(Format::kBf16);
    const PageLayout& layout = task.layout;
    const int rows = task.rows, last_page = task.queries[rows - 1].last / kPanel;
    const int first_page = most(span * kSpanPages, task.queries[0].first / kPanel);
    const int page_count = least((span + 1) * kSpanPages, last_page + 1) - first_page;
    constexpr int kPagesAhead = 2;
    const uint8_t* pages[kSpanPages + kPagesAhead];
    for (int page = 0; page < page_count + kPagesAhead; ++page) {
        pages[page] = task.pages + task.page_table[least(first_page + page, last_page)] * task.page_stride;
    }

    for (int page = 0; page < page_count; ++page) {
        for (int group = 0; group < layout.key_groups; group += kSpanGroups) {
            using Ahead = Prefetcher<kGroupBytes / kLine, 3>;
            const int groups = least(layout.key_groups - group, kSpanGroups), offset = group * kGroupBytes;
            const Run<Format::kBf16, Ahead> keys{pages[page] + offset, groups, {pages[page + 1] + offset, kGroupBytes}};
            const uint8_t* queries = scratch.queries + group / kSpanGroups * kMaxTileRows * kQueryBytes;
            tile_of<kTileRows>(rows, keys, queries, scratch.scores + page * rows * kPanel, group > 0);
        }
    }
    const bool bf16 = kBf16Dot && !layout.values_in_keys;
    for (int row = 0; row < rows; ++row) {
        softmax(task.queries[row], first_page * kPanel, page_count, rows * kPanel, scratch.scores + row * kPanel,
                scratch.weights + row * kSpan * (bf16 ? 2 : 4), bf16, partial[row], partial[kSumsOffset + row]);
    }
    if (layout.values_in_keys) {
        const float* weights = reinterpret_cast<const float*>(scratch.weights);
        return weigh_keys_of<kTileRows>(rows, pages, page_count, task.value_width, weights, partial + kPanel);
    }
    for (int panel = 0; panel < layout.value_panels; ++panel) {
        const PagedRun values{pages, page_count, layout.values_offset + panel * kValuePanelBytes, pages + kPagesAhead};
        tile_of<kTileRows>(rows, values, scratch.weights, partial + kPanel + panel * rows * kPanel, false);
    }
}

void merge(const AttentionTask& task, float* total, const float* next) {
    for (int row = 0; row < task.rows; ++row) {
        if (next[kSumsOffset + row] == 0) continue;  // the query sees nothing of this span
        const float maximum = next[row] > total[row] ? next[row] : total[row];
        const Vec kept = power_of_two(splat(total[row] - maximum)), added = power_of_two(splat(next[row] - maximum));
        total[row] = maximum;
        total[kSumsOffset + row] = total[kSumsOffset + row] * kept[0] + next[kSumsOffset + row] * added[0];
        for (int panel = 0; panel < task.layout.value_panels; ++panel) {
            const int at = kPanel + (panel * task.rows + row) * kPanel;
            SF_UNROLL for (int i = at; i < at + kPanel; i += kLanes) {
                store(total + i, fused(load(next + i), added, load(total + i) * kept));
            }
        }
    }
}

void write_attended(const AttentionTask& task, const float* total) {
    for (int row = 0; row < task.rows; ++row) {
        const float scale = 1 / total[kSumsOffset + row];
        for (int i = 0; i < task.value_width; i += kLanes) {
            const Vec value = load(total + kPanel + (i / kPanel * task.rows + row) * kPanel + i % kPanel);
            store_some(task.queries[row].output + i, value * scale, task.value_width - i);
        }
    }
}

void attend(const AttentionTask& task, uint8_t* memory) {
    const AttentionScratch scratch(task, memory);
    float *total = scratch.partials, *next = total + partial_floats(task.layout);
    stage_queries(task, scratch);
    compute_span(task, task.first_span, total, scratch);
    for (int span = task.first_span + 1; span <= task.last_span; ++span) {
        compute_span(task, span, next, scratch);
        merge(task, total, next);
    }
    write_attended(task, total);
}

void attend_span(const AttentionTask& task, int span, float* partial, uint8_t* memory) {
    const AttentionScratch scratch(task, memory);
    stage_queries(task, scratch);
    compute_span(task, span, partial, scratch);
}

void merge_spans(const AttentionTask& task, float* partials) {
    for (int span = 1; span <= task.last_span - task.first_span; ++span) {
        merge(task, partials, partials + span * partial_floats(task.layout));
    }
    write_attended(task, partials);
}

}  // namespace
}  // namespace splitfire
