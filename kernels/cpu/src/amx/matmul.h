// Rows times one panel of bf16 weights, packed, dense or MXFP4, on the tiles.
#pragma once
#include "../simd/outputs.h"
#include "../simd/quantised.h"
#include "prefetch.h"
#include "registers.h"

namespace splitfire {
namespace {

constexpr int kStripRows = 2 * kAmxRows;  // the rows that share each load of a tile of weights
constexpr int kAmxBlockRows = kBlockRows / kStripRows * kStripRows;
constexpr int kLeadSteps = 2;   // from unpacking a step to loading it, since a tile's load waits for recent stores
constexpr int kPassSteps = 12;  // the most that stay in the L1 cache while the inputs stream past them
constexpr int kSumsBytes = kAmxBlockRows * kPanelStride;
static_assert(kSumsBytes + (kPassSteps + kLeadSteps) * kStepBytes <= kPanelScratchBytes);
static_assert((kAmxRows - 1) * kLine <= kStagedSlackBytes);

// Stages a block as [strip][step][row][kStepInputs], which is the order in which the tiles read it.
inline void stage_strips(const StagingTask& task) {
    const int first = task.row / kStripRows * kStripRows, rows = least(task.rows - first, kStripRows);
    uint8_t* strip = task.staged + first * ceil_div(task.width, kStepInputs) * kLine;
    stage_steps(task.values, task.width, task.scale, strip + (task.row - first) * kLine, rows * kLine);
}

// A place in a circular buffer of steps of a kBf16 panel.
class Ring {
public:
    Ring(uint8_t* memory, int steps) : begin_(memory), end_(memory + steps * kStepBytes), at_(memory) {}

    SF_INLINE uint8_t* next() {
        uint8_t* step = at_;
        at_ = at_ + kStepBytes == end_ ? begin_ : at_ + kStepBytes;
        return step;
    }

private:
    uint8_t *begin_, *end_, *at_;
};

// Writes a panel's steps into a ring as kBf16, starting with the first kLeadSteps. The last is padded with zeros.
template <Format format>
class Unpacker {
public:
    SF_INLINE Unpacker(const Panel& panel, Ring ring) : data_(panel.data), groups_(panel.groups), ring_(ring) {
        if constexpr (format == Format::kPacked) {
            palette_ = load_palette(panel.palette);
            escape_ = panel.escapes;
            // The next panel's palette and escapes lie just after this one's.
            __builtin_prefetch(panel.palette + kLine);
            __builtin_prefetch(escape_ + 2 * kLine / sizeof(Escape));
        }
        if constexpr (format == Format::kMxfp4) next_scales_ = panel.scales;
        for (int step = 0; step < kLeadSteps; ++step) unpack_step([](int) {});
    }

    // Unpacks the next step, if there is one. In any case, calls between(0) to between(kStepGroups - 1) as it goes.
    template <class Between>
    SF_INLINE void unpack_step(Between between) {
        constexpr int kOutBytes = group_bytes(Format::kBf16);
        const int count = least(groups_ - first_, kStepGroups);
        uint8_t* out = ring_.next();
        if constexpr (format == Format::kMxfp4) {  // a step is one of its blocks
            __builtin_prefetch(next_scales_ + kScalesAheadBytes);
            if (count) scales_ = group_scales<format>({}, next_scales_, 0);
            next_scales_ += kPanel;
        }
        SF_UNROLL for (int i = 0; i < kStepGroups; ++i) {
            between(i);
            if (__builtin_expect(i >= count, 0)) continue;
            copy_group<Format::kBf16>(group(), out + i * kOutBytes);
            data_ += group_bytes(format);
        }
        if (count == 0) return;
        if (count < kStepGroups) memset(out + count * kOutBytes, 0, (kStepGroups - count) * kOutBytes);
        if constexpr (format == Format::kPacked) {
            for (; *escape_ >> kEscapeGroupShift < uint32_t(first_ + count); ++escape_) {
                out[((*escape_ >> 8) - first_ * kGroupValues) * 2 + 1] = *escape_;
            }
        }
        first_ += count;
    }

private:
    SF_INLINE Group<format> group() const {
        if constexpr (format == Format::kPacked) return {data_, palette_};
        else if constexpr (format == Format::kMxfp4) return {data_, &scales_};
        else return {data_};
    }

