#include "binding/views.h"

#include "core/layout.h"

namespace oarlock::binding {

void point_at_view(const Param& param, Tensor& tensor, PyArrayObject* array, Arena& arena) {
  if (!PyArray_ISNOTSWAPPED(array)) return;
  const int64_t size = itemsize(tensor.type);
  int64_t* strides = arena.array<int64_t>(tensor.rank);
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] > 1 && PyArray_STRIDE(array, axis) % size) return;
    strides[axis] = PyArray_STRIDE(array, axis) / size;
  }
  Tensor view = tensor;
  view.data = PyArray_DATA(array);
  view.strides = strides;
  if (fits(param, view)) tensor = view;
}

py::object view_of(const Tensor& tensor, bool writable, py::handle owner) {
  npy_intp stride_bytes[OARLOCK_MAX_RANK];
  const bool has_strides = tensor.strides && tensor.count;
  for (int axis = 0; has_strides && axis < tensor.rank; ++axis) {
    stride_bytes[axis] = tensor.strides[axis] * itemsize(tensor.type);
  }
  return view_of(tensor.data, tensor.type, tensor.dims(), has_strides ? stride_bytes : nullptr,
                 writable, owner);
}

py::object new_fitting_array(const Param& param, const Tensor& tensor) {
  py::object array = new_array(tensor.type, tensor.dims());
  if (!param.alignment) return array;
  Tensor copy = tensor;
  copy.data = PyArray_DATA(as_array(array.ptr()));
  copy.strides = nullptr;
  if (fits(param, copy)) return array;

  array = py::object();
  const int64_t bytes = static_cast<int64_t>(room_for_copy(param, tensor));
  const py::object block = new_array(DType::kU8, {&bytes, 1});
  int64_t strides[OARLOCK_MAX_RANK];
  kernel_strides(param, tensor, strides, /*padded=*/true);
  copy.data = align_up(PyArray_DATA(as_array(block.ptr())), alignment_of(param, tensor.type));
  copy.strides = strides;
  return view_of(copy, /*writable=*/true, block);
}

bool overlap(PyArrayObject* a, PyArrayObject* b) {
  if (!may_overlap(a, b)) return false;
  if (PyArray_ISONESEGMENT(a) && PyArray_ISONESEGMENT(b)) return true;
  // The problem is NP-complete. This many of numpy's candidates take some milliseconds.
  constexpr int kMostCandidates = 1 << 17;
  // Plain arrays, since a subclass may answer numpy's functions itself.
  const auto plain = [](PyArrayObject* array) {
    return checked(PyArray_EnsureArray(Py_NewRef(reinterpret_cast<PyObject*>(array))));
  };
  static PyObject* solver = nullptr;
  if (!solver)
    solver = py::object(py::module_::import("numpy").attr("may_share_memory")).release().ptr();
  return py::handle(solver)(plain(a), plain(b), kMostCandidates).cast<bool>();
}

}  // namespace oarlock::binding
