// Cuts a step's queries into tiles, and shares the tiles among the threads.
#include <cmath>

#include "ops.h"

namespace splitfire {
namespace {

constexpr uint64_t kMaxPartialBytes = 64 << 20;

using Tile = AttentionPlan::Tile;

int first_visible(Window window, int position) {
    if (!window.tokens) return 0;
    return window.chunked ? position - position % window.tokens : most(position - window.tokens + 1, 0);
}

// A thread's tiles follow each other on one head of one sequence, whose pages then stay in its cache.
void cut_tiles(const Rows& rows, int kv_heads, int tile_rows, std::vector<Tile>& tiles) {
    const int group = rows.heads / kv_heads;
    for (int kv_head = 0; kv_head < kv_heads; ++kv_head) {
        for (int row = 0, end = 0; row < *rows.count; row = end) {
            while (end < *rows.count && rows.sequences[end] == rows.sequences[row]) ++end;
            for (int query = row * group; query < end * group; query += tile_rows) {
                tiles.push_back({kv_head, query, int(least(end * group - query, tile_rows))});
            }
        }
    }
}

}  // namespace

void attend(Context& context, const Cache& cache, int layer, const Rows& queries, float scale, const Rows& out,
            Window window, const float* position_scales, const float* sinks) {
    const Isa& isa = context.isa;
    const PageLayout layout = page_layout(cache);
    const int group = queries.heads / cache.heads;
    AttentionPlan& plan = context.attention;
    plan.clear();
    cut_tiles(queries, cache.heads, layout.values_in_keys ? isa.latent_tile_rows : isa.tile_rows, plan.tiles);
    const auto first_pages_of = [&](const Tile& tile) {
        const int row = tile.first_query / group, block = first_visible(window, queries.positions[row]) / kPanel;
        return PageList{page_at(cache, layer * cache.heads + tile.kv_head, 0), page_table(queries, row) + block,
                        queries.positions[row] / kPanel + 1 - block};
    };
    const auto task_of = [&](const Tile& tile) {
        AttentionTask task;
        task.rows = tile.queries;
        for (int i = 0; i < tile.queries; ++i) {
            const int row = (tile.first_query + i) / group, head = tile.kv_head * group + (tile.first_query + i) % group;
            const int position = queries.positions[row];
            task.queries[i] = {head_at(queries, row, head), head_at(out, row, head),
                               position_scales ? scale * position_scales[position] : scale,
                               sinks ? sinks[head] : -INFINITY, first_visible(window, position), position};
        }
        task.first_span = task.queries[0].first / kSpan;
        task.last_span = task.queries[task.rows - 1].last / kSpan;
        task.pages = page_at(cache, layer * cache.heads + tile.kv_head, 0);
        task.page_stride = page_stride(cache);
        task.page_table = page_table(queries, tile.first_query / group);
        task.next_task = first_pages_of(&tile == &plan.tiles.back() ? tile : (&tile)[1]);
        task.layout = layout;
        task.key_dim = cache.key_dim;
        task.value_dim = cache.value_dim;
        return task;
    };

    // With too few tiles to keep every thread busy, each span of each is a task of its own.
    const int tiles = plan.tiles.size();
    if (context.pool.threads() > 1 && tiles < 8 * context.pool.threads()) {
        for (int tile = 0; tile < tiles; ++tile) {
            const AttentionTask& task = plan.tasks.emplace_back(task_of(plan.tiles[tile]));
            plan.first_spans.push_back(plan.spans.size());
            for (int span = task.first_span; span <= task.last_span; ++span) plan.spans.push_back({tile, span});
        }
    }
    const int64_t spans = plan.spans.size();
    const int64_t scratch_bytes = attention_scratch_bytes(layout), floats = partial_floats(layout);
    if (spans <= tiles || spans * floats * sizeof(float) > kMaxPartialBytes) {
        context.run_with_scratch(tiles, scratch_bytes,
                                 [&](int tile, uint8_t* scratch) { isa.attend(task_of(plan.tiles[tile]), scratch); });
        return;
    }
    float* partials = context.partials.reserve<float>(spans * floats);
    context.run_with_scratch(spans, scratch_bytes, [&](int span, uint8_t* scratch) {
        isa.attend_span(plan.tasks[plan.spans[span].tile], plan.spans[span].index, partials + span * floats, scratch);
    });
    context.each_row(tiles, [&](int tile) {
        isa.merge_spans(plan.tasks[tile], partials + plan.first_spans[tile] * floats);
    });
}

}  // namespace splitfire
