// Moves batches of blocks between pages and their stored form (docs/kv-store.md), checksums included.
//
// Each unit passes through a private buffer that stays in the CPU's cache, so every byte crosses the memory bus once each
// way, and a reader verifies the very bytes that it keeps. blocks.py mirrors the structs and the error codes.
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <cstring>

#include "engine.h"
#include "pages.h"

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace splitfire {

// The pages' side of a batch.
struct PageUnits {
    Cache panels;  // with no `data`, a unit in a page already has its stored layout
    uint8_t* data;
    int64_t page_stride, unit_stride;
    int64_t token_bytes, state_bytes;  // of a unit
    const uint64_t* numbers;           // of the rank's units, within a whole block
    int64_t first, count;              // the rank's units that move; `data` points at the first
};

// The stored side of a batch.
struct StoredBytes {
    uint8_t* data;
    int64_t size;
    uint8_t* populated;  // for a shared mapping, a flag for each OS page that is known to have memory behind it
};

using Checksum = uint64_t (*)(const void* data, size_t size, uint64_t seed);

namespace {

constexpr int64_t kExpired = -1, kNoMemory = -2, kBadSpans = -3;
constexpr int kChecksumBytes = 8;
constexpr int kPopulateRead = 22, kPopulateWrite = 23;  // Linux 5.14's MADV_POPULATE_*, which older headers lack

struct Span {
    uint64_t offset, length;
};

// A batch is these records end to end, each followed by the spans that hold the rank's units of the block.
struct Record {
    uint64_t page, tokens, seed, span_count;

    const Span* begin() const { return reinterpret_cast<const Span*>(this + 1); }
    const Span* end() const { return begin() + span_count; }
    const Record* next() const { return reinterpret_cast<const Record*>(end()); }
};

// Reads a record's spans as one run of bytes.
class Cursor {
public:
    Cursor(uint8_t* data, const Record& record) : data_(data), span_(record.begin()) {}

    // Calls move(address, bytes before it, bytes) for each contiguous piece of the next `size` bytes.
    template <class Move>
    void take(int64_t size, Move move) {
        for (int64_t done = 0; done < size;) {
            if (at_ == end_) at_ = data_ + span_->offset, end_ = at_ + span_->length, ++span_;
            const int64_t piece = least(size - done, end_ - at_);
            move(at_, done, piece);
            at_ += piece, done += piece;
        }
    }

    Lookahead lookahead(int64_t size) const { return {at_, least(size, end_ - at_)}; }

private:
    uint8_t *data_, *at_ = nullptr, *end_ = nullptr;
    const Span* span_;
};

// Copies past the cache where the CPU can, which saves reading the lines that are about to be overwritten.
void stream(uint8_t* to, const uint8_t* from, int64_t size, Lookahead& lookahead) {
    Lookahead ahead = lookahead;
    int64_t done = least(size, -reinterpret_cast<uintptr_t>(to) % kLine);
    memcpy(to, from, done);
    const int64_t period = most(size / kLine / most(ahead.steps_left(), 1), 1);
    for (int64_t countdown = 1; done + kLine <= size; done += kLine) {
        if (--countdown == 0) ahead.advance(), countdown = period;
#if defined(__x86_64__)
        for (int i = 0; i < kLine; i += 16) {
            const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done + i));
            _mm_stream_si128(reinterpret_cast<__m128i*>(to + done + i), bytes);
        }
#else
        memcpy(to + done, from + done, kLine);
#endif
    }
    memcpy(to + done, from + done, size - done);
    lookahead = ahead;
}

// Orders the streamed stores before whatever tells another thread or process that they are done.
void end_streaming() {
#if defined(__x86_64__)
    _mm_sfence();
#endif
}

// Maps a span's memory ahead of its use. That is cheaper than a fault for each page, and fails where a fault would raise
// SIGBUS.
bool populate(const StoredBytes& stored, const Span& span, int advice) {
    static const uint64_t page_bytes = sysconf(_SC_PAGESIZE);
    const uint64_t first = span.offset / page_bytes, count = ceil_div(span.offset + span.length, page_bytes) - first;
    if (!stored.populated || !memchr(stored.populated + first, 0, count)) return true;
    if (madvise(stored.data + first * page_bytes, count * page_bytes, advice) != 0) return false;
    memset(stored.populated + first, 1, count);
    return true;
}

class Batch {
public:
    Batch(const PageUnits& pages, const StoredBytes& stored, Checksum checksum, double seconds)
        : pages_(pages), stored_(stored), checksum_(checksum), seconds_(seconds) {}

    // Each returns 1 if the block was moved, 0 if its bytes are wrong, or an error code.

