// Strided copies on the device. They move bytes, in the widest units that the addresses allow.
#pragma once

#include "grid.h"

namespace builtin::cuda {

using Byte = unsigned char;

// The largest power of two, up to 16, that divides all of these sizes and addresses.
template <class... T>
int unit_of(T... values) {
  const uintptr_t bits = (uintptr_t(values) | ... | 16);
  return int(bits & -bits);
}

// Calls body(a value of a type with that many bytes).
template <class Body>
void with_unit(int bytes, const Body& body) {
  if (bytes == 16) return body(Pack<uint32_t>{});
  if (bytes == 8) return body(uint64_t{});
  if (bytes == 4) return body(uint32_t{});
  if (bytes == 2) return body(uint16_t{});
  body(uint8_t{});
}

template <class Unit>
struct StridedCopy {
  Unit* to;
  const Unit* from;
  Walk<2> walk;

  __device__ void operator()(int64_t i) const {
    const auto at = walk(i);
    to[at.of[0]] = from[at.of[1]];
  }
};

// The walk has the strides of `to` and of `from`, in elements.
inline void copy_strided(Byte* to, const Byte* from, Walk<2> walk, int64_t itemsize) {
  int64_t run = itemsize;  // bytes that are neighbours on both sides
  if (const int last = walk.rank - 1;
      last >= 0 && walk.strides[last][0] == 1 && walk.strides[last][1] == 1) {
    run *= walk.dims[--walk.rank];
  }
  int unit = unit_of(to, from, run);
  for (int axis = 0; axis < walk.rank; ++axis) {
    unit = unit_of(unit, walk.strides[axis][0] * itemsize, walk.strides[axis][1] * itemsize);
  }
  for (int axis = 0; axis < walk.rank; ++axis) {
    for (int64_t& stride : walk.strides[axis]) stride = stride * itemsize / unit;
  }
  walk.add(run / unit, {1, 1});
  with_unit(unit, [&](auto item) {
    using Unit = decltype(item);
    launch_each(walk.size(), StridedCopy<Unit>{reinterpret_cast<Unit*>(to),
                                               reinterpret_cast<const Unit*>(from), walk});
  });
}

}  // namespace builtin::cuda
