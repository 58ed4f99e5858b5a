// Makes numpy allocate on cache lines. Its own 16 bytes would split most wide stores across two.
#pragma once

#include "binding/python.h"

namespace oarlock::binding {

// While one lives, this thread's new arrays are aligned to 64 bytes, unless the user has given
// numpy an allocator. They own their data like any other.
class AlignedAllocation {
 public:
  AlignedAllocation();
  AlignedAllocation(const AlignedAllocation&) = delete;
  AlignedAllocation& operator=(const AlignedAllocation&) = delete;
  ~AlignedAllocation();

 private:
  py::object previous_;
};

}  // namespace oarlock::binding
