// Finds the record for a call.
#pragma once

#include <string>
#include <vector>

#include "core/call.h"
#include "core/library.h"
#include "core/tuning_file.h"

namespace oarlock::core {

inline const Function* find_function(const std::vector<Function>& functions, const DType* bound) {
  for (const Function& function : functions) {
    if (function.accepts(bound)) return &function;
  }
  return nullptr;
}

// A record, in terms of the library's code. It lives as long as the library.
struct Tuned {
  const Variant* variant = nullptr;  // null if the record no longer fits
  const Function* kernel = nullptr;  // these two are for the dtypes of the key
  const Function* prepare = nullptr;
  const Definition* reshaper = nullptr;  // a combination with a shape function of its own
  std::vector<int64_t> knobs;            // in the order of the variant's
  int threads = 1;
  const Record* record = nullptr;
  std::string misfit;  // why there is no variant
};

// False for an op that is known to have no record, which is all that most calls need to ask.
inline bool may_be_tuned(const Op& op, const Device& device) {
  const TuningSlot& slot = op.library->tuning(op.index, device.kind == DeviceKind::kCuda);
  return slot.generation.load(std::memory_order_acquire) !=
             tuning_generation.load(std::memory_order_relaxed) ||
         slot.table.load(std::memory_order_relaxed);
}

// The record with the call's key, or null. Its first use may load or build its target; after that,
// a lookup takes no lock and allocates nothing.
const Tuned* find_tuned(const Op& op, const Call& call, const Variant& untuned, int threads);

// Why no record has this key.
std::string explain_miss(const std::string& key);

}  // namespace oarlock::core
