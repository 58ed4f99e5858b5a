// What `strided` and `aligned` ask of a tensor's memory. All inline, since every host needs it.
#pragma once

#include <algorithm>

#include "core/call.h"

namespace oarlock::core {

// In bytes: of the data and, if the parameter is strided, of each row.
inline int64_t alignment_of(const Param& param, DType dtype) {
  return std::max<int64_t>(param.alignment, itemsize(dtype));
}

// To a multiple of a power of two.
inline uint64_t round_up(uint64_t number, uint64_t unit) {
  return (number + unit - 1) & ~(unit - 1);
}

inline void* align_up(void* data, int64_t alignment) {
  return reinterpret_cast<void*>(
      static_cast<uintptr_t>(round_up(reinterpret_cast<uintptr_t>(data), alignment)));
}

// Whether its strides, if it has any, are those of row-major order.
inline bool is_dense(const Tensor& tensor) {
  if (!tensor.strides || !tensor.count) return true;
  for (int64_t axis = tensor.rank - 1, stride = 1; axis >= 0; stride *= tensor.shape[axis--]) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != stride) return false;
  }
  return true;
}

// From its first byte to its last. No stride is negative.
inline int64_t span_bytes(const Tensor& tensor) {
  if (!tensor.strides || !tensor.count) return tensor.bytes();
  int64_t elements = 1;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    elements += (tensor.shape[axis] - 1) * tensor.strides[axis];
  }
  return elements * itemsize(tensor.type);
}

// Whether each axis steps past all that the axes with shorter strides reach. No two elements then
// share a place. It holds for whatever slicing and transposing make of a dense tensor.
inline bool has_nested_strides(const Tensor& tensor) {
  const int64_t *shape = tensor.shape, *strides = tensor.strides;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (shape[axis] == 1) continue;
    int64_t reach = 0;
    for (int other = 0; other < tensor.rank; ++other) {
      if (other == axis || strides[other] > strides[axis]) continue;
      reach += (shape[other] - 1) * strides[other];
    }
    if (reach >= strides[axis]) return false;
  }
  return true;
}

// The strides that a kernel is shown, for a tensor that fits or, with `padded`, for a copy of one.
// Where a stride says nothing, in an empty tensor or along a dim of 1, it is the least that steps
// past the later axes and keeps rows aligned. So it is always safe as a leading dimension.
inline void kernel_strides(const Param& param, const Tensor& tensor, int64_t* strides,
                           bool padded = false) {
  const bool aligns_rows = param.strided != Strided::kNo;
  const int64_t unit = aligns_rows ? alignment_of(param, tensor.type) / itemsize(tensor.type) : 1;
  const bool keeps = !padded && tensor.strides && tensor.count;
  uint64_t reach = 1;  // unsigned, since the padded dims of an empty tensor may overflow it
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    const int64_t dim = tensor.shape[axis];
    const uint64_t least = axis == tensor.rank - 1 ? 1 : round_up(reach, unit);
    strides[axis] = keeps && dim > 1 ? tensor.strides[axis] : static_cast<int64_t>(least);
    if (dim > 1) reach += static_cast<uint64_t>(dim - 1) * strides[axis];
  }
}

// Whether a kernel can take the tensor's memory as it is, for this parameter.
inline bool fits(const Param& param, const Tensor& tensor) {
  if (!tensor.count) return true;
  const int64_t alignment = alignment_of(param, tensor.type), size = itemsize(tensor.type);
  if (reinterpret_cast<uintptr_t>(tensor.data) & (alignment - 1)) return false;
  if (param.strided == Strided::kNo) return is_dense(tensor);
  const int last = tensor.rank - 1;
  if (!tensor.strides) {
    return last < 1 || tensor.count == tensor.shape[last] ||
           tensor.shape[last] * size % alignment == 0;
  }
  for (int axis = 0; axis <= last; ++axis) {
    if (tensor.shape[axis] == 1) continue;
    const int64_t stride = tensor.strides[axis];
    const bool is_allowed = axis < last ? stride % (alignment / size) == 0
                                        : stride == 1 || param.strided == Strided::kAll;
    if (stride < 0 || !is_allowed) return false;
  }
  return !param.mut || has_nested_strides(tensor);
}

// The rows of a tensor that isn't empty, as a copy that fits the parameter lays them out.
struct Rows {
  int64_t count, bytes, pitch_bytes;
};

inline Rows rows_of_copy(const Param& param, const Tensor& tensor) {
  const int64_t length = tensor.rank ? tensor.shape[tensor.rank - 1] : 1;
  const int64_t bytes = length * itemsize(tensor.type);
  const int64_t pitch = static_cast<int64_t>(round_up(bytes, alignment_of(param, tensor.type)));
  if (param.strided == Strided::kNo || pitch == bytes || length == tensor.count) {
    return {1, tensor.bytes(), tensor.bytes()};
  }
  return {tensor.count / length, bytes, pitch};
}

// The size of a block in which that copy can be aligned, wherever the block starts.
inline size_t room_for_copy(const Param& param, const Tensor& tensor) {
  const Rows rows = rows_of_copy(param, tensor);
  ptrdiff_t bytes;
  if (__builtin_mul_overflow(rows.count, rows.pitch_bytes, &bytes) ||
      __builtin_add_overflow(bytes, alignment_of(param, tensor.type) - 1, &bytes)) {
    throw std::bad_alloc();
  }
  return static_cast<size_t>(bytes);
}

}  // namespace oarlock::core
