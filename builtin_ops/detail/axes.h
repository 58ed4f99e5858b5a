// Axes as callers give them: negative ones count from the end, and any may be wrong.
#pragma once

#include "dims.h"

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

// The axis of x that each axis of its transpose comes from.
inline ol::Dims source_axes(ol::Shape x, ol::Optional<ol::List<int64_t>> perm) {
  if (perm) {
    OL_CHECK(perm->size() == x.rank(), "perm has ", perm->size(),
             " axes, expected one for each dim of x ", x);
    return distinct_axes(*perm, x.rank());
  }
  ol::Dims reversed;
  for (int axis = x.rank() - 1; axis >= 0; --axis) reversed.push_back(axis);
  return reversed;
}

// A bit for each of the axes.
inline uint64_t axis_bits(const ol::Dims& axes, int rank) {
  uint64_t bits = 0;
  for (int64_t axis : distinct_axes(axes, rank)) bits |= uint64_t{1} << axis;
  return bits;
}

// The same for the axes that are reduced, which by default are all.
inline uint64_t mask_of(ol::Shape x, ol::Optional<ol::List<int64_t>> axes) {
  return axes ? axis_bits(*axes, x.rank()) : ~uint64_t{0};
}

// A tensor as (outer, n, inner), around one axis or a run of axes.
struct Around {
  int64_t outer, n, inner;
};

// A scalar counts as one element along its only axis, 0 or -1.
inline Around around(ol::Shape x, int64_t axis) {
  if (x.rank() == 0) return {1, 1, 1};
  const int index = axis_index(axis, x.rank());
  return {dims_product(x, 0, index), x.dim(index), dims_product(x, index + 1, x.rank())};
}

}  // namespace builtin
