// Whether an earlier access is ordered before what the running thread does now.
//
// Threads run one at a time, so one clock stamps every access, and each kind of synchronisation
// only has to remember when it last happened.
#pragma once

#include <oarlock/detail/cudasim/machine.h>

#include <algorithm>
#include <unordered_map>
#include <vector>

namespace oarlock::watcher {

using detail::cudasim::kLanes;
using detail::cudasim::kMostThreads;
using Time = uint32_t;

enum class Kind : uint8_t {
  kRead,
  kVolatileRead,
  kWrite,
  kVolatileWrite,
  kAccumulate,
  kExchange,
};

struct Access {
  Time time;  // 0 if there was none
  uint32_t block;
  uint32_t place;
  uint16_t thread;
  Kind kind;

  bool reads() const { return kind <= Kind::kVolatileRead; }
};

class Order {
 public:
  Time now = 0, block_start = 0;
  uint32_t block = 0;
  int thread = 0;

  void begin_launch() {
    launch_start_ = ++now;
    if (!released_.empty()) released_ = {};
  }

  void begin_block(uint32_t index) {
    block = index;
    block_start = barrier_ = ++now;
    fenced_.clear();
  }

  [[gnu::always_inline]] bool precedes(const Access& earlier) const {
    if (earlier.time < launch_start_) return true;
    if (earlier.block == block) {
      if (earlier.thread == thread || earlier.time < barrier_) return true;
      if (earlier.thread / kLanes == thread / kLanes) {
        // A shuffle or a vote is no memory barrier. Still, a value that was read before it has
        // arrived by then, and a later write cannot change it.
        const Warp& warp = warps_[thread / kLanes];
        const Clocks& clocks = earlier.reads() ? warp.met : warp.synced;
        const Time seen = clocks.lanes[thread % kLanes][earlier.thread % kLanes];
        if (earlier.time < std::max(clocks.all, seen)) return true;
      }
    }
    return latest_acquired_ > block_start && was_handed_over(earlier);
  }

  // 0 for the running thread's warp, 1 for its block, 2 for another block.
  int distance(const Access& other) const {
    return other.block != block ? 2 : other.thread / kLanes != thread / kLanes;
  }

  void barrier() {
    barrier_ = ++now;
    block_acquired_ = latest_acquired_;
  }

  void meeting(int index, uint32_t lanes, bool everyone, bool orders_memory) {
    Warp& warp = warps_[index];
    ++now;
    join(warp.met, lanes, everyone);
    if (orders_memory) join(warp.synced, lanes, everyone);
    warp.acquired = warp.latest_acquired;
  }

  // A hand-over is a fence and then a signal in one thread, and later an atomic or volatile read in
  // another. Which word carries the signal is not followed.
  void fence(bool whole_device) {
    threads_[thread].fenced = ++now;
    if (!whole_device) return;
    fenced_.push_back({key(block, thread), now});
    fenced_.push_back({key(block, kWholeBlock), barrier_});
    fenced_.push_back(
        {key(block, kFirstWarp + thread / kLanes), warps_[thread / kLanes].synced.all});
  }
  bool has_fenced() const {
    return !fenced_.empty() || threads_[thread].fenced > threads_[thread].released;
  }
  void signal() {
    threads_[thread].released = threads_[thread].fenced;
    for (const auto& [who, time] : fenced_) released_[who] = std::max(released_[who], time);
    fenced_.clear();
  }
  void acquire() {
    latest_acquired_ = warps_[thread / kLanes].latest_acquired = threads_[thread].acquired = ++now;
  }

 private:
  static constexpr int kWholeBlock = kMostThreads, kFirstWarp = kWholeBlock + 1;

  // `lanes[a][b]` is the time before which lane a knows all that lane b did.
  struct Clocks {
    Time all;
    Time lanes[kLanes][kLanes];
  };
  struct Warp {
    Clocks met, synced;
    Time acquired, latest_acquired;
  };
  struct Thread {
    Time fenced, released, acquired;
  };

  static uint64_t key(uint32_t block, int who) { return uint64_t{block} << 32 | who; }

  void join(Clocks& clocks, uint32_t lanes, bool everyone) {
    if (everyone) {
      clocks.all = now;
      return;
    }
    Time known[kLanes] = {};
    for (uint32_t left = lanes; left; left &= left - 1) {
      const int lane = __builtin_ctz(left);
      for (int i = 0; i < kLanes; ++i) known[i] = std::max(known[i], clocks.lanes[lane][i]);
      known[lane] = now;
    }
    for (; lanes; lanes &= lanes - 1)
      std::copy_n(known, kLanes, clocks.lanes[__builtin_ctz(lanes)]);
  }

  [[gnu::noinline]] bool was_handed_over(const Access& earlier) const {
    const Time acquired =
        std::max({threads_[thread].acquired, warps_[thread / kLanes].acquired, block_acquired_});
    if (acquired <= std::max(earlier.time, block_start)) return false;
    if (earlier.block == block && earlier.time < threads_[earlier.thread].released) return true;
    for (int who : {int{earlier.thread}, kFirstWarp + earlier.thread / kLanes, kWholeBlock}) {
      const auto found = released_.find(key(earlier.block, who));
      if (found != released_.end() && earlier.time < found->second) return true;
    }
    return false;
  }

  Time launch_start_ = 0, barrier_ = 0, block_acquired_ = 0, latest_acquired_ = 0;
  Warp warps_[kMostThreads / kLanes] = {};
  Thread threads_[kMostThreads] = {};
  std::vector<std::pair<uint64_t, Time>> fenced_;  // of this block, and not yet signalled
  std::unordered_map<uint64_t, Time> released_;
};

}  // namespace oarlock::watcher
