// Chooses the variant, target, kernel and knob values of a call.
#pragma once

#include <string>
#include <string_view>

#include "core/call.h"
#include "core/library.h"

namespace oarlock::core {

// What `using` has fixed. A pinned call ignores tuning.
struct Pin {
  const Definition* target = nullptr;  // the op on the pinned target, or null for the best one
  const Variant* variant = nullptr;
  Knobs knobs;
  bool names_target = true;  // if not, a call on another device looks for its like there
  const Definition* combined = nullptr;  // `target` with the macro knobs, unless they are defaults

  bool empty() const { return !target && knobs.empty(); }
};

// `label` is "name@target", "name", "@target" or empty. It may build targets and combinations.
Pin make_pin(const Op& op, std::string_view label, Knobs knobs);

struct Choice {
  const Variant* variant;
  const Function* kernel;   // null for an op of views
  const Function* prepare;  // or null
  const int64_t* knobs;     // in the order of the variant's
  int threads;
  Device device = {};
};

// The call has been inferred, and a pinned target is one of its device's. `threads` is the most
// that it may use.
Choice choose(const Op& op, Call& call, const Pin& pin, int threads);

// The last conditional variant that holds, or else `default`.
const Variant& untuned_variant(const Definition& op, const Call& call);

// Why `choose` gives this call what it does.
std::string explain(const Op& op, const Call& call, const Pin& pin, int threads);

}  // namespace oarlock::core
