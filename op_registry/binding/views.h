// Between numpy's strided arrays and the tensors that `strided` and `aligned` parameters take.
#pragma once

#include "binding/arrays.h"

namespace oarlock::binding {

// The part of point_at() for an array that isn't dense.
void point_at_view(const Param& param, Tensor& tensor, PyArrayObject* array, Arena& arena);

// Makes the array, of the tensor's shape and dtype, its owner. The data stays null unless the core
// can be given that memory: it is dense, or it fits the parameter.
inline void point_at(const Param& param, Tensor& tensor, PyArrayObject* array, Arena& arena) {
  tensor.owner = array;
  tensor.strides = nullptr;
  tensor.data = is_dense(array) ? PyArray_DATA(array) : nullptr;
  if (!tensor.data && param.strided != Strided::kNo) point_at_view(param, tensor, array, arena);
}

// An array over the tensor's memory, which `owner`, if there is one, keeps alive.
py::object view_of(const Tensor& tensor, bool writable, py::handle owner);

// A new array of the tensor's shape and dtype that fits the parameter.
py::object new_fitting_array(const Param& param, const Tensor& tensor);

// Whether two arrays have a byte in common, as slices that only interleave don't. It reads no data.
// Strides so tangled that this would take long to decide count as overlapping.
bool overlap(PyArrayObject* a, PyArrayObject* b);

}  // namespace oarlock::binding
