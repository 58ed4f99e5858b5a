// Aligned memory, and the layout of many buffers in one block of it.
#pragma once

#include <oarlock/abi.h>

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <map>
#include <memory>
#include <set>

namespace oarlock::runtime {

// Of every buffer, unless an op asks for more: a cache line.
inline constexpr int64_t kLeastAlignment = OARLOCK_SCRATCH_ALIGNMENT;

struct Free {
  void operator()(void* data) const { std::free(data); }
};
using Buffer = std::unique_ptr<std::byte, Free>;

// Uninitialised, and never null. Throws Fault::kMemory.
Buffer allocate(int64_t bytes, int64_t alignment = kLeastAlignment);

// The memory of an arena, which is kept from run to run.
template <class Owner>
class Reserve {
 public:
  // What an earlier call gave is void.
  template <class Allocate>
  std::byte* at_least(int64_t bytes, int64_t alignment, const Allocate& allocate) {
    bytes += alignment - kLeastAlignment;
    if (bytes > bytes_) {
      drop();  // first, so that the two never add up
      memory_ = allocate(bytes);
      bytes_ = bytes;
    }
    if (bytes >= bytes_ / kMostWaste) small_runs_ = 0;
    return memory_.get() + (-reinterpret_cast<uintptr_t>(memory_.get()) & (alignment - 1));
  }

  // Gives back memory that has long been far more than the runs needed.
  void end_run() {
    if (++small_runs_ > kMostSmallRuns) drop();
  }

 private:
  // A run is small if it needs under a quarter.
  static constexpr int64_t kMostWaste = 4;
  static constexpr int kMostSmallRuns = 256;

  void drop() {
    memory_.reset();
    bytes_ = -1;
    small_runs_ = 0;
  }

  Owner memory_;
  int64_t bytes_ = -1;
  int small_runs_ = 0;
};

// Gives offsets to buffers as they come and go: best fit, in logarithmic time.
class Layout {
 public:
  struct Block {
    int64_t offset, bytes;
  };

  Block take(int64_t bytes, int64_t alignment);
  void give_back(Block block);
  int64_t bytes() const { return end_; }

 private:
  Block take_anywhere(int64_t bytes);
  void add_gap(Block gap);
  Block remove_gap(std::map<int64_t, int64_t>::iterator gap);

  std::map<int64_t, int64_t> gaps_;                // bytes by offset
  std::set<std::pair<int64_t, int64_t>> by_size_;  // the same, as (bytes, offset)
  int64_t end_ = 0;
};

}  // namespace oarlock::runtime
