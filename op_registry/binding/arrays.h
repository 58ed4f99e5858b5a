// numpy arrays, as the core's tensors see them.
#pragma once

#include "binding/python.h"

namespace oarlock::binding {

inline PyArrayObject* as_array(void* object) { return static_cast<PyArrayObject*>(object); }

// In either byte order. kAny if a schema has no such dtype.
DType dtype_of(PyArrayObject* array);
PyArray_Descr* descr_of(DType dtype);  // borrowed

// Whether a kernel can take the array's memory as it is. numpy aligns a complex number only to its
// parts, and a kernel may move it whole.
inline bool is_dense(PyArrayObject* array) {
  return PyArray_CHKFLAGS(array, NPY_ARRAY_CARRAY_RO) && PyArray_ISNOTSWAPPED(array) &&
         (!PyArray_ISCOMPLEX(array) ||
          reinterpret_cast<uintptr_t>(PyArray_DATA(array)) % PyArray_ITEMSIZE(array) == 0);
}

Dims dims_of(PyArrayObject* array, Arena& arena);
py::tuple to_tuple(Dims dims);

py::object new_array(DType dtype, Dims dims);
// An array over memory that `owner`, if there is one, keeps alive. No strides mean dense.
py::object view_of(void* data, DType dtype, Dims dims, const npy_intp* stride_bytes, bool writable,
                   py::handle owner);
void copy_into(py::handle to, py::handle from);

// Whether the spans from the first to the last byte of two arrays meet.
bool may_overlap(PyArrayObject* a, PyArrayObject* b);
// Whether a stride of zero puts several elements in one place.
bool repeats_elements(PyArrayObject* array);

// A view of a DLPack tensor in host memory. `label` starts any error: "rms_norm: x".
py::object import_dlpack(py::handle tensor, const std::string& label);

}  // namespace oarlock::binding
