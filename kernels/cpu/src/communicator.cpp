// The barrier between ranks, and the collectives that are built on it.
#include <sched.h>

#include <climits>
#include <cstring>

#include "ops.h"

#if defined(__linux__)
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace splitfire {
namespace {

// Ranks that have a core each arrive within the spin. Yielding serves those that share one.
constexpr int64_t kSpinNs = 5'000, kYieldNs = 300'000;
// Cores take a while to come back, so lending them for a short wait would make the peers wait in their turn.
constexpr int64_t kLendNs = 2'000'000;

// A sleep may end early.
#if defined(__linux__)
void sleep_while(std::atomic<uint32_t>& word, uint32_t value) {
    const timespec limit{0, kLendNs};
    syscall(SYS_futex, &word, FUTEX_WAIT, value, &limit);
}
void wake_all(std::atomic<uint32_t>& word) { syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX); }
#else
void sleep_while(std::atomic<uint32_t>&, uint32_t) {
    const timespec nap{0, 100'000};
    nanosleep(&nap, nullptr);
}
void wake_all(std::atomic<uint32_t>&) {}
#endif

void copy_floats(float* to, const float* from, int64_t count) {
    if (count > 0) memcpy(to, from, count * sizeof(float));
}

}  // namespace

void Communicator::exchange(Pool& pool, bool all_to_all, int64_t floats) {
    if (transport_) {
        if (!transport_(all_to_all, floats)) throw PeerLost();
        received_ = slots_ + slot_floats;
        received_stride_ = floats;
    } else {
        barrier(pool);
        received_ = shared_slot(0) + (all_to_all ? rank * floats : 0);
        received_stride_ = slot_floats;
    }
}

// A long wait lends the pool's cores.
void Communicator::barrier(Pool& pool) {
    Counter& own = counters_[rank];
    own.arrivals = ++arrivals_;
    if (own.sleepers) {
        pool.pause();  // its threads may be spinning on cores that the sleepers lent
        wake_all(own.arrivals);
    }
    for (int other = 0; other < size; ++other) await(counters_[other], pool);
}

void Communicator::await(Counter& counter, Pool& pool) const {
    const uint32_t behind = arrivals_ - 1;  // no rank is ever more than one arrival from another
    if (counter.arrivals != behind) return;
    const int64_t start = now_ns();
    for (int64_t waited = 0; waited < kYieldNs; waited = now_ns() - start) {
        if (waited < kSpinNs) relax();
        else sched_yield();
        if (counter.arrivals != behind) return;
    }
    ++counter.sleepers;
    while (counter.arrivals == behind) {
        if (now_ns() - start > kLendNs) pool.rest();
        sleep_while(counter.arrivals, behind);
    }
    --counter.sleepers;
}

void all_gather(Context& context, const Rows& x, const Split& columns) {
    Communicator& peers = context.peers;
    if (!*x.count) {
        peers.begin_round();
        peers.all_gather(context.pool, 1);
    }
    const int width = widest(columns), piece = least(width, peers.slot_floats), most_rows = peers.slot_floats / piece;
    for (int first_row = 0; first_row < *x.count; first_row += most_rows) {
        const int rows = least(*x.count - first_row, most_rows);
        for (int first = 0; first < width; first += piece) {
            const auto at = [&](int rank, int row) {
                return head_at(x, first_row + row) + columns[rank].first + first;
            };
            const auto count = [&](int rank) { return least(columns[rank].end - columns[rank].first - first, piece); };
            float* slot = peers.begin_round();
            context.each_row(rows, [&](int row) {
                copy_floats(slot + row * piece, at(peers.rank, row), count(peers.rank));
            });
            peers.all_gather(context.pool, rows * piece);
            context.each_row(rows, [&](int row) {
                for (int rank = 0; rank < peers.size; ++rank) {
                    if (rank != peers.rank) copy_floats(at(rank, row), peers.received(rank) + row * piece, count(rank));
                }
            });
        }
    }
}

void all_reduce(Context& context, const Rows& x) {
    Communicator& peers = context.peers;
    const int most_rows = peers.slot_floats / x.width;
    for (int first_row = 0; first_row < *x.count; first_row += most_rows) {
        const int rows = least(*x.count - first_row, most_rows);
        float* slot = peers.begin_round();
        context.each_row(rows, [&](int row) {
            copy_floats(slot + row * x.width, head_at(x, first_row + row), x.width);
        });
        peers.all_gather(context.pool, rows * x.width);
        context.each_row(rows, [&](int row) {
            float* sum = head_at(x, first_row + row);
            copy_floats(sum, peers.received(0) + row * x.width, x.width);
            for (int rank = 1; rank < peers.size; ++rank) {
                context.isa.add(sum, peers.received(rank) + row * x.width, 1, x.width);
            }
        });
    }
}

}  // namespace splitfire
