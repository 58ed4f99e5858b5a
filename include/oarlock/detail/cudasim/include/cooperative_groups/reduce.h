// The simulator's stand-in for CUDA's header of this name, and for scan.h.
#pragma once

#include <cooperative_groups.h>

namespace cooperative_groups {

#define OARLOCK_SIM_COMBINE(name, result)           \
  template <class T>                                \
  struct name {                                     \
    T operator()(T a, T b) const { return result; } \
  };
OARLOCK_SIM_COMBINE(plus, a + b)
OARLOCK_SIM_COMBINE(less, b < a ? b : a)
OARLOCK_SIM_COMBINE(greater, a < b ? b : a)
OARLOCK_SIM_COMBINE(bit_and, a bitand b)
OARLOCK_SIM_COMBINE(bit_or, a bitor b)
OARLOCK_SIM_COMBINE(bit_xor, a ^ b)
#undef OARLOCK_SIM_COMBINE

template <class T, class Combine = plus<T>>
T inclusive_scan(const coalesced_group& group, T value, Combine combine = {}, Site site = {}) {
  for (unsigned step = 1; step < group.size(); step *= 2) {
    const T before = group.shfl_up(value, step, site);
    if (group.thread_rank() >= step) value = combine(before, value);
  }
  return value;
}

template <class T, class Combine = plus<T>>
T exclusive_scan(const coalesced_group& group, T value, Combine combine = {}, Site site = {}) {
  value = group.shfl_up(inclusive_scan(group, value, combine, site), 1, site);
  return group.thread_rank() ? value : T();
}

template <class T, class Combine>
T reduce(const coalesced_group& group, T value, Combine combine, Site site = {}) {
  return group.shfl(inclusive_scan(group, value, combine, site), group.size() - 1, site);
}

}  // namespace cooperative_groups