    const uint8_t* data_;
    int first_ = 0, groups_;
    Ring ring_;
    Bits palette_{};
    const Escape* escape_ = nullptr;
    const uint8_t* next_scales_ = nullptr;
    Slice<Bits> scales_{};
};

SF_INLINE void start_strip(const float* sums, int rows, bool resume) {
    resume ? Sums<0>::load(sums) : Sums<0>::zero();
    if (rows > kAmxRows) resume ? Sums<2>::load(sums + kAmxRows * kPanel) : Sums<2>::zero();
}

SF_INLINE void store_strip(float* sums, int rows) {
    Sums<0>::store(sums);
    if (rows > kAmxRows) Sums<2>::store(sums + kAmxRows * kPanel);
}

// Multiplies a task of one strip, which is bound by memory. The tile instructions are spread among the unpacking and
// the prefetches, because several in a row would hold those up and leave the memory idle.
template <Format format>
void multiply_strip(const PanelTask& task, float* sums, uint8_t* unpacked) {
    constexpr int kBytes = group_bytes(format);
    const int rows = task.rows, steps = ceil_div(task.panel.groups, kStepGroups);
    Ring ring(unpacked, kLeadSteps + 1);
    Unpacker<format> unpacker(task.panel, ring);
    MemoryPrefetcher<kToL1> ahead(task.panel.data);
    const uint8_t* inputs = task.staged;
    start_strip(sums, rows, false);
    for (int step = 0; step < steps; ++step, inputs += rows * kLine) {
        const uint8_t* weights = ring.next();
        unpacker.unpack_step([&](int group) SF_LAMBDA {
            if ((group + 1) * kBytes / kBurstBytes > group * kBytes / kBurstBytes) ahead.burst();
            if (group == 0) load_tile<kInputTile>(inputs, kLine);
            if (group == 1) load_tile<kLeftTile>(weights, kPanelStride);
            if (group == 3) multiply_tiles<0, kInputTile, kLeftTile>();
            if (group == 4) load_tile<kRightTile>(weights + kLine, kPanelStride);
            if (group == 6) multiply_tiles<1, kInputTile, kRightTile>();
            if (group == 7 && rows > kAmxRows) {
                load_tile<kOtherInputTile>(inputs + kAmxRows * kLine, kLine);
                Sums<2>::add<kOtherInputTile>();
            }
        });
    }
    store_strip(sums, rows);
    write_outputs(task, sums, 0, rows);
}

// Writes a task's outputs a few rows at a time, and asks for their cache lines a strip earlier.
class OutputWriter {
public:
    OutputWriter(const PanelTask& task, const float* sums) : task_(task), sums_(sums) {}

    // Goes on by up to `count` rows. Those before `ready` have their sums.
    SF_INLINE void advance(int count, int ready) {
        for (const int end = least(fetched_ + count, task_.rows); fetched_ < end; ++fetched_) {
            const float* out = task_.outputs[fetched_] + task_.first_output;
            __builtin_prefetch(out, 1);
            if (!task_.gated) __builtin_prefetch(out + kHalfPanel, 1);
        }
        const int end = least(written_ + count, ready);
        write_outputs(task_, sums_, written_, end);
        written_ = end;
    }

    SF_INLINE void finish() { write_outputs(task_, sums_, written_, task_.rows); }

private:
    const PanelTask& task_;
    const float* sums_;
    int fetched_ = 0, written_ = 0;
};

// Multiplies a task of several strips, in passes that each take all strips through some steps. The vector units work
// beside the tiles: they unpack during a pass's first strip, and in the last pass they write the earlier strips out.
template <Format format>
void multiply_strips(const PanelTask& task, float* sums, uint8_t* unpacked) {
    constexpr int kWeightBytes = kStepGroups * group_bytes(format), kStepBursts = kWeightBytes / kBurstBytes;
    const int steps = ceil_div(task.panel.groups, kStepGroups);
    const int pass_steps = ceil_div(steps, ceil_div(steps, kPassSteps));
    const int strips = ceil_div(task.rows, kStripRows), rows_per_step = ceil_div(kStripRows, pass_steps);
    Ring ring(unpacked, pass_steps + kLeadSteps);
    Unpacker<format> unpacker(task.panel, ring);
    MemoryPrefetcher<kToL2> ahead(task.panel.data + pass_steps * kWeightBytes);
    OutputWriter writer(task, sums);
    for (int first = 0, credit = 0; first < steps; first += pass_steps) {
        const int end = least(first + pass_steps, steps);
        const Ring pass_start = ring;
        for (int row = 0; row < task.rows; row += kStripRows) {
            const int rows = least(task.rows - row, kStripRows);
            const uint8_t* inputs = task.staged + (int64_t{row} * steps + first * rows) * kLine;
            ring = pass_start;
            start_strip(sums + row * kPanel, rows, first > 0);
            for (int step = first; step < end; ++step, inputs += rows * kLine) {
                stream_tile<kInputTile>(inputs, kLine);
                Sums<0>::add<kInputTile>(ring.next());
                if (rows > kAmxRows) {
                    stream_tile<kOtherInputTile>(inputs + kAmxRows * kLine, kLine);
                    Sums<2>::add<kOtherInputTile>();
                }
                if (row == 0) unpacker.unpack_step([](int) {});
                // Each strip asks for an equal share of the next pass's weights.
                for (credit += kStepBursts; credit >= strips; credit -= strips) ahead.burst();
                if (end == steps) writer.advance(rows_per_step, row);
            }
            store_strip(sums + row * kPanel, rows);
        }
    }
    writer.finish();
}

template <Format format>
void multiply_on_tiles(const PanelTask& task, uint8_t* scratch) {
    float* sums = reinterpret_cast<float*>(scratch);
    configure_tiles(least(task.rows, kAmxRows));
    if (task.rows > kStripRows) multiply_strips<format>(task, sums, scratch + kSumsBytes);
    else multiply_strip<format>(task, sums, scratch + kSumsBytes);
}

}  // namespace
}  // namespace splitfire
