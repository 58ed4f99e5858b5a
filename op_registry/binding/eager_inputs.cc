// The first half of an eager call: matching and converting its arguments.
#include "binding/arrays.h"
#include "binding/attributes.h"
#include "binding/eager.h"

namespace oarlock::binding {

EagerCall::EagerCall(const Handle& handle)
    : handle_(handle),
      call_(handle.op.definition()),
      given_(call_.arena.filled<PyObject*>(call_.schema.input_count, nullptr)) {}

EagerCall::~EagerCall() {
  for (const Held* held = held_; held; held = held->next) Py_DECREF(held->object);
}

PyObject* EagerCall::hold(py::object object) {
  held_ = call_.arena.make(Held{object.ptr(), held_});
  return object.release().ptr();
}

void EagerCall::pass(PyObject* const* args, size_t count) {
  if (count > call_.schema.input_count) {
    call_.refuse(Fault::kType, "got ", count, " arguments, expected at most ",
                 call_.schema.input_count, ": ", call_.schema.text);
  }
  for (size_t i = 0; i < count; ++i) given_[i] = args[i];
}

void EagerCall::pass(PyObject* name, PyObject* value) {
  const std::vector<py::object>& names = handle_.names;
  size_t index = 0;
  // Keywords are nearly always interned, so their addresses decide.
  while (index < names.size() && names[index].ptr() != name) ++index;
  if (index == names.size()) {
    const std::string_view text = py::handle(name).cast<std::string_view>();
    const int found = call_.schema.find_input(text);
    if (found < 0 && text == "out") {
      out_ = value == Py_None ? nullptr : value;
      return;
    }
    if (found < 0)
      call_.refuse(Fault::kType, "there is no parameter ", text, ": ", call_.schema.text);
    index = found;
  }
  if (given_[index]) call_.refuse(Fault::kType, call_.schema.params[index].name, " is given twice");
  given_[index] = value;
}

void EagerCall::infer() {
  for (size_t i = 0; i < call_.schema.input_count; ++i) {
    const Param& param = call_.schema.params[i];
    if (!given_[i]) {
      if (!param.has_default()) {
        call_.refuse(Fault::kType, param.name, " is missing, expected ", param.text);
      }
      call_.set_default(i);
    } else if (given_[i] == Py_None) {
      continue;
    } else if (param.kind == Kind::kTensor) {
      set_tensors(i, given_[i]);
    } else {
      set_attribute(call_, i, given_[i]);
    }
  }
  call_.infer();
  if (out_) direct_out();
}

void EagerCall::set_tensors(size_t param, PyObject* object) {
  if (!call_.schema.params[param].is_list) {
    call_.slots[param] = to_tensor(param, 0, object);
    return;
  }
  if (!PyList_Check(object) && !PyTuple_Check(object)) refuse_type(call_, param, object);
  // A copy: another thread may change a list while the kernel runs.
  PyObject* items = hold(checked(PySequence_Tuple(object)));
  const int64_t count = PyTuple_GET_SIZE(items);
  Tensor** tensors = call_.arena.array<Tensor*>(count);
  for (int64_t i = 0; i < count; ++i) tensors[i] = to_tensor(param, i, PyTuple_GET_ITEM(items, i));
  call_.set_tensors(param, {tensors, count});
}

Tensor* EagerCall::to_tensor(size_t param, int64_t item, PyObject* object) {
  const Param& declared = call_.schema.params[param];
  PyArrayObject* array = to_array(param, item, object);
  const DType dtype = dtype_of(array);
  if (dtype == DType::kAny) {
    const py::handle descr(reinterpret_cast<PyObject*>(PyArray_DESCR(array)));
    call_.refuse(Fault::kType, call_.name_of(param, item), " has dtype ",
                 std::string(py::str(descr)), ", expected ", call_.expected_dtypes(param));
  }
  Tensor* tensor = call_.make_tensor(param, dtype, dims_of(array, call_.arena));
  tensor->owner = array;
  if (is_dense(array)) tensor->data = PyArray_DATA(array);
  if (declared.mut) add_destination(param, item, tensor, object, array);
  if (declared.host && !tensor->data) give_memory(*tensor, reinterpret_cast<PyObject*>(array));
  return tensor;
}

PyArrayObject* EagerCall::to_array(size_t param, int64_t item, PyObject* object) {
  if (PyArray_Check(object)) return as_array(object);
  const Param& declared = call_.schema.params[param];
  const bool is_input = param < call_.schema.input_count;
  const bool is_written = declared.mut || !is_input;
  if (PyArray_IsScalar(object, Generic) && !is_written) {
    return as_array(hold(checked(PyArray_FromScalar(object, nullptr))));
  }
  const bool holds_shape = declared.host && declared.dtype == DType::kI64 && !is_written;
  if (holds_shape && (PyList_Check(object) || PyTuple_Check(object) || PyLong_Check(object))) {
    const Dims numbers = to_integers(call_, param, object);
    const bool scalar = PyLong_Check(object) && declared.dims.empty() && !declared.any_shape;
    PyArrayObject* array = as_array(hold(new_array(DType::kI64, {&numbers.count, scalar ? 0 : 1})));
    std::copy(numbers.begin(), numbers.end(), static_cast<int64_t*>(PyArray_DATA(array)));
    return array;
  }
  // Other host inputs take Python's numbers too: as their float dtype, or else as numpy reads them.
  const bool takes_numbers = declared.variable >= 0 || is_float(declared.dtype);
  if (declared.host && takes_numbers && !is_written &&
      (PyList_Check(object) || PyTuple_Check(object) || PyLong_Check(object) ||
       PyFloat_Check(object))) {
    PyArrayObject* read = as_array(hold(checked(PyArray_FROM_O(object))));
    if (!PyArray_ISINTEGER(read) && !PyArray_ISFLOAT(read)) refuse_type(call_, param, object);
    if (declared.variable >= 0) return read;
    PyObject* array = hold(new_array(declared.dtype, dims_of(read, call_.arena)));
    copy_into(array, reinterpret_cast<PyObject*>(read));
    return as_array(array);
  }
  if (py::hasattr(object, kCallHook)) throw Deferred(py::handle(object).attr(kCallHook));
  if (!py::hasattr(object, "__dlpack__")) refuse_type(call_, param, object);
  if (!foreign_ && is_input) foreign_ = object;
  return as_array(
      hold(import_dlpack(object, concat(call_.op.name, ": ", call_.name_of(param, item)))));
}

}  // namespace oarlock::binding
