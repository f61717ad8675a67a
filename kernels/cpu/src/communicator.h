// Moves activations between the ranks of one stage, a round at a time.
#pragma once
#include <atomic>
#include <vector>

#include "layout.h"
#include "pool.h"

namespace splitfire {

// Each rank's part of some columns or experts, by rank.
using Split = std::vector<Range>;

inline int widest(const Split& split) {
    int size = 0;
    for (const Range& part : split) size = most(size, part.end - part.first);
    return size;
}

// Carries a round between ranks that share no memory. It returns false if a peer is lost.
using Transport = bool (*)(int32_t all_to_all, int64_t floats);
struct PeerLost {};

// In a round, each rank fills its slot, calls all_gather or all_to_all, and reads what it received.
//
// Shared memory holds a Counter for each rank, and then the slots: [2][rank]. Rounds take the two sets in turn, so one
// barrier a round is enough: a rank that passes it knows that all have finished reading the round before.
// With a transport, the memory is private: the rank's own slot, and then what arrives, [rank][the round's floats].
class Communicator {
public:
    static int64_t shared_bytes(int size, int64_t slot_floats) {
        return size * (sizeof(Counter) + 2 * slot_floats * sizeof(float));
    }

    Communicator() = default;
    Communicator(uint8_t* memory, int rank, int size, int64_t slot_floats, Transport transport)
        : rank(rank), size(size), slot_floats(slot_floats), transport_(transport),
          counters_(reinterpret_cast<Counter*>(memory)),
          slots_(reinterpret_cast<float*>(transport ? counters_ : counters_ + size)) {}

    // Starts a round, and returns the slot to fill.
    float* begin_round() {
        set_ ^= 1;
        return transport_ ? slots_ : shared_slot(rank);
    }
    // Sends the slot's first `floats` to every rank. Like all_to_all, it returns once every rank has called it.
    void all_gather(Pool& pool, int64_t floats) { exchange(pool, false, floats); }
    // Sends row i of the slot, taken as [rank][floats], to rank i.
    void all_to_all(Pool& pool, int64_t floats) { exchange(pool, true, floats); }
    const float* received(int sender) const { return received_ + sender * received_stride_; }

    int rank = 0, size = 1;
    int64_t slot_floats = 0;

private:
    struct alignas(128) Counter {
        std::atomic<uint32_t> arrivals, sleepers;  // the sleepers wait for this rank's next arrival
    };

    float* shared_slot(int owner) const { return slots_ + (set_ * size + owner) * slot_floats; }
    void exchange(Pool& pool, bool all_to_all, int64_t floats);
    void barrier(Pool& pool);
    void await(Counter& counter, Pool& pool) const;

    Transport transport_ = nullptr;
    Counter* counters_ = nullptr;
    float* slots_ = nullptr;
    const float* received_ = nullptr;
    int64_t received_stride_ = 0, set_ = 0;
    uint32_t arrivals_ = 0;
};

}  // namespace splitfire
