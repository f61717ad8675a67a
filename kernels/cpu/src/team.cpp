// Sums over ranks. Every value is added up in the order of the ranks, whoever does the adding.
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
// From this many values a rank, reading less is worth a second barrier.
constexpr int64_t kScatterFloats = 8192;
constexpr int kPieceFloats = 1024;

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

void sum_columns(const Context& context, int row, int first, int end, float* out) {
    const Team& team = context.team;
    for (; first < end; first += kPieceFloats) {
        const int count = least(end - first, kPieceFloats);
        memcpy(out + first, team.row(0, row) + first, count * sizeof(float));
        for (int rank = 1; rank < team.size; ++rank) {
            context.isa.add(out + first, team.row(rank, row) + first, 1, count);
        }
    }
}

void reduce_round(Context& context, const Rows& x, int first_row, int rows) {
    Team& team = context.team;
    const auto own = [&](int row) { return head_at(x, first_row + row); };
    const auto copy = [](float* to, const float* from, int first, int end) {
        memcpy(to + first, from + first, (end - first) * sizeof(float));
    };
    team.next_round();
    context.each_row(rows, [&](int row) { copy(team.row(team.rank, row), own(row), 0, x.width); });
    team.barrier(context.pool);
    if (team.size == 2 || rows * x.width < kScatterFloats) {
        context.each_row(rows, [&](int row) { sum_columns(context, row, 0, x.width, own(row)); });
        return;
    }

    // Each rank adds up a share of the columns, and leaves the result in its own slot for the others.
    const int64_t share = round_up(ceil_div(x.width, team.size), kLine / sizeof(float));
    const auto start = [&](int rank) { return int(least(rank * share, x.width)); };
    context.each_row(rows, [&](int row) {
        sum_columns(context, row, start(team.rank), start(team.rank + 1), own(row));
        copy(team.row(team.rank, row), own(row), start(team.rank), start(team.rank + 1));
    });
    team.barrier(context.pool);
    context.each_row(rows, [&](int row) {
        for (int rank = 0; rank < team.size; ++rank) {
            if (rank != team.rank) copy(own(row), team.row(rank, row), start(rank), start(rank + 1));
        }
    });
}

}  // namespace

void Team::barrier(Pool& pool) {
    Seat& own = seats_[rank];
    own.arrivals = ++arrivals_;
    if (own.sleepers) {
        pool.pause();  // its threads may be spinning on cores that the sleepers lent
        wake_all(own.arrivals);
    }
    for (int other = 0; other < size; ++other) await(seats_[other], pool);
}

void Team::await(Seat& seat, Pool& pool) const {
    const uint32_t behind = arrivals_ - 1;  // no rank is ever more than one arrival from another
    if (seat.arrivals != behind) return;
    const int64_t start = now_ns();
    for (int64_t waited = 0; waited < kYieldNs; waited = now_ns() - start) {
        if (waited < kSpinNs) relax();
        else sched_yield();
        if (seat.arrivals != behind) return;
    }
    ++seat.sleepers;
    while (seat.arrivals == behind) {
        if (now_ns() - start > kLendNs) pool.rest();
        sleep_while(seat.arrivals, behind);
    }
    --seat.sleepers;
}

void all_reduce(Context& context, const Rows& x) {
    const int most_rows = context.team.slot_rows;
    for (int row = 0; row < *x.count; row += most_rows) reduce_round(context, x, row, least(*x.count - row, most_rows));
}

}  // namespace splitfire
