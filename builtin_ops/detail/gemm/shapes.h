// What the shape functions of matmul, convolution and attention share.
#pragma once

#include <oarlock/op.h>

namespace builtin::gemm {

// Makes `dims` numpy's broadcast of itself and `other`. False if there is none.
inline bool broadcast_into(ol::Dims& dims, const ol::Dims& other) {
  ol::Dims longer = dims.rank() >= other.rank() ? dims : other;
  const ol::Dims& shorter = dims.rank() >= other.rank() ? other : dims;
  for (int axis = -shorter.rank(); axis < 0; ++axis) {
    if (longer[axis] == 1) longer[axis] = shorter[axis];
    if (shorter[axis] != 1 && shorter[axis] != longer[axis]) return false;
  }
  dims = longer;
  return true;
}

inline bool same_dims(const ol::Dims& a, const ol::Dims& b) {
  bool same = a.rank() == b.rank();
  for (int axis = 0; same && axis < a.rank(); ++axis) same = a[axis] == b[axis];
  return same;
}

inline bool broadcasts_to(const ol::Dims& dims, const ol::Dims& target) {
  ol::Dims both = target;
  return broadcast_into(both, dims) && same_dims(both, target);
}

inline void check_residual(ol::Shape residual, const ol::Dims& result) {
  OL_CHECK(!residual || same_dims(residual, result), "residual has shape ", residual,
           ", expected the result's, ", result);
}

}  // namespace builtin::gemm
