#include "pool.h"

namespace splitfire {
namespace {

// Longer than the usual gap between two jobs of a step. A thread that waits longer is probably waiting for one that
// has lost its core, and by sleeping gives it this one.
constexpr int64_t kSpinNs = 100'000;

}  // namespace

Pool::Pool(int threads, CoreBoard board) : board_(board), seats_(threads) {
    try {
        for (int thread = 1; thread < threads; ++thread) helpers_.emplace_back([this, thread] { help(thread); });
    } catch (const std::system_error&) {
        // At the limit on threads. The others take the tasks of those that are missing.
    }
}

Pool::~Pool() {
    closing_ = true;
    for (int thread = 1; thread < threads(); ++thread) wake(thread);
    for (std::thread& helper : helpers_) helper.join();
    board_.release();
}

void Pool::rest() {
    pause();
    board_.release();
}

void Pool::run(int tasks, const void* work, Call call) {
    if (tasks <= 1) {
        if (tasks == 1) call(work, 0, 0);
        note_progress();
        return;
    }
    const int active = board_.claim(), sharing = std::min(active, tasks);
    work_ = work;
    call_ = call;
    unfinished_.store(tasks, std::memory_order_relaxed);
    active_.store(active, std::memory_order_relaxed);
    for (uint64_t thread = 0; thread < uint64_t(sharing); ++thread) {
        const uint64_t first = tasks * thread / sharing, end = tasks * (thread + 1) / sharing;
        seats_[thread].range.store(first << 32 | end, std::memory_order_release);
    }
    ++job_;
    for (int thread = 1; thread < sharing; ++thread) wake(thread);
    drain(0);
    wait(0, [&] { return unfinished_ == 0; }, [] { return true; });
    note_progress();
}

void Pool::help(int thread) {
    const auto invited = [&] { return thread < active_.load(std::memory_order_relaxed); };
    for (uint64_t seen = 0; !closing_;) {
        wait(thread, [&] { return (job_ != seen && invited()) || closing_; }, invited);
        seen = job_;
        drain(thread);
    }
}

void Pool::drain(int thread) {
    int finished = 0;
    for (int task; thread < active_.load(std::memory_order_relaxed) && (task = claim(thread)) >= 0; ++finished) {
        call_(work_, task, thread);
        if (thread != 0) continue;
        note_progress();
        // A job can be long: cores are given back, and borrowed, in the middle of one.
        const int share = board_.claim(), before = active_.load(std::memory_order_relaxed);
        if (share != before) active_.store(share, std::memory_order_relaxed);
        if (share > before) ++job_;
        for (int helper = before; helper < share; ++helper) wake(helper);
    }
    if (finished && (unfinished_ -= finished) == 0 && thread != 0) wake(0);
}

int Pool::claim(int thread) {
    for (int offset = 0; offset < threads(); ++offset) {
        std::atomic<uint64_t>& range = seats_[(thread + offset) % threads()].range;
        for (uint64_t old = range.load(std::memory_order_relaxed); old >> 32 < uint32_t(old);) {
            const uint64_t taken = offset == 0 ? old + (uint64_t{1} << 32) : old - 1;
            if (range.compare_exchange_weak(old, taken, std::memory_order_acquire, std::memory_order_relaxed)) {
                return offset == 0 ? old >> 32 : uint32_t(taken);
            }
        }
    }
    return -1;
}

void Pool::wake(int thread) {
    Seat& seat = seats_[thread];
    if (!seat.asleep || !seat.asleep.exchange(false)) return;
    { std::lock_guard lock(seat.mutex); }  // the sleeper is now either waiting, or yet to look at its condition
    seat.wake.notify_one();
}

template <class Ready, class Hopeful>
void Pool::wait(int thread, Ready ready, Hopeful hopeful) {
    if (ready()) return;
    for (const int64_t until = now_ns() + kSpinNs; hopeful() && now_ns() < until; relax()) {
        if (ready()) return;
    }
    Seat& seat = seats_[thread];
    std::unique_lock lock(seat.mutex);
    seat.wake.wait(lock, [&] {
        seat.asleep = true;
        return ready();
    });
    seat.asleep = false;
}

}  // namespace splitfire
