// Runs the threads of one block as fibers, a warp at a time, each until it must wait for others.
// A thread that never waits hands its stack to the next, so a kernel without barriers never
// switches.
#pragma once

#include <oarlock/detail/cudasim/fiber.h>
#include <oarlock/detail/cudasim/machine.h>
#include <oarlock/detail/failure.h>

namespace oarlock::detail::cudasim {

// Why a launch stopped.
struct Fault {
  const char* kind = nullptr;
  char text[1024];

  template <class... Values>
  const char* set(const char* new_kind, const char* format, Values... values) {
    kind = new_kind;
    __builtin_snprintf(text, sizeof text, format, values...);
    return text;
  }
};

struct Triple {
  explicit Triple(uint3 v) { __builtin_snprintf(text, sizeof text, "(%u, %u, %u)", v.x, v.y, v.z); }
  char text[40];
};

inline uint64_t volume(dim3 size) { return uint64_t{size.x} * size.y * size.z; }

inline uint3 unravel(uint64_t flat, dim3 size) {
  const uint64_t row = flat / size.x;
  return {unsigned(flat % size.x), unsigned(row % size.y), unsigned(row / size.y)};
}

// Null, or the limit of the device that the launch is beyond.
inline const char* check_limits(const Launch& launch, Fault& fault) {
  const auto beyond = [&](const char* what, const char* axis, uint64_t value, uint64_t most) {
    return (value < 1 || value > most) &&
           fault.set("launch", "a launch has %s%s = %llu, where a device allows 1 to %llu", what,
                     axis, (unsigned long long)value, (unsigned long long)most);
  };
  const auto any_beyond = [&](const char* what, dim3 size, dim3 most) {
    return beyond(what, ".x", size.x, most.x) || beyond(what, ".y", size.y, most.y) ||
           beyond(what, ".z", size.z, most.z);
  };
  const bool refused = any_beyond("blockDim", launch.block, kLargestBlock) ||
                       beyond("threads per block", "", volume(launch.block), kMostThreads) ||
                       any_beyond("gridDim", launch.grid, kLargestGrid) ||
                       (launch.shared_bytes &&
                        beyond("bytes of shared memory", "", launch.shared_bytes, kMostShared));
  return refused ? fault.text : nullptr;
}

// `Device` derives from it, and is told what happens: see plain.h for the least that it needs.
template <class Device>
class Block {
 public:
  Fault fault;

  // Takes up a launch on this thread of the host. False if it cannot, with the fault set.
  bool begin(const Launch& launch, bool backwards) {
    if (!stacks_.first()) return !fault.set("error", "%s", "no memory for the simulator's stacks");
    fault.kind = nullptr;
    launch_ = &launch;
    backwards_ = backwards;
    registers_ = launch.registers();
    *registers_.block_size = launch.block;
    *registers_.grid_size = launch.grid;
    count_ = static_cast<int>(volume(launch.block));
    for (int i = 0; i < count_; ++i) threads_[i].index = unravel(i, launch.block);
    return true;
  }

  // Runs one block of it. False if that has set the fault.
  bool run(uint64_t block) {
    *registers_.block_index = unravel(block, launch_->grid);
    for (int first = 0; first < count_; first += kLanes) {
      const uint32_t lanes = low_bits(count_ - first);
      warps_[first / kLanes] = {lanes, lanes, lanes, 0, 0};
    }
    ready_warps_ = low_bits((count_ + kLanes - 1) / kLanes);
    alive_ = count_;
    votes_ = {};
    stacks_used_ = 0;
    current_ = backwards_ ? count_ - 1 : 0;
    resume(&host_, current_);
    return !fault.kind;
  }

  template <class... Values>
  [[noreturn]] void stop(const char* kind, const char* format, Values... values) {
    fault.set(kind, format, values...);
    leave();
  }

  [[noreturn]] void stop_at(const char* kind, const char* what, Site site) {
    stop(kind, "%s at %s:%d, in thread %s of block %s", what, site.file, site.line,
         Triple(threads_[current_].index).text, Triple(*registers_.block_index).text);
  }

  // Threads that have exited count as having arrived, as they do on a GPU.
  [[gnu::noinline]] Votes barrier(bool predicate, Site site) {
    device().on_arrival(site, votes_.all ? &barrier_site_ : nullptr);
    barrier_site_ = site;
    ++votes_.all;
    votes_.ayes += predicate;
    wait();
    return last_votes_;
  }

