// Arithmetic on sizes and shapes, for both devices.
#pragma once

#include <oarlock/op.h>

// Marks a function that both the host and a CUDA kernel may call.
#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__
#else
#define HOST_DEVICE
#endif

namespace builtin {

HOST_DEVICE inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
HOST_DEVICE inline int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
HOST_DEVICE inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
inline int64_t clamped(int64_t x, int64_t low, int64_t high) {
  return x > high ? high : most(x, low);
}

struct Range {
  int64_t begin, end;
  HOST_DEVICE int64_t size() const { return end - begin; }
};

inline int64_t count_of(const ol::Dims& dims) {
  int64_t count = 1;
  for (int64_t dim : dims) count *= dim;
  return count;
}

// The dims before those of each matrix.
inline ol::Dims batch_of(ol::Shape x, int matrix_rank = 2) {
  return {x.dims(), x.dims() + most(x.rank() - matrix_rank, 0)};
}

// The strides of a dense tensor, in elements, or in bytes if given their size.
inline ol::Dims dense_strides(ol::Shape x, int64_t itemsize = 1) {
  ol::Dims strides = x;
  for (int axis = x.rank() - 1; axis >= 0; --axis) {
    strides[axis] = itemsize;
    itemsize *= x.dims()[axis];
  }
  return strides;
}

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

// A gradient's schema cannot tie a `[?]` shape to another, so its kernel does.
inline void check_shape(const char* name, ol::Shape given, const ol::Dims& expected) {
  OL_CHECK(same_dims(given, expected), name, " has shape ", given, ", expected ", expected);
}

}  // namespace builtin
