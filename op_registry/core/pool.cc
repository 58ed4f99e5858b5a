#include "core/pool.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <thread>

#include "core/cpu.h"
#include "core/error.h"

namespace oarlock::core {
namespace {

// Long enough to bridge the gap between two ops; waking a sleeper costs about a fifth of this.
constexpr auto kSpinTime = std::chrono::microseconds(200);
// More chunks than threads even out a slow core; many more would only add calls.
constexpr int64_t kChunksPerThread = 4;
constexpr int kMaxLanes = 64;
constexpr size_t kCacheLine = 64;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Lets one side wait for a change of atomics, spinning briefly and then asleep.
class Signal {
 public:
  template <class Ready>
  void wait(Ready ready) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    do {
      for (int i = 0; i < 256; ++i) {
        if (ready()) return;
        relax();
      }
      std::this_thread::yield();  // on a crowded machine, the thread awaited may need this core
    } while (std::chrono::steady_clock::now() < deadline);
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, ready);
    --sleepers_;
  }

  // Call it after the change. Both are sequentially consistent, so either the waiter sees the
  // change or this sees the waiter.
  void notify() {
    if (sleepers_ == 0) return;
    {
      const std::lock_guard lock(mutex_);
    }
    changed_.notify_all();
  }

 private:
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable changed_;
};

// Each thread starts on a lane of consecutive chunks, so that from one op to the next it meets the
// data that its cache holds. Then it helps with the other lanes.
class Job {
 public:
  Job(int64_t n, int64_t grain, int threads, RangeTask task, void* state)
      : n_(n), task_(task), state_(state) {
    // Even chunks where the grain allows; else whole grains, and a short one last.
    chunks_ = std::min(n / grain, threads * kChunksPerThread);
    if (chunks_ >= threads) {
      chunks_ -= chunks_ % threads;
      size_ = n / chunks_;
      longer_ = n % chunks_;
    } else {
      chunks_ = (n - 1) / grain + 1;
      size_ = grain;
    }
    lane_count_ = static_cast<int>(std::min<int64_t>({chunks_, threads, kMaxLanes}));
    for (int lane = 0; lane < lane_count_; ++lane) {
      lanes_[lane].next.store(first_chunk(lane), std::memory_order_relaxed);
    }
  }

  int64_t chunks() const { return chunks_; }

  void work(int seat) {
    for (int step = 0; step < lane_count_; ++step) {
      const int lane = (seat + step) % lane_count_;
      const int64_t end = first_chunk(lane + 1);
      for (int64_t chunk;
           (chunk = lanes_[lane].next.fetch_add(1, std::memory_order_relaxed)) < end;) {
        task_(state_, start(chunk), chunk + 1 == chunks_ ? n_ : start(chunk + 1));
      }
    }
  }

  std::atomic<int> seats{0};    // taken by workers; the caller has seat 0
  std::atomic<int> helpers{0};  // workers that may still touch this job

 private:
  int64_t first_chunk(int lane) const { return chunks_ * lane / lane_count_; }
  int64_t start(int64_t chunk) const { return chunk * size_ + std::min(chunk, longer_); }

  struct alignas(kCacheLine) Lane {
    std::atomic<int64_t> next;
  };
  int64_t n_, chunks_, size_, longer_ = 0;
  RangeTask task_;
  void* state_;
  int lane_count_;
  Lane lanes_[kMaxLanes];
};

// A worker's mailbox holds null while it is idle, a job that it was offered, or kBusy.
Job* const kBusy = reinterpret_cast<Job*>(alignof(Job));

struct alignas(kCacheLine) Worker {
  std::atomic<Job*> mailbox{nullptr};
  Signal offered;
};

