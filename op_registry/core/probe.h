// The checker's stand-in for the pool and the heap: it makes the worst of what kernels are
// promised.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "core/services.h"

namespace oarlock::core {

enum class Chunking {
  kWhole,     // one chunk
  kGrain,     // chunks of exactly the grain, in order
  kReversed,  // the same, last first
  kRandom,    // seeded sizes, in a seeded order
  kThreads,   // neighbours on different new threads, which nothing orders: for ThreadSanitizer
};

enum class Placement {
  kEnd,    // a block ends where an inaccessible page starts
  kStart,  // it starts where one ends
  kHeap,   // it comes from malloc, which a sanitizer watches
};

// Serves one call. Its memory starts filled with the poison byte. Once one has had guard pages, a
// fault on such a page says on stderr which block was missed, and by how much.
class Probe final : public Services {
 public:
  Probe(Chunking chunking, Placement placement, uint8_t poison, uint64_t seed);
  ~Probe() override;

  void parallel_for(int64_t n, int64_t grain, int threads, RangeTask task, void* state) override;
  void* allocate(size_t bytes) override;
  void release(void* data) override;

  // Memory for an argument, which lives as long as the probe. Null if there is none left.
  void* place(const char* name, size_t bytes, size_t alignment);
  // Where the call wrote just outside a block, on a side without a guard page. Empty if nowhere.
  std::string damage();
  // The most chunks that a loop could have had; 0 if there was no loop.
  int64_t most_chunks() const { return most_chunks_.load(std::memory_order_relaxed); }

  struct Block;

 private:
  void* obtain(const char* name, size_t bytes, size_t alignment);
  void inspect(const Block& block);

  const Chunking chunking_;
  const Placement placement_;
  const uint8_t poison_;
  const uint64_t seed_;
  std::atomic<int64_t> most_chunks_{0};
  std::vector<void*> arguments_;
  std::string damage_;
};

}  // namespace oarlock::core