  [[gnu::noinline]] uint64_t meet(const Meeting& meeting) {
    Thread& thread = threads_[current_];
    Warp& warp = warps_[current_ / kLanes];
    if (!(meeting.mask & lane_bit())) {
      stop("warp-mask", "lane %d is not in the mask 0x%08x that it gives at %s:%d",
           current_ % kLanes, meeting.mask, meeting.site.file, meeting.site.line);
    }
    thread.meeting = &meeting;
    (meeting.purpose == Purpose::kConverge ? warp.converging : warp.meeting) |= lane_bit();
    warp.ready &= ~lane_bit();
    if (meeting.purpose != Purpose::kConverge) adjourn(current_ / kLanes, meeting);
    switch_to(next());
    return thread.result;
  }

  // Any thread that can run may be next, so that a spin lock's holder gets its turn.
  [[gnu::noinline]] void yield() {
    random_ = random_ * 1664525 + 1013904223;
    const int warp = first_from(ready_warps_, random_ >> 27);
    switch_to(warp * kLanes + first_from(warps_[warp].ready, random_ >> 22 & 31));
  }

 protected:
  struct Thread {
    void* stack_pointer;
    uint3 index;
    uint64_t result;
    const Meeting* meeting;
  };
  // Sets of lanes. One that is alive, and neither ready, meeting nor converging, is at the barrier.
  struct Warp {
    uint32_t alive, unborn, ready, meeting, converging;
  };

  static uint32_t low_bits(int count) { return count < kLanes ? (1u << count) - 1 : ~0u; }
  uint32_t lane_bit() const { return 1u << current_ % kLanes; }

  Stacks stacks_{kMostThreads};
  const Launch* launch_;
  Registers registers_;
  int count_, current_;

 private:
  Device& device() { return static_cast<Device&>(*this); }

  static int first_from(uint32_t set, int start) {
    return __builtin_ctz(set >> start ? set >> start << start : set);
  }
  int first(uint32_t set) const {
    return backwards_ ? 31 - __builtin_clz(set) : __builtin_ctz(set);
  }

  [[noreturn]] static void entry() { Device::here().work(); }

  [[noreturn]] void work() {
    for (;;) {
      try {
        launch_->body(launch_->closure);
      } catch (const Failure& failure) {
        fault.set("error", "%s", failure.text());
      } catch (...) {
        fault.set("error", "%s", "device code threw an exception");
      }
      if (fault.kind) leave();
      retire();
      if (!alive_) leave();
      const int thread = next();
      void* abandoned;
      if (enter(thread)) oarlock_sim_switch(&abandoned, threads_[thread].stack_pointer);
    }
  }

  [[noreturn]] void leave() {
    void* abandoned;
    oarlock_sim_switch(&abandoned, host_);
    __builtin_unreachable();
  }

  void retire() {
    device().on_exit();
    const int index = current_ / kLanes;
    Warp& warp = warps_[index];
    warp.alive &= ~lane_bit();
    warp.ready &= ~lane_bit();
    --alive_;
    // A mask may name lanes that have exited, so this may have been the last one awaited.
    for (uint32_t left = warp.meeting; (left &= warp.meeting); left &= left - 1) {
      adjourn(index, *threads_[index * kLanes + __builtin_ctz(left)].meeting);
    }
  }

  // Makes a thread the current one. Says whether it has run before.
  bool enter(int thread) {
    current_ = thread;
    *registers_.thread_index = threads_[thread].index;
    device().on_switch();
    uint32_t& unborn = warps_[thread / kLanes].unborn;
    const bool born = !(unborn & lane_bit());
    unborn &= ~lane_bit();
    return born;
  }

  void resume(void** from, int thread) {
    oarlock_sim_switch(from, enter(thread) ? threads_[thread].stack_pointer
                                           : stacks_.start(stacks_used_++, entry));
  }

  void switch_to(int thread) {
    if (thread != current_) resume(&threads_[current_].stack_pointer, thread);
  }

  void wait() {
    warps_[current_ / kLanes].ready &= ~lane_bit();
    switch_to(next());
  }

