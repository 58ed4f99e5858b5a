// The threads and the memory behind ol::parallel_for and ol::Scratch.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/pool.h"

namespace oarlock::core {

struct Choice;
struct Definition;
struct Prepared;

// The checker substitutes its own. Any thread may call these at any time, and none may throw.
class Services {
 public:
  virtual ~Services() = default;
  // Covers 0..n with disjoint chunks; n and grain are at least 1. Nested calls don't come here.
  virtual void parallel_for(int64_t n, int64_t grain, int threads, RangeTask task, void* state) = 0;
  // Aligned to OARLOCK_SCRATCH_ALIGNMENT, and null only when memory has run out.
  virtual void* allocate(size_t bytes) = 0;
  virtual void release(void* data) = 0;
  // What the choice's prepare function gave before, or null to run it again. This one may throw.
  virtual const Prepared* kept(const Definition&, const Choice&, void* const* /*slots*/) {
    return nullptr;
  }
};

// The pool, and the heap with a small cache for each thread.
Services& default_services();

}  // namespace oarlock::core
