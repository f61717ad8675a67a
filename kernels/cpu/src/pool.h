// The threads that run a step. The caller is thread 0, and waits for the tasks to be done, not for threads to arrive.
#pragma once
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "board.h"

namespace splitfire {

inline void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

class Pool {
public:
    Pool(int threads, CoreBoard board);
    ~Pool();

    int threads() const { return int(seats_.size()); }

    // Calls work(task, thread) once for each task. It must not throw.
    template <class Work>
    void run(int tasks, const Work& work) {
        run(tasks, &work, [](const void* erased, int task, int thread) {
            (*static_cast<const Work*>(erased))(task, thread);
        });
    }

    // Sends the threads to sleep now, rather than after their spin.
    void pause() { active_.store(1, std::memory_order_relaxed); }
    // Also gives the cores to the other workers.
    void rest();

    CoreBoard& board() { return board_; }

    // Grows with every job, and with every task that the caller's thread finishes. Any thread may read it.
    int64_t progress() const { return progress_.load(std::memory_order_relaxed); }

private:
    using Call = void (*)(const void*, int, int);

    // A thread takes tasks from the front of its own range, so that it reads memory in order, and then from the
    // back of the others'. A claim is valid for whichever job is current, so a late thread does no harm.
    struct alignas(128) Seat {
        std::atomic<uint64_t> range{0};  // first << 32 | end
        std::atomic<bool> asleep{false};
        std::mutex mutex;
        std::condition_variable wake;
    };

    void run(int tasks, const void* work, Call call);
    void note_progress() { progress_.store(progress() + 1, std::memory_order_relaxed); }
    void help(int thread);
    void drain(int thread);
    int claim(int thread);
    void wake(int thread);
    template <class Ready, class Hopeful>
    void wait(int thread, Ready ready, Hopeful hopeful);

    CoreBoard board_;
    std::vector<Seat> seats_;
    std::vector<std::thread> helpers_;
    alignas(128) std::atomic<uint64_t> job_{0};
    std::atomic<int> active_{1};
    std::atomic<bool> closing_{false};
    const void* work_ = nullptr;
    Call call_ = nullptr;
    alignas(128) std::atomic<int> unfinished_{0};
    alignas(128) std::atomic<int64_t> progress_{0};
};

}  // namespace splitfire
