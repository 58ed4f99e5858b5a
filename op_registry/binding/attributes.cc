#include "binding/attributes.h"

#include <cstring>

#include "binding/arrays.h"

namespace oarlock::binding {
namespace {

bool is_bool(PyObject* object) { return PyBool_Check(object) || PyArray_IsScalar(object, Bool); }

// Replaces the error that a conversion has set with one that names the argument.
[[noreturn]] void refuse_conversion(const Call& call, size_t param, PyObject* object) {
  const bool overflow = PyErr_ExceptionMatches(PyExc_OverflowError);
  if (!overflow && !PyErr_ExceptionMatches(PyExc_TypeError) &&
      !PyErr_ExceptionMatches(PyExc_ValueError)) {
    throw py::error_already_set();
  }
  PyErr_Clear();
  if (overflow)
    call.refuse(Fault::kValue, call.schema.params[param].name, " does not fit in 64 bits");
  refuse_type(call, param, object);
}

int64_t to_integer(Call& call, size_t param, PyObject* object) {
  if (is_bool(object)) refuse_type(call, param, object);
  const int64_t value = PyLong_AsLongLong(object);
  if (value == -1 && PyErr_Occurred()) refuse_conversion(call, param, object);
  return value;
}

double to_float(Call& call, size_t param, PyObject* object) {
  if (PyFloat_Check(object)) return PyFloat_AS_DOUBLE(object);
  if (is_bool(object) || PyArray_IsScalar(object, ComplexFloating))
    refuse_type(call, param, object);
  const double value = PyFloat_AsDouble(object);
  if (value == -1 && PyErr_Occurred()) refuse_conversion(call, param, object);
  return value;
}

// A copy, which converting an item cannot change.
py::tuple to_items(Call& call, size_t param, PyObject* object) {
  const bool is_vector = PyArray_Check(object) && PyArray_NDIM(as_array(object)) == 1;
  if (!PyList_Check(object) && !PyTuple_Check(object) && !PyRange_Check(object) && !is_vector) {
    refuse_type(call, param, object);
  }
  return checked(PySequence_Tuple(object));
}

template <class T>
Span<const T> to_numbers(Call& call, size_t param, PyObject* object,
                         T (*convert)(Call&, size_t, PyObject*)) {
  // As with numpy's axes, one number stands for a list of one.
  if (PyLong_Check(object) || PyFloat_Check(object) || PyArray_IsScalar(object, Number)) {
    return {call.arena.make(convert(call, param, object)), 1};
  }
  const py::tuple items = to_items(call, param, object);
  T* numbers = call.arena.array<T>(items.size());
  for (size_t i = 0; i < items.size(); ++i) numbers[i] = convert(call, param, items[i].ptr());
  return {numbers, static_cast<int64_t>(items.size())};
}

template <class T>
void set_numbers(Call& call, size_t param, PyObject* object,
                 T (*convert)(Call&, size_t, PyObject*)) {
  if (!call.schema.params[param].is_list)
    return call.set_value(param, convert(call, param, object));
  const Span<const T> numbers = to_numbers(call, param, object, convert);
  call.set_list(param, numbers.items, numbers.size());
}

void set_string(Call& call, size_t param, PyObject* object) {
  if (!PyUnicode_Check(object)) refuse_type(call, param, object);
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(object, &size);
  if (!text || std::strlen(text) != static_cast<size_t>(size)) {
    PyErr_Clear();
    call.refuse(Fault::kValue, call.schema.params[param].name, " holds a NUL or a lone surrogate");
  }
  call.set_list(param, text, size);
}

void set_dtype(Call& call, size_t param, PyObject* object) {
  const py::object name = helper("dtypes", "parse")(py::handle(object));
  if (name.is_none()) {
    call.refuse(Fault::kType, call.schema.params[param].name, " is ", std::string(py::repr(object)),
                ", expected one of the dtypes ",
                join(kDTypes, [](const DTypeInfo& dtype) { return dtype.numpy_name; }));
  }
  call.set_value(param, info(find_dtype(name.cast<std::string>())).abi);
}

void set_shapes(Call& call, size_t param, PyObject* object) {
  const py::tuple items = call.schema.params[param].is_list
                              ? to_items(call, param, object)
                              : py::tuple(py::make_tuple(py::handle(object)));
  Tensor** shapes = call.arena.array<Tensor*>(items.size());
  for (size_t i = 0; i < items.size(); ++i) {
    shapes[i] = call.make_tensor(param, DType::kAny, to_integers(call, param, items[i].ptr()));
  }
  call.set_tensors(param, {shapes, static_cast<int64_t>(items.size())});
}

template <class T>
py::object numbers_to_python(const Param& param, const void* slot) {
  if (!param.is_list) return py::cast(*static_cast<const T*>(slot));
  const oarlock_list& list = *static_cast<const oarlock_list*>(slot);
  py::list numbers;
  for (int64_t i = 0; i < list.count; ++i) numbers.append(static_cast<const T*>(list.items)[i]);
  return numbers;
}

}  // namespace

void refuse_type(const Call& call, size_t param, py::handle object) {
  const Param& declared = call.schema.params[param];
  call.refuse(Fault::kType, declared.name, declared.is_list ? " is or holds " : " is ",
              object.is_none() ? "None"
                               : concat(declared.is_list ? "something " : "", "of type ",
                                        Py_TYPE(object.ptr())->tp_name),
              ", expected ", declared.kind == Kind::kTensor ? "numpy or DLPack data: " : "",
              declared.text);
}

Dims to_integers(Call& call, size_t param, PyObject* object) {
  return to_numbers(call, param, object, to_integer);
}

void set_attribute(Call& call, size_t param, PyObject* object) {
  switch (call.schema.params[param].kind) {
    case Kind::kInt:
      return set_numbers(call, param, object, to_integer);
    case Kind::kFloat:
      return set_numbers(call, param, object, to_float);
    case Kind::kBool:
      if (!is_bool(object)) refuse_type(call, param, object);
      return call.set_value<int64_t>(param, PyObject_IsTrue(object));
    case Kind::kStr:
      return set_string(call, param, object);
    case Kind::kDType:
      return set_dtype(call, param, object);
    default:
      return set_shapes(call, param, object);
  }
}

py::object attribute_to_python(const Param& param, const void* slot) {
  if (!slot) return py::none();
  switch (param.kind) {
    case Kind::kInt:
      return numbers_to_python<int64_t>(param, slot);
    case Kind::kFloat:
      return numbers_to_python<double>(param, slot);
    case Kind::kBool:
      return py::bool_(*static_cast<const int64_t*>(slot));
    case Kind::kStr:
      return py::str(static_cast<const char*>(static_cast<const oarlock_list*>(slot)->items));
    default:
      return py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(
          descr_of(find_dtype(*static_cast<const oarlock_dtype*>(slot)))));
  }
}

}  // namespace oarlock::binding
