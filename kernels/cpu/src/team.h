// The ranks of one stage on one host, which add their rows up through shared memory.
#pragma once
#include <atomic>

#include "layout.h"
#include "pool.h"

namespace splitfire {

// The memory is a Seat for each rank, and then slots of rows: [2][rank]. Rounds take the two sets in turn, so one
// barrier a round is enough: a rank that passes it knows that all have finished reading the round before.
class Team {
public:
    static int64_t shared_bytes(int size, int slot_rows, int width) {
        return size * (sizeof(Seat) + 2 * slot_rows * row_floats(width) * sizeof(float));
    }

    Team() = default;
    Team(uint8_t* memory, int rank, int size, int slot_rows, int width)
        : rank(rank), size(size), slot_rows(slot_rows), seats_(reinterpret_cast<Seat*>(memory)),
          slots_(reinterpret_cast<float*>(seats_ + size)), row_floats_(row_floats(width)) {}

    void next_round() { set_ ^= 1; }
    float* row(int owner, int index) const {
        return slots_ + ((set_ * size + owner) * slot_rows + index) * row_floats_;
    }

    // Returns once every rank has called it. A long wait lends the pool's cores.
    void barrier(Pool& pool);

    int rank = 0, size = 1, slot_rows = 0;

private:
    struct alignas(128) Seat {
        std::atomic<uint32_t> arrivals, sleepers;  // the sleepers wait for this seat's next arrival
    };

    static int64_t row_floats(int width) { return round_up(width, kLine / sizeof(float)); }
    void await(Seat& seat, Pool& pool) const;

    Seat* seats_ = nullptr;
    float* slots_ = nullptr;
    int64_t row_floats_ = 0, set_ = 0;
    uint32_t arrivals_ = 0;
};

}  // namespace splitfire
