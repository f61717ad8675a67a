// Rows times one panel. The including file has defined kDirectRows.
#pragma once
#include "tile.h"

namespace splitfire {
namespace {

constexpr int kStreamAheadBytes = 4096;

// Calls visit(first group, groups, source) for each span of a panel.
template <Format format, class Ahead, class Visit>
SF_INLINE void each_span(const Panel& panel, Visit visit) {
    const Escape* escapes = panel.escapes;
    for (int first = 0; first < panel.groups; first += kSpanGroups) {
        const int groups = least(panel.groups - first, kSpanGroups);
        const uint8_t* data = panel.data + int64_t{first} * group_bytes(format);
        const Ahead ahead{data + kStreamAheadBytes, group_bytes(format)};
        if constexpr (format == Format::kPacked) {
            while (*escapes >> kEscapeGroupShift < uint32_t(first)) ++escapes;
            // The next panel's palette and escapes lie just after this one's.
            __builtin_prefetch(panel.palette + kLine);
            __builtin_prefetch(escapes + 2 * kLine / sizeof(Escape));
            visit(first, groups, PackedRun<Ahead>{panel, first, groups, escapes, ahead});
        } else {
            visit(first, groups, Run<format, Ahead>{data, groups, ahead});
        }
    }
}

// Few rows wait for memory: the weights go from there straight into registers.
template <Format format>
void multiply_streaming(const PanelTask& task, float* sums) {
    using Ahead = Prefetcher<group_bytes(format) / kLine, 3>;
    each_span<format, Ahead>(task.panel, [&](int first, int, const auto& source) SF_LAMBDA {
        const uint8_t* inputs = task.staged + int64_t{first} / kSpanGroups * task.rows * kRowBytes<format>;
        tile_of<kDirectRows>(task.rows, source, inputs, sums, first > 0);
    });
}

// Many rows wait for arithmetic: each span is unpacked once, and its tiles share the prefetching of the next.
template <Format format>
void multiply_blocked(const PanelTask& task, float* sums, uint8_t* unpacked) {
    constexpr Format kReady = kPaired<format> ? Format::kBf16 : Format::kF32;
    const int tiles = ceil_div(task.rows, kTileRows);
    each_span<format, Prefetcher<0, 0>>(task.panel, [&](int first, int groups, const auto& source) SF_LAMBDA {
        const uint8_t* data = task.panel.data + int64_t{first} * group_bytes(format);
        const uint8_t* weights = data;
        if constexpr (format != kReady) {
            uint8_t* out = unpacked;
            source.each_group([&](const auto& group) SF_LAMBDA {
                copy_group<kReady>(group, out);
                out += group_bytes(kReady);
            });
            weights = unpacked;
        }
        using Ahead = Prefetcher<kPaired<format> ? 2 : 4, 2>;
        Ahead ahead{data + kSpanGroups * group_bytes(format), ceil_div(group_bytes(format), tiles)};
        const uint8_t* inputs = task.staged + int64_t{first} / kSpanGroups * task.rows * kRowBytes<format>;
        for (int index = 0, row = 0; index < tiles; ++index, ahead.next += ahead.step * groups) {
            const int rows = ceil_div(task.rows - row, tiles - index);
            const Run<kReady, Ahead> run{weights, groups, ahead};
            tile_of<kTileRows>(rows, run, inputs + row * kRowBytes<format>, sums + row * kPanel, first > 0);
            row += rows;
        }
    });
}

void write_outputs(const PanelTask& task, const float* sums) {
    for (int i = 0; i < kHalfPanel; i += kLanes) {
        const int left_count = task.output_count - i, right_count = left_count - (task.gated ? 0 : kHalfPanel);
        const Vec left_bias = task.left_bias ? load_some(task.left_bias + i, left_count) : Vec{};
        const Vec right_bias = task.right_bias ? load_some(task.right_bias + i, right_count) : Vec{};
        for (int row = 0; row < task.rows; ++row) {
            const Vec left = load(sums + row * kPanel + i) + left_bias;
            const Vec right = load(sums + row * kPanel + kHalfPanel + i) + right_bias;
            float* out = task.outputs[row] + task.first_output + i;
            store_some(out, task.gated ? silu(left) * right : left, left_count);
            if (!task.gated) store_some(out + kHalfPanel, right, right_count);
        }
    }
}

template <Format format>
struct FormatTag {
    static constexpr Format kFormat = format;
};

template <class Visit>
SF_INLINE void with_format(Format format, Visit visit) {
    switch (format) {
        case Format::kBf16: return visit(FormatTag<Format::kBf16>{});
        case Format::kF16: return visit(FormatTag<Format::kF16>{});
        case Format::kF32: return visit(FormatTag<Format::kF32>{});
        case Format::kPacked: return visit(FormatTag<Format::kPacked>{});
    }
}

void multiply_panel(const PanelTask& task, uint8_t* scratch) {
    float* sums = reinterpret_cast<float*>(scratch);
    with_format(task.panel.format, [&](auto tag) {
        constexpr Format kFormat = decltype(tag)::kFormat;
        if (task.rows <= kDirectRows) multiply_streaming<kFormat>(task, sums);
        else multiply_blocked<kFormat>(task, sums, scratch + kBlockRows * kPanel * sizeof(float));
    });
    write_outputs(task, sums);
}

// One output's weights: a row of the embedding table.
void read_output(const Panel& panel, int output, int width, float* out) {
    with_format(panel.format, [&](auto tag) {
        constexpr Format kFormat = decltype(tag)::kFormat;
        using Ahead = Prefetcher<group_bytes(kFormat) / kLine, 3>;
        int input = 0;
        each_span<kFormat, Ahead>(panel, [&](int, int, const auto& source) SF_LAMBDA {
            source.each_group([&](const auto& group) SF_LAMBDA {
                SF_UNROLL for (int k = 0; k < kGroup; ++k, ++input) {
                    const Slice<Vec> slice = group.floats(k, output % kHalfPanel / kLanes);
                    if (input < width) out[input] = (output < kHalfPanel ? slice.left : slice.right)[output % kLanes];
                }
            });
        });
    });
}

}  // namespace
}  // namespace splitfire
