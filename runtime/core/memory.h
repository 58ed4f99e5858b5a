// Aligned memory, and the layout of many buffers in one block of it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <map>
#include <memory>
#include <set>

namespace oarlock::runtime {

struct Free {
  void operator()(void* data) const { std::free(data); }
};
using Buffer = std::unique_ptr<std::byte, Free>;

// Uninitialised, aligned to a cache line, and never null. Throws Fault::kMemory.
Buffer allocate(int64_t bytes);

// Gives offsets to buffers as they come and go: best fit, in logarithmic time.
class Layout {
 public:
  struct Block {
    int64_t offset, bytes;
  };

  Block take(int64_t bytes);
  void give_back(Block block);
  int64_t bytes() const { return end_; }

 private:
  void add_gap(Block gap);
  Block remove_gap(std::map<int64_t, int64_t>::iterator gap);

  std::map<int64_t, int64_t> gaps_;                // bytes by offset
  std::set<std::pair<int64_t, int64_t>> by_size_;  // the same, as (bytes, offset)
  int64_t end_ = 0;
};

}  // namespace oarlock::runtime
