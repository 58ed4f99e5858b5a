// Everything that one run writes. A frame serves one run at a time, and is kept for the next.
#pragma once

#include <unordered_map>

#include "runtime/core/graph.h"
#include "runtime/core/memory.h"

namespace oarlock::runtime {

// It borrows the array's shape and data.
Tensor tensor_of(const Array& array);

class Frame {
 public:
  explicit Frame(const Graph& graph);

  std::vector<Tensor> tensors;  // by value
  std::vector<Buffer> buffers;  // by value: of the roots that are not in the arena

  // A node's arguments in the ABI's form. They point at `tensors`, so no run has to set them.
  void* const* slots(int node) const { return slots_[node]; }

  // At least so many bytes. What an earlier call gave is void.
  std::byte* arena(int64_t bytes);
  // Gives back an arena that has long been far larger than the runs needed.
  void end_run();

  // Cuts a node's bounded outputs to the lengths that its kernel set, or to none if it didn't run.
  void shrink_outputs(const Node& node, bool ran);

 private:
  void* make_slot(const Param& param, const Argument& argument);
  void* attribute_slot(const Param& param, const Constant& attribute);
  void* list_slot(const void* items, size_t count);

  Arena storage_;
  std::vector<void**> slots_;
  std::unordered_map<int, std::vector<int64_t>> shrunk_shapes_;
  Buffer arena_;
  int64_t arena_bytes_ = -1;
  int small_runs_ = 0;
};

}  // namespace oarlock::runtime
