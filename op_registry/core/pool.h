// The process's one thread pool.
#pragma once

#include <cstdint>

namespace oarlock::core {

inline constexpr int kMaxThreads = 1024;

// The most threads that a call uses, its own included: what was set, else OARLOCK_NUM_THREADS, else
// the usable CPUs or OMP_NUM_THREADS, whichever is fewer.
int num_threads();
void set_num_threads(int64_t threads);

// Must not throw.
using RangeTask = void (*)(void* state, int64_t begin, int64_t end);

// Covers 0..n with chunks of at least `grain`, on this thread and up to `threads - 1` idle workers.
// Any number of threads may call it at once; they share the workers, and none waits for another.
void run_in_pool(int64_t n, int64_t grain, int threads, RangeTask task, void* state);

}  // namespace oarlock::core
