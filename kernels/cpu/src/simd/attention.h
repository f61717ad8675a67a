// Paged attention. Spans lie at fixed absolute positions; each gets its own softmax, and they are merged in order.
// A position that a query does not see adds an exact zero, so the other queries in its tile change nothing.
#pragma once
#include "latent.h"

namespace splitfire {
namespace {

constexpr int kSpanPages = kSpan / kPanel;
constexpr int kQueryBytes = kRowBytes<Format::kBf16>;
constexpr int kSumsOffset = kHalfPanel;  // in a partial, after the maxima
static_assert(kMaxTileRows <= kSumsOffset);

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

// Turns one query's scores, from position `start` on, into weights. Both results are in powers of two.
// With `value_scales`, each weight is staged times that of its position.
SF_INLINE void softmax(const Query& query, int start, int pages, int page_stride, float* scores, uint8_t* weights,
                       bool bf16, const float* value_scales, float& maximum, float& sum) {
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
            const int index = page * kPanel + i;
            stage(weights, index, value_scales ? weight * load(value_scales + index) : weight, bf16);
        }
    }
    sum = sum_lanes(total);
}

// The pages of a span that a task's queries see, followed by the next few, to prefetch.
struct SpanPages {
    static constexpr int kAhead = 4;
    int first, count;
    bool is_last;  // of the task's spans
    const uint8_t* pages[kSpanPages + kAhead];

    SpanPages(const AttentionTask& task, int span) {
        const int last = task.queries[task.rows - 1].last / kPanel;
        first = most(span * kSpanPages, task.queries[0].first / kPanel);
        count = least((span + 1) * kSpanPages, last + 1) - first;
        is_last = span == task.last_span;
        for (int page = 0; page < count + kAhead; ++page) {
            pages[page] = task.pages + task.page_table[least(first + page, last)] * task.page_stride;
        }
    }
};

// Turns a span's scores into weights, staged as [row][kSpan], and writes the partial's maxima and sums.
SF_INLINE void softmax_rows(const AttentionTask& task, const SpanPages& span, bool bf16, float* partial,
                            const AttentionScratch& scratch, const float* value_scales = nullptr) {
    for (int row = 0; row < task.rows; ++row) {
        softmax(task.queries[row], span.first * kPanel, span.count, task.rows * kPanel, scratch.scores + row * kPanel,
                scratch.weights + row * kSpan * (bf16 ? 2 : 4), bf16, value_scales, partial[row],
                partial[kSumsOffset + row]);
    }
}

// Finishes a span of MLA, whose scores are ready.
template <class Latent = Bf16Latent>
void weigh_latent(const AttentionTask& task, const SpanPages& span, float* partial, const AttentionScratch& scratch,
                  const float* value_scales = nullptr) {
    softmax_rows(task, span, false, partial, scratch, value_scales);
    const float* weights = reinterpret_cast<const float*>(scratch.weights);
    weigh_keys_of<kTileRows, Latent>(task.rows, span.pages, span.count, task.value_dim, weights, partial + kPanel);
}

// Computes one span's partial result on the register tile. amx/attention.h has the other way to do so.
struct VectorAttention {
    static void stage_queries(const AttentionTask& task, const AttentionScratch& scratch) {
        for (int row = 0; row < task.rows; ++row) {
            uint8_t* staged = scratch.queries + row * kQueryBytes;
            stage_row(task.queries[row].vector, task.key_dim, 1, kBf16Dot, staged, kMaxTileRows * kQueryBytes);
        }
    }

    static void compute_span(const AttentionTask& task, const SpanPages& span, float* partial,
                             const AttentionScratch& scratch) {
        constexpr int kBytes = group_bytes(Format::kBf16), kValuePagesAhead = 2;
        const PageLayout& layout = task.layout;
        const uint8_t* const* pages = span.pages;
        const int rows = task.rows;
        for (int page = 0; page < span.count; ++page) {
            for (int group = 0; group < layout.key_groups; group += kSpanGroups) {
                using Ahead = Prefetcher<kBytes / kLine, 3>;
                const int groups = least(layout.key_groups - group, kSpanGroups), offset = group * kBytes;
                const Run<Format::kBf16, Ahead> keys{pages[page] + offset, groups, {pages[page + 1] + offset, kBytes}};
                const uint8_t* queries = scratch.queries + group / kSpanGroups * kMaxTileRows * kQueryBytes;
                tile_of<kTileRows>(rows, keys, queries, scratch.scores + page * rows * kPanel, group > 0);
            }
        }
        if (layout.values_in_keys) return weigh_latent(task, span, partial, scratch);
        softmax_rows(task, span, kBf16Dot, partial, scratch);
        for (int panel = 0; panel < layout.value_panels; ++panel) {
            const int64_t offset = layout.values_offset + panel * kValuePanelBytes;
            const PagedRun values{pages, span.count, offset, pages + kValuePagesAhead};
            tile_of<kTileRows>(rows, values, scratch.weights, partial + kPanel + panel * rows * kPanel, false);
        }
    }
};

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
        const Vec sink = power_of_two(at_most(splat(task.queries[row].sink * kLog2E - total[row]), 126));
        const float scale = 1 / (total[kSumsOffset + row] + sink[0]);
        for (int i = 0; i < task.value_dim; i += kLanes) {
            const Vec value = load(total + kPanel + (i / kPanel * task.rows + row) * kPanel + i % kPanel);
            store_some(task.queries[row].output + i, value * scale, task.value_dim - i);
        }
    }
}

template <class Method>
void attend(const AttentionTask& task, uint8_t* memory) {
    const AttentionScratch scratch(task, memory);
    float *total = scratch.partials, *next = total + partial_floats(task.layout);
    Method::stage_queries(task, scratch);
    Method::compute_span(task, SpanPages(task, task.first_span), total, scratch);
    for (int span = task.first_span + 1; span <= task.last_span; ++span) {
        Method::compute_span(task, SpanPages(task, span), next, scratch);
        merge(task, total, next);
    }
    write_attended(task, total);
}

template <class Method>
void attend_span(const AttentionTask& task, int span, float* partial, uint8_t* memory) {
    const AttentionScratch scratch(task, memory);
    Method::stage_queries(task, scratch);
    Method::compute_span(task, SpanPages(task, span), partial, scratch);
}

inline void merge_spans(const AttentionTask& task, float* partials) {
    for (int span = 1; span <= task.last_span - task.first_span; ++span) {
        merge(task, partials, partials + span * partial_floats(task.layout));
    }
    write_attended(task, partials);
}

}  // namespace
}  // namespace splitfire
