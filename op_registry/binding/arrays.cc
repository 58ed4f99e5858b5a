#include "binding/arrays.h"

#include <optional>

#include "binding/aligned.h"

namespace oarlock::binding {
namespace {

struct Extent {
  const char *first, *last;
};

Extent extent_of(PyArrayObject* array) {
  const char* start = PyArray_BYTES(array);
  Extent extent{start, start + PyArray_ITEMSIZE(array)};
  for (int axis = 0; axis < PyArray_NDIM(array); ++axis) {
    if (PyArray_DIM(array, axis) == 0) return {nullptr, nullptr};
    const npy_intp reach = (PyArray_DIM(array, axis) - 1) * PyArray_STRIDE(array, axis);
    (reach < 0 ? extent.first : extent.last) += reach;
  }
  return extent;
}

py::object make_array(DType dtype, Dims dims, const npy_intp* stride_bytes, void* data, int flags) {
  npy_intp shape[NPY_MAXDIMS];
  for (int64_t i = 0; i < dims.count; ++i) shape[i] = static_cast<npy_intp>(dims[i]);
  PyArray_Descr* descr = descr_of(dtype);
  Py_INCREF(descr);
  return checked(PyArray_NewFromDescr(&PyArray_Type, descr, static_cast<int>(dims.count), shape,
                                      stride_bytes, data, flags, nullptr));
}

}  // namespace

DType dtype_of(PyArrayObject* array) {
  const int type = PyArray_TYPE(array);
  if (type == NPY_FLOAT) return DType::kF32;
  if (PyTypeNum_ISUSERDEF(type)) {
    return find_dtype_if([&](const DTypeInfo& known) {
      return known.extends_numpy() && descr_of(find_dtype(known.abi))->type_num == type;
    });
  }
  const char kind = PyArray_DESCR(array)->kind;
  const npy_intp bits = 8 * PyArray_ITEMSIZE(array);
  return find_dtype_if([&](const DTypeInfo& known) {
    return known.kind == kind && known.abi.bits == bits && !known.extends_numpy();
  });
}

PyArray_Descr* descr_of(DType dtype) {
  // Filled on demand, since bfloat16 imports a package.
  static PyObject* descrs[kDTypeCount];
  PyObject*& descr = descrs[static_cast<int>(dtype)];
  if (!descr) descr = helper("dtypes", "to_numpy")(info(dtype).name).release().ptr();
  return reinterpret_cast<PyArray_Descr*>(descr);
}

Dims dims_of(PyArrayObject* array, Arena& arena) {
  const int rank = PyArray_NDIM(array);
  int64_t* dims = arena.array<int64_t>(rank);
  for (int axis = 0; axis < rank; ++axis) dims[axis] = PyArray_DIM(array, axis);
  return {dims, rank};
}

py::tuple to_tuple(Dims dims) {
  py::tuple tuple(dims.count);
  for (int64_t i = 0; i < dims.count; ++i) tuple[i] = dims[i];
  return tuple;
}

py::object new_array(DType dtype, Dims dims) {
  // Changing numpy's allocator takes longer than a small array's stores could gain.
  constexpr double kFewestAligned = 8192;
  double count = 1;
  for (int64_t dim : dims) count *= static_cast<double>(dim);
  std::optional<AlignedAllocation> aligned;
  if (count >= kFewestAligned) aligned.emplace();
  return make_array(dtype, dims, nullptr, nullptr, 0);
}

py::object view_of(void* data, DType dtype, Dims dims, const npy_intp* stride_bytes, bool writable,
                   py::handle owner) {
  py::object view = make_array(dtype, dims, stride_bytes, data, writable ? NPY_ARRAY_WRITEABLE : 0);
  // Null data, which only an empty tensor has, made numpy allocate.
  if (data && owner && PyArray_SetBaseObject(as_array(view.ptr()), owner.inc_ref().ptr()) < 0) {
    throw py::error_already_set();
  }
  return view;
}

void copy_into(py::handle to, py::handle from) {
  if (PyArray_CopyInto(as_array(to.ptr()), as_array(from.ptr())) < 0) throw py::error_already_set();
}

bool may_overlap(PyArrayObject* a, PyArrayObject* b) {
  const Extent x = extent_of(a), y = extent_of(b);
  return x.first < y.last && y.first < x.last;
}

bool repeats_elements(PyArrayObject* array) {
  for (int axis = 0; axis < PyArray_NDIM(array); ++axis) {
    if (PyArray_STRIDE(array, axis) == 0 && PyArray_DIM(array, axis) > 1)
      return PyArray_SIZE(array);
  }
  return false;
}

}  // namespace oarlock::binding
