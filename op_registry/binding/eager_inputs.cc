// The first half of an eager call: matching and converting its arguments.
#include "binding/attributes.h"
#include "binding/eager.h"
#include "binding/views.h"

namespace oarlock::binding {
namespace {

// Whether its inputs need no arrays: nothing can overlap them, and no result is a view of one.
bool only_reads(const Definition& op) {
  const std::vector<Param>& params = op.schema.params;
  return !op.is_view() &&
         std::none_of(params.begin(), params.end(), [](const Param& param) { return param.mut; });
}

}  // namespace

EagerCall::EagerCall(const Handle& handle)
    : handle_(handle),
      call_(handle.op.definition()),
      given_(call_.arena.filled<PyObject*>(call_.schema.input_count, nullptr)) {}

EagerCall::EagerCall(const Handle& handle, const py::dict& kwargs, const py::tuple& args)
    : EagerCall(handle) {
  pass(PySequence_Fast_ITEMS(args.ptr()), args.size());
  for (const auto& [name, value] : kwargs) pass(name.ptr(), value.ptr());
  infer();
}

EagerCall::~EagerCall() {
  let_go();
  for (size_t i = 0; attributes_ && i < call_.schema.input_count; ++i) Py_XDECREF(attributes_[i]);
}

void EagerCall::let_go() {
  for (; held_; held_ = held_->next) Py_DECREF(held_->object);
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
  follow_pin();
  call_.infer();
  if (out_) direct_out();
}

// Attributes are told apart by their addresses, so each must be immutable, and is kept alive.
bool EagerCall::remember_attributes() {
  for (size_t i = 0; i < call_.schema.input_count; ++i) {
    const Param& param = call_.schema.params[i];
    PyObject* given = given_[i];
    const bool is_tensor = param.kind == Kind::kTensor && call_.slots[i];
    const bool immutable = !given || given == Py_None || PyBool_Check(given) ||
                           PyLong_CheckExact(given) || PyFloat_CheckExact(given) ||
                           PyUnicode_CheckExact(given);
    if (is_tensor ? param.is_list || param.host : !immutable) return false;
  }
  attributes_ = call_.arena.array<PyObject*>(call_.schema.input_count);
  for (size_t i = 0; i < call_.schema.input_count; ++i) {
    const bool is_tensor = call_.schema.params[i].kind == Kind::kTensor && call_.slots[i];
    attributes_[i] = is_tensor ? nullptr : Py_XNewRef(given_[i]);
  }
  first_call_end_ = call_.arena.mark();
  return true;
}

bool EagerCall::recycle() {
  if (on_card() || (!attributes_ && !remember_attributes())) return false;
  let_go();
  call_.arena.rewind(first_call_end_);
  std::fill_n(given_, call_.schema.input_count, nullptr);
  out_ = foreign_ = nullptr;
  destinations_ = nullptr;
  return true;
}

bool EagerCall::infer_again() {
  for (size_t i = 0; i < call_.schema.input_count; ++i) {
    const Param& param = call_.schema.params[i];
    PyObject* given = given_[i];
    if (param.kind != Kind::kTensor || !call_.slots[i]) {
      if (given != attributes_[i]) return false;
      continue;
    }
    if (!given) return false;
    PyArrayObject* array = as_array(given);
    Tensor* tensor = static_cast<Tensor*>(call_.slots[i]);
    if (!PyArray_Check(given)) {
      if (!foreign_) foreign_ = given;
      if (const void* data = !out_ && only_reads(call_.op) ? glimpse(given, *tensor) : nullptr) {
        tensor->owner = nullptr;
        tensor->strides = nullptr;
        tensor->data = const_cast<void*>(data);
        continue;
      }
      Loan loan = borrow_quickly(given);
      if (!loan.array || loan.card) return false;
      array = as_array(hold(std::move(loan.array)));
    }
    if (dtype_of(array) != tensor->type || PyArray_NDIM(array) != tensor->rank) return false;
    for (int axis = 0; axis < tensor->rank; ++axis) {
      if (PyArray_DIM(array, axis) != tensor->shape[axis]) return false;
    }
    point_at(param, *tensor, array, call_.arena);
    if (param.mut) add_destination(i, 0, tensor, given, array);
  }
  for (size_t i = call_.schema.input_count; i < call_.schema.params.size(); ++i) {
    for (Tensor* output : call_.tensors(i)) {
      output->owner = output->data = nullptr;
      output->length = -1;
    }
  }
  if (out_) direct_out();
  return true;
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
  point_at(declared, *tensor, array, call_.arena);
  if (declared.mut) add_destination(param, item, tensor, object, array);
  if (declared.host && !tensor->data)
    give_memory(param, *tensor, reinterpret_cast<PyObject*>(array));
  return tensor;
}

PyArrayObject* EagerCall::to_array(size_t param, int64_t item, PyObject* object) {
  Loan loan = PyArray_Check(object) ? Loan() : borrow_quickly(object);
  if (!loan.array) {
    if (PyArrayObject* array = to_host_array(param, object)) {
      note_place(param, item, std::nullopt, object, nullptr);
      return array;
    }
    if (py::hasattr(object, kCallHook)) throw Deferred(py::handle(object).attr(kCallHook));
    if (!py::hasattr(object, "__dlpack__")) refuse_type(call_, param, object);
    loan = borrow(object, concat(call_.op.name, ": ", call_.name_of(param, item)),
                  call_.device.stream);
  }
  if (!foreign_ && param < call_.schema.input_count) foreign_ = object;
  note_place(param, item, loan.card, object, loan.stream.value_or(nullptr));
  return accept(std::move(loan));
}

// Null for what is neither numpy's nor Python's.
PyArrayObject* EagerCall::to_host_array(size_t param, PyObject* object) {
  if (PyArray_Check(object)) return as_array(object);
  const Param& declared = call_.schema.params[param];
  const bool is_written = declared.mut || param >= call_.schema.input_count;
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
  return nullptr;
}

}  // namespace oarlock::binding
