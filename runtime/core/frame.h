// Everything that one run writes. A frame serves one run at a time, and is kept for the next.
#pragma once

#include <unordered_map>

#include "runtime/core/graph.h"
#include "runtime/core/memory.h"

namespace oarlock::runtime {

// It borrows the array's shape, strides and data.
Tensor tensor_of(const Array& array);

// Each node's arguments in the ABI's form. They point into arrays of tensors by value, so no run
// has to set them.
class Slots {
 public:
  // `host` parameters point into the second array, and all others into the first.
  Slots(const Graph& graph, Tensor* tensors, Tensor* host_tensors);

  void* const* operator[](int node) const { return slots_[node]; }

 private:
  void* make_slot(const Param& param, const Argument& argument, Tensor* tensors);
  void* attribute_slot(const Param& param, const Constant& attribute);
  void* list_slot(const void* items, size_t count);

  Arena storage_;
  std::vector<void**> slots_;
};

class DeviceFrame;

class Frame {
 public:
  explicit Frame(const Graph& graph);
  ~Frame();

  std::vector<Tensor> tensors;          // by value
  std::vector<Buffer> buffers;          // by value: of the roots that are not in the arena
  std::unique_ptr<DeviceFrame> device;  // null on the CPU

  void* const* slots(int node) const { return slots_[node]; }

  // At least so many bytes. What an earlier call gave is void.
  std::byte* arena(int64_t bytes, int64_t alignment) {
    return arena_.at_least(bytes, alignment, [](int64_t room) { return allocate(room); });
  }
  void end_run();

  // Cuts a node's bounded outputs to the lengths that its kernel set, or to none if it didn't run.
  void shrink_outputs(const Node& node, bool ran);

 private:
  Slots slots_;
  std::unordered_map<int, std::vector<int64_t>> shrunk_shapes_;
  Reserve<Buffer> arena_;
};

}  // namespace oarlock::runtime