class Pool {
 public:
  void run(Job& job, int threads) {
    const int wanted = static_cast<int>(std::min<int64_t>(threads, job.chunks())) - 1;
    const int available = grow(wanted);
    int asked = 0;
    for (int offers = 0; asked < available && offers < wanted; ++asked) {
      Worker& worker = *workers_[asked];
      Job* idle = nullptr;
      ++job.helpers;
      if (worker.mailbox.compare_exchange_strong(idle, &job)) {
        ++offers;
        worker.offered.notify();
      } else {
        --job.helpers;
      }
    }
    job.work(0);
    // Nothing is left to start, so don't wait for workers that have yet to wake.
    for (int i = 0; i < asked; ++i) {
      Job* offered = &job;
      if (workers_[i]->mailbox.compare_exchange_strong(offered, nullptr)) --job.helpers;
    }
    if (job.helpers) finished_.wait([&] { return job.helpers == 0; });
  }

 private:
  // Returns the number of workers, which stays short of `wanted` if the OS refuses more threads.
  int grow(int wanted) {
    if (size_ >= wanted) return size_;
    const std::lock_guard lock(growing_);
    try {
      while (size_ < wanted) {
        auto worker = std::make_unique<Worker>();
        std::thread([this, &self = *worker] { serve(self); }).detach();
        workers_[size_] = worker.release();
        ++size_;
      }
    } catch (const std::exception&) {
    }
    return size_;
  }

  [[noreturn]] void serve(Worker& self) {
    pthread_setname_np(pthread_self(), "oarlock");
    for (;;) {
      Job* job = nullptr;
      self.offered.wait([&] { return (job = self.mailbox) != nullptr; });
      if (!self.mailbox.compare_exchange_strong(job, kBusy)) continue;
      job->work(++job->seats);
      self.mailbox = nullptr;
      if (--job->helpers == 0) finished_.notify();
    }
  }

  std::mutex growing_;
  std::atomic<int> size_{0};
  Worker* workers_[kMaxThreads];
  Signal finished_;
};

std::atomic<Pool*> current_pool{nullptr};
std::atomic<int> chosen_threads{0};
std::atomic<int> default_threads{0};

// A child of fork has none of the workers, and any lock may be held: it abandons the pool.
const int kForkHandler = pthread_atfork(nullptr, nullptr, [] {
  current_pool = nullptr;
  default_threads = 0;
});

// Never destroyed: its workers outlive main. Null if there is no memory for it.
Pool* pool() {
  Pool* existing = current_pool;
  if (existing) return existing;
  std::unique_ptr<Pool> fresh(new (std::nothrow) Pool());
  return current_pool.compare_exchange_strong(existing, fresh.get()) ? fresh.release() : existing;
}

int threads_from_environment() {
  if (const char* setting = std::getenv("OARLOCK_NUM_THREADS"); setting && *setting) {
    char* end = nullptr;
    const long threads = std::strtol(setting, &end, 10);
    if (*end || threads < 1 || threads > kMaxThreads) {
      fail(Fault::kValue, "OARLOCK_NUM_THREADS is '", setting, "', expected a number from 1 to ",
           kMaxThreads);
    }
    return static_cast<int>(threads);
  }
  const int cpus = std::min(usable_cpus(), kMaxThreads);
  // OpenMP's setting may be a list, with the outermost level first. Its errors aren't ours.
  const char* openmp = std::getenv("OMP_NUM_THREADS");
  const long cap = openmp ? std::strtol(openmp, nullptr, 10) : 0;
  return cap >= 1 && cap < cpus ? static_cast<int>(cap) : cpus;
}

}  // namespace

int num_threads() {
  if (const int chosen = chosen_threads) return chosen;
  if (!default_threads) default_threads = threads_from_environment();
  return default_threads;
}

void set_num_threads(int64_t threads) {
  if (threads < 1 || threads > kMaxThreads) {
    fail(Fault::kValue, "the number of threads is ", threads, ", expected 1 to ", kMaxThreads);
  }
  chosen_threads = static_cast<int>(threads);
}

void run_in_pool(int64_t n, int64_t grain, int threads, RangeTask task, void* state) {
  Pool* const workers = threads > 1 && n > grain ? pool() : nullptr;
  if (!workers) return task(state, 0, n);
  threads = std::min(threads, kMaxThreads);
  Job job(n, grain, threads, task, state);
  workers->run(job, threads);
}

}  // namespace oarlock::core
