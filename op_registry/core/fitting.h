// Keeps the promises of `strided` and `aligned` to a kernel, whichever host calls it.
#pragma once

#include "core/call.h"
#include "core/services.h"

namespace oarlock::core {

// A call's slots, with a tensor that fits in place of each that a host gave. The host's is dense or
// fits already. A dense one may be misaligned, or have rows that need padding, and is then copied.
class Fitting {
 public:
  Fitting(const Definition& op, const Device& device, Services& services, void* const* slots);
  Fitting(const Fitting&) = delete;
  ~Fitting();

  // Sees to the tensors that the function reads or writes, and gives the slots to call it with.
  void* const* slots_for(const Function& function);
  // Hands what the kernel wrote to the host's tensors.
  void write_back();

 private:
  struct StandIn {
    Tensor tensor;
    Tensor* original;
    size_t param;
    void* block;  // of a copy, or null
    StandIn* next;
  };

  void* fit_slot(size_t param, void* slot);
  Tensor* fit(size_t param, Tensor& original);
  void* allocate(size_t param, size_t bytes);
  bool is_output(size_t param) const { return param >= op_.schema.input_count; }

  const Definition& op_;
  const Device device_;
  Services& services_;
  void* const* const given_;
  Arena arena_;
  void** const slots_;
  uint64_t fitted_ = 0;  // a bit for each parameter
  StandIn* stand_ins_ = nullptr;
};

}  // namespace oarlock::core