  int next() {
    int warp = current_ / kLanes;
    if (!warps_[warp].ready && warps_[warp].converging) converge(warp);
    if (!warps_[warp].ready) {
      ready_warps_ &= ~(1u << warp);
      if (!ready_warps_) open_barrier();
      warp = first(ready_warps_);
    }
    return warp * kLanes + first(warps_[warp].ready);
  }

  void open_barrier() {
    for (int index = 0; index * kLanes < count_; ++index) {
      Warp& warp = warps_[index];
      if (warp.meeting) deadlock(index);
      warp.ready = warp.alive;
      if (warp.ready) ready_warps_ |= 1u << index;
    }
    device().on_barrier(barrier_site_);
    last_votes_ = votes_;
    votes_ = {};
  }

  // The living lanes of a meeting's mask that are not at it.
  uint32_t absent(int index, const Meeting& meeting) const {
    const uint32_t named = meeting.mask & warps_[index].alive;
    if (const uint32_t elsewhere = named & ~warps_[index].meeting) return elsewhere;
    for (uint32_t left = named; left; left &= left - 1) {
      const Meeting& other = *threads_[index * kLanes + __builtin_ctz(left)].meeting;
      if (other.mask != meeting.mask || other.purpose != meeting.purpose) return left & -left;
    }
    return 0;
  }

  // Ends a meeting, if all its lanes have come.
  void adjourn(int index, const Meeting& meeting) {
    if (absent(index, meeting)) return;
    Warp& warp = warps_[index];
    Thread* lanes = threads_ + index * kLanes;
    const uint32_t present = meeting.mask & warp.alive;
    uint64_t ballot = uint64_t{present} << kLanes;
    for (uint32_t left = present; left && meeting.purpose == Purpose::kBallot; left &= left - 1) {
      if (lanes[__builtin_ctz(left)].meeting->value) ballot |= left & -left;
    }
    for (uint32_t left = present; left; left &= left - 1) {
      Thread& thread = lanes[__builtin_ctz(left)];
      const Meeting& own = *thread.meeting;
      if (own.purpose == Purpose::kShuffle) {
        thread.result = present >> own.source & 1 ? lanes[own.source].meeting->value
                                                  : device().undefined_value(own);
      } else if (own.purpose == Purpose::kGather) {
        for (uint32_t rest = present; rest; rest &= rest - 1) {
          own.gathered[__builtin_ctz(rest)] = lanes[__builtin_ctz(rest)].meeting->value;
        }
        thread.result = present;
      } else {
        thread.result = ballot;
      }
    }
    warp.meeting &= ~present;
    warp.ready |= present;
    device().on_meeting(index, present, present == warp.alive, meeting.purpose == Purpose::kSync);
  }

  // Lets the lanes at the earliest line go on together: they may yet catch up with the others.
  void converge(int index) {
    Warp& warp = warps_[index];
    Thread* lanes = threads_ + index * kLanes;
    int earliest = INT32_MAX;
    for (uint32_t left = warp.converging; left; left &= left - 1) {
      const int line = lanes[__builtin_ctz(left)].meeting->site.line;
      if (line < earliest) warp.ready = 0, earliest = line;
      if (line == earliest) warp.ready |= left & -left;
    }
    warp.converging &= ~warp.ready;
    for (uint32_t left = warp.ready; left; left &= left - 1) {
      lanes[__builtin_ctz(left)].result = warp.ready;
    }
  }

  [[noreturn, gnu::cold]] void deadlock(int index) {
    const Thread* lanes = threads_ + index * kLanes;
    const int lane = __builtin_ctz(warps_[index].meeting);
    const Meeting& own = *lanes[lane].meeting;
    const int awaited = __builtin_ctz(absent(index, own));
    const bool in_another = warps_[index].meeting >> awaited & 1;
    const Site other = in_another ? lanes[awaited].meeting->site : barrier_site_;
    stop("warp-mask",
         "lane %d waits at %s:%d for lane %d, which its mask 0x%08x names, but which is at %s at "
         "%s:%d",
         lane, own.site.file, own.site.line, awaited, own.mask,
         in_another ? "a warp function of another kind or mask" : "the barrier", other.file,
         other.line);
  }

  Thread threads_[kMostThreads];
  Warp warps_[kMostThreads / kLanes];
  uint32_t ready_warps_, random_ = 0;
  int alive_, stacks_used_;
  bool backwards_;
  Votes votes_, last_votes_;
  Site barrier_site_;
  void* host_;
};

}  // namespace oarlock::detail::cudasim
