// Prefetching in several streams at once.
//
// One core of a Xeon reads memory about a third faster from several chunks of 4 KiB in turn than from one after
// another, presumably because its hardware prefetcher follows each on its own. So with four streams, a kernel that is
// reading one chunk asks for the last quarter of the next, the third quarter of the one after that, and so on.
#pragma once
#include "vector.h"

namespace splitfire {
namespace {

constexpr int kChunkBytes = 4096;
constexpr int kToL1 = 3, kToL2 = 2;  // as __builtin_prefetch numbers them
constexpr int kMemoryStreams = 8, kBurstBytes = kMemoryStreams * kLine;

// Runs ahead of a reader of consecutive bytes. It depends only on the address, so one task carries on from the last.
template <int kLocality>
class MemoryPrefetcher {
public:
    explicit MemoryPrefetcher(const uint8_t* start) : at_(uintptr_t(start) / kBurstBytes * kBurstBytes) {}

    // Asks for a line of each stream, which keeps pace with kBurstBytes of reading.
    SF_INLINE void burst() {
        constexpr int kStreams = kMemoryStreams, kShareBytes = kChunkBytes / kStreams;
        const auto* first = reinterpret_cast<const uint8_t*>(at_ - at_ % kChunkBytes + at_ % kChunkBytes / kStreams);
        SF_UNROLL for (int stream = 0; stream < kStreams; ++stream) {
            __builtin_prefetch(first + (kStreams - stream) * kChunkBytes + stream * kShareBytes, 0, kLocality);
        }
        at_ += kBurstBytes;
    }

private:
    uintptr_t at_;
};

}  // namespace
}  // namespace splitfire