    int64_t encode(const Record& record) {
        if (const int64_t error = begin(record, kPopulateWrite)) return error;
        Cursor cursor = first_unit(record);
        for (int64_t i = 0; i < pages_.count; ++i) {
            const uint8_t* source = page_unit(record, i);
            Lookahead ahead(source + pages_.unit_stride, i + 1 < pages_.count ? pages_.unit_stride : 0);
            if (pages_.panels.data) export_unit(pages_.panels, source, record.tokens, unit_, ahead);
            else memcpy(unit_, source, unit_bytes_);
            const uint64_t sum = checksum_of(record, i);
            memcpy(unit_ + unit_bytes_, &sum, kChecksumBytes);
            // The room may be another block's by now. A pause just after this check is left to the readers' checksums.
            if (has_expired()) return kExpired;
            cursor.take(stride(), [&](uint8_t* to, int64_t at, int64_t size) { stream(to, unit_ + at, size, ahead); });
        }
        return 1;
    }

    int64_t decode(const Record& record) {
        if (const int64_t error = begin(record, kPopulateRead)) return error;
        Cursor cursor = first_unit(record);
        const bool fills_panels = unit_bytes_ == pages_.unit_stride;  // so they have no byte that must be kept
        for (int64_t i = 0; i < pages_.count; ++i) {
            cursor.take(stride(), [&](uint8_t* from, int64_t at, int64_t size) { memcpy(unit_ + at, from, size); });
            if (has_expired()) return kExpired;
            const uint64_t sum = checksum_of(record, i);
            if (memcmp(unit_ + unit_bytes_, &sum, kChecksumBytes) != 0) return 0;
            Lookahead ahead = cursor.lookahead(stride());
            uint8_t* target = page_unit(record, i);
            if (!pages_.panels.data) {
                stream(target, unit_, unit_bytes_, ahead);
            } else if (fills_panels) {
                import_unit(pages_.panels, panels_, record.tokens, unit_, ahead);
                stream(target, panels_, unit_bytes_, ahead);
            } else {
                import_unit(pages_.panels, target, record.tokens, unit_, ahead);
            }
        }
        return 1;
    }

private:
    // Checks a block's spans, and readies their memory and the buffers. Returns 0 or an error code.
    int64_t begin(const Record& record, int advice) {
        unit_bytes_ = record.tokens * pages_.token_bytes + pages_.state_bytes;
        const uint64_t size = stored_.size;
        int64_t total = 0;
        for (const Span& span : record) {
            if (span.offset > size || span.length > size - span.offset) return kBadSpans;
            if (!populate(stored_, span, advice)) return kNoMemory;
            total += span.length;
        }
        if (total < (pages_.first + pages_.count) * stride()) return kBadSpans;
        const int64_t padded = round_up(stride(), kLine);
        if (!attempt([&] { unit_ = scratch_.reserve(2 * padded); })) return kNoMemory;
        panels_ = unit_ + padded;
        return 0;
    }

    Cursor first_unit(const Record& record) const {
        Cursor cursor(stored_.data, record);
        cursor.take(pages_.first * stride(), [](uint8_t*, int64_t, int64_t) {});
        return cursor;
    }

    uint8_t* page_unit(const Record& record, int64_t i) const {
        return pages_.data + record.page * pages_.page_stride + i * pages_.unit_stride;
    }

    // Of the unit in the buffer, big-endian.
    uint64_t checksum_of(const Record& record, int64_t i) const {
        return __builtin_bswap64(checksum_(unit_, unit_bytes_, record.seed ^ pages_.numbers[pages_.first + i]));
    }

    int64_t stride() const { return unit_bytes_ + kChecksumBytes; }
    bool has_expired() const { return std::chrono::duration<double>(Clock::now() - start_).count() >= seconds_; }

    using Clock = std::chrono::steady_clock;
    const PageUnits& pages_;
    const StoredBytes& stored_;
    const Checksum checksum_;
    const double seconds_;
    const Clock::time_point start_ = Clock::now();
    Scratch scratch_;
    uint8_t *unit_ = nullptr, *panels_ = nullptr;
    int64_t unit_bytes_ = 0;
};

}  // namespace

// Returns how many leading blocks were moved, or an error code. The lease on the stored bytes lasts `seconds` more.
SF_API int64_t sf_move_blocks(const PageUnits* pages, const StoredBytes* stored, const void* records, int64_t count,
                              int32_t encodes, Checksum checksum, double seconds) {
    Batch batch(*pages, *stored, checksum, seconds);
    int64_t moved = 0, result = 1;
    for (auto* record = static_cast<const Record*>(records); moved < count; ++moved, record = record->next()) {
        if ((result = encodes ? batch.encode(*record) : batch.decode(*record)) != 1) break;
    }
    end_streaming();
    return result < 0 ? result : moved;
}

}  // namespace splitfire
