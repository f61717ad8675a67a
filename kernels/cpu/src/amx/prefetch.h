// Prefetches attention's pages in several streams at once, for the reason in simd/prefetch.h.
#pragma once
#include "../simd/attention.h"
#include "../simd/prefetch.h"

namespace splitfire {
namespace {

// Runs ahead of attention, which reads each page's keys, then one chunk of values after another from every page.
class KvPrefetcher {
public:
    static constexpr int kStreams = SpanPages::kAhead, kShareBytes = kChunkBytes / kStreams;

    KvPrefetcher(const AttentionTask& task, const SpanPages& span) : task_(task), layout_(task.layout), span_(span) {
        for (int stream = 0; stream < kStreams; ++stream) next_chunk();
        // What the bursts would have asked for by now.
        for (int at = 0; at < kChunkBytes; at += kLine) {
            for (int stream = at / kShareBytes; stream < kStreams; ++stream) __builtin_prefetch(chunks_[stream] + at);
        }
    }

    // The reader has come to its next chunk.
    SF_INLINE void next_chunk() {
        SF_UNROLL for (int stream = kStreams - 1; stream > 0; --stream) chunks_[stream] = chunks_[stream - 1];
        chunks_[0] = following();
    }

    // Keeps pace with the reading of one of the chunk's four tiles.
    SF_INLINE void burst(int tile) const {
        SF_UNROLL for (int at = tile * kShareBytes / 4; at < (tile + 1) * kShareBytes / 4; at += kLine) {
            SF_UNROLL for (int stream = 0; stream < kStreams; ++stream) {
                __builtin_prefetch(chunks_[stream] + stream * kShareBytes + at);
            }
        }
    }

    // Keeps pace where a chunk has only one step to read.
    SF_INLINE void skip_step() const {
        burst(2);
        burst(3);
    }

private:
    // Returns each chunk in the order of reading, and after the last, those that the next span or task starts with.
    SF_INLINE const uint8_t* following() {
        if (offset_ >= layout_.bytes) {
            const int index = least(page_++, SpanPages::kAhead - 1);
            if (!span_.is_last) return span_.pages[span_.count + index];
            const uint8_t* first = task_.next_task.page_zero + task_.next_task.numbers[0] * task_.page_stride;
            return first + least(index * kChunkBytes, layout_.bytes - kChunkBytes);
        }
        const uint8_t* chunk = span_.pages[page_] + offset_;
        const bool keys = offset_ < layout_.values_offset;
        if (keys && offset_ + kChunkBytes < layout_.values_offset) {
            offset_ += kChunkBytes;
        } else if (++page_ < span_.count) {
            if (keys) offset_ = 0;
        } else {
            page_ = 0;
            offset_ = keys ? layout_.values_offset : offset_ + kChunkBytes;
        }
        return chunk;
    }

    const AttentionTask& task_;
    const PageLayout& layout_;
    const SpanPages& span_;
    int page_ = 0, offset_ = 0;
    const uint8_t* chunks_[kStreams] = {};  // the farthest first
};

}  // namespace
}  // namespace splitfire
