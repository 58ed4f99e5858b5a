// Axes as callers give them: negative ones count from the end, and any may be wrong.
#pragma once

#include <oarlock/op.h>

namespace builtin {

inline int axis_index(int64_t axis, int rank) {
  OL_CHECK(axis >= -rank && axis < rank, "axis ", axis, " is out of range for rank ", rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

// The values of a `host i64[r]` input.
inline ol::Dims values_of(ol::In<int64_t> list) { return {list.data(), list.data() + list.size()}; }

// The axes as indices in 0..rank, in the order given.
inline ol::Dims distinct_axes(ol::Dims axes, int rank) {
  uint64_t seen = 0;
  for (int i = 0; i < axes.rank(); ++i) {
    axes[i] = axis_index(axes[i], rank);
    OL_CHECK(!(seen >> axes[i] & 1), "axis ", axes[i], " is given twice");
    seen |= uint64_t{1} << axes[i];
  }
  return axes;
}

// 0, 1, ..., count - 1
inline ol::Dims first_axes(int64_t count) {
  ol::Dims axes;
  for (int64_t axis = 0; axis < count; ++axis) axes.push_back(axis);
  return axes;
}

// The product of the dims first..last of a tensor that exists, so that it cannot overflow.
inline int64_t dims_product(ol::Shape x, int first, int last) {
  int64_t product = 1;
  for (int axis = first; axis < last; ++axis) product *= x.dims()[axis];
  return product;
}

}  // namespace builtin
