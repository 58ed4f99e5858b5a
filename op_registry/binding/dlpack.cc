#include "binding/dlpack.h"

#include <cstdlib>

#include "binding/dlpack_abi.h"

namespace oarlock::binding {
namespace {

using namespace dlpack;

// A type of tensor, with the fields of its foreign.Exchange.
struct Exchange {
  PyTypeObject* type;
  const ExchangeApi* api;  // or null
  PyObject *flag, *wanted, *veto, *complex_veto, *dtype, *byte_dtypes;
};

Exchange exchange_of(PyTypeObject* type) {
  constexpr size_t kMostTypes = 64;
  static std::vector<Exchange>& known = *new std::vector<Exchange>;
  for (const Exchange& each : known) {
    if (each.type == type) return each;
  }
  Exchange found{};
  found.type = type;
  if (known.size() == kMostTypes) return found;
  const py::handle object(reinterpret_cast<PyObject*>(type));
  if (py::object answer = helper("foreign", "exchange")(object); !answer.is_none()) {
    const auto item = [tuple = answer.release().ptr()](int i) { return PyTuple_GetItem(tuple, i); };
    auto* api =
        static_cast<const ExchangeApi*>(PyCapsule_GetPointer(item(0), "dlpack_exchange_api"));
    PyErr_Clear();
    while (api && api->major != 1) api = api->older;
    found = {type, api, item(1), item(2), item(3), item(4), item(5), item(6)};
  }
  object.inc_ref();
  return known.emplace_back(found);
}

bool is_exactly(PyObject* result, PyObject* expected) {
  Py_XDECREF(result);
  return result == expected;
}

bool is_false(PyObject* method, PyObject* tensor) {
  return method == Py_None || is_exactly(PyObject_CallOneArg(method, tensor), Py_False);
}

bool has_value(PyObject* property, PyObject* tensor, PyObject* value) {
  return is_exactly(Py_TYPE(property)->tp_descr_get(property, tensor, nullptr), value);
}

bool passes_guards(const Exchange& exchange, PyObject* tensor) {
  return (exchange.flag == Py_None || has_value(exchange.flag, tensor, exchange.wanted)) &&
         is_false(exchange.veto, tensor);
}

// The guards that only tensors exported as some dtypes pay for.
bool passes_guards_of(oarlock_dtype dtype, const Exchange& exchange, PyObject* tensor) {
  bool passes = true;
  if (dtype.code == OARLOCK_CODE_COMPLEX) {
    passes = is_false(exchange.complex_veto, tensor);
  } else if (dtype.bits == 8 && dtype.code <= OARLOCK_CODE_UINT && exchange.dtype != Py_None) {
    passes = has_value(exchange.dtype, tensor, PyTuple_GET_ITEM(exchange.byte_dtypes, dtype.code));
  }
  if (!passes) PyErr_Clear();
  return passes;
}

bool is_on_card(const DLTensor& tensor) {
  return tensor.device_type == OARLOCK_DEVICE_CUDA || tensor.device_type == kManaged;
}

bool has_memory(const DLTensor& tensor) {
  return tensor.data || std::count(tensor.shape, tensor.shape + tensor.rank, 0);
}

bool is_reachable(const DLTensor& tensor) {
  return tensor.device_type == OARLOCK_DEVICE_CPU || tensor.device_type == kPinnedHost ||
         is_on_card(tensor);
}

template <class Managed>
py::object owner_of(Managed* managed) {
  return checked(PyCapsule_New(managed, nullptr, [](PyObject* capsule) {
    Managed* self = static_cast<Managed*>(PyCapsule_GetPointer(capsule, nullptr));
    if (self->deleter) self->deleter(self);
  }));
}

Loan loan_of(const DLTensor& tensor, DType dtype, bool writable, py::handle lender,
             py::object owner) {
  npy_intp stride_bytes[OARLOCK_MAX_RANK];
  for (int axis = 0; tensor.strides && axis < tensor.rank; ++axis) {
    stride_bytes[axis] = tensor.strides[axis] * itemsize(dtype);
  }
  Loan loan;
  char* data = static_cast<char*>(tensor.data) + tensor.offset_bytes;
  if (is_on_card(tensor)) {
    loan.card = tensor.device_id;
    owner = py::make_tuple(lender, owner);
    // An empty tensor may have a null address, for which numpy would allocate.
    if (!data) data = reinterpret_cast<char*>(uintptr_t{256});
  }
  loan.array = view_of(data, dtype, {tensor.shape, tensor.rank},
                       tensor.strides ? stride_bytes : nullptr, writable, owner);
  return loan;
}

template <class Managed>
Managed* peek(py::handle capsule) {
  if (!PyCapsule_IsValid(capsule.ptr(), Managed::kFresh)) return nullptr;
  return static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), Managed::kFresh));
}

template <class Managed>
Loan consume(py::handle capsule, Managed* managed, bool writable, py::handle lender,
             const std::string& label) {
  const DLTensor& tensor = managed->tensor;
  const DType dtype = find_dtype(tensor.dtype);
  if (!is_reachable(tensor)) {
    fail(Fault::kValue, label, " is on DLPack device type ", tensor.device_type,
         ", expected the CPU or a CUDA device");
  }
  if (dtype == DType::kAny) {
    const auto [code, bits, lanes] = tensor.dtype;
    fail(Fault::kType, label, " has a dtype that no op takes: ",
         helper("dtypes", "dlpack_name")(code, bits, lanes).template cast<std::string>());
  }
  if (tensor.rank > OARLOCK_MAX_RANK) {
    fail(Fault::kValue, label, " has ", tensor.rank, " dims, expected at most ", OARLOCK_MAX_RANK);
  }
  if (!has_memory(tensor))
    fail(Fault::kType, label, " cannot be passed by DLPack: it has no memory");
  py::object owner = owner_of(managed);
  PyCapsule_SetName(capsule.ptr(), Managed::kUsed);
  return loan_of(tensor, dtype, writable, lender, std::move(owner));
}

// A dense tensor that keeps `owner` alive. Its dims and strides follow it in one block.
template <class Managed>
Managed* lend(void* data, DType dtype, Dims dims, std::optional<int> card, py::handle owner) {
  void* block = std::malloc(sizeof(Managed) + 2 * dims.count * sizeof(int64_t));
  if (!block) throw std::bad_alloc();
  Managed* managed = new (block) Managed{};
  int64_t* shape = reinterpret_cast<int64_t*>(managed + 1);
  int64_t* strides = shape + dims.count;
  for (int64_t axis = dims.count - 1, stride = 1; axis >= 0; --axis) {
    shape[axis] = dims[axis];
    strides[axis] = stride;
    stride *= std::max<int64_t>(dims[axis], 1);
  }
  const int32_t device_type = card ? OARLOCK_DEVICE_CUDA : OARLOCK_DEVICE_CPU;
  const int32_t rank = static_cast<int32_t>(dims.count);
  managed->tensor = {data, device_type, card.value_or(0), rank, info(dtype).abi, shape, strides, 0};
  if constexpr (std::is_same_v<Managed, Versioned>) managed->major = 1;
  managed->manager = owner.inc_ref().ptr();
  // Any thread may call this, at any time.
  managed->deleter = [](Managed* self) {
    if (can_take_gil()) {
      const WithGil gil;
      Py_DECREF(static_cast<PyObject*>(self->manager));
    }
    std::free(self);
  };
  return managed;
}

template <class Managed>
py::object capsule_of(Managed* managed) {
  return checked(PyCapsule_New(managed, Managed::kFresh, [](PyObject* capsule) {
    if (Managed* unused = peek<Managed>(capsule)) unused->deleter(unused);
  }));
}

// `model` is a host array with the shape and dtype of the memory.
py::object export_device_memory(uintptr_t address, py::handle model, int card, py::handle owner,
                                bool versioned) {
  Arena arena;
  void* data = reinterpret_cast<void*>(address);
  const DType dtype = dtype_of(as_array(model.ptr()));
  const Dims dims = dims_of(as_array(model.ptr()), arena);
  return versioned ? capsule_of(lend<Versioned>(data, dtype, dims, card, owner))
                   : capsule_of(lend<Unversioned>(data, dtype, dims, card, owner));
}

// Marks a capsule of integers, which numpy can export, as one of another dtype of their size.
py::object relabel_capsule(py::object capsule, const std::string& name) {
  Versioned* versioned = peek<Versioned>(capsule);
  Unversioned* unversioned = peek<Unversioned>(capsule);
  DLTensor* tensor = versioned ? &versioned->tensor : unversioned ? &unversioned->tensor : nullptr;
  const DType dtype = find_dtype(name);
  if (!tensor || dtype == DType::kAny || tensor->dtype.bits != info(dtype).abi.bits) {
    fail(Fault::kType, "expected a DLPack capsule whose elements have the size of ", name);
  }
  tensor->dtype = info(dtype).abi;
  return capsule;
}

py::tuple describe_device_tensor(py::handle tensor, const std::string& label) {
  const Loan loan = borrow(tensor, label, nullptr);
  if (!loan.card) fail(Fault::kValue, label, " is on the CPU, expected a CUDA device");
  PyArrayObject* array = as_array(loan.array.ptr());
  return py::make_tuple(reinterpret_cast<uintptr_t>(PyArray_DATA(array)), loan.array.attr("shape"),
                        loan.array.attr("dtype"), *loan.card, loan.array.attr("base"),
                        is_dense(array),
                        reinterpret_cast<uintptr_t>(loan.stream.value_or(nullptr)));
}

}  // namespace

Loan borrow_quickly(PyObject* object) {
  const Exchange exchange = exchange_of(Py_TYPE(object));
  if (!exchange.api) return {};
  Versioned* managed = nullptr;
  if (!passes_guards(exchange, object) || exchange.api->from_object(object, &managed)) {
    PyErr_Clear();
    return {};
  }
  py::object owner = owner_of(managed);
  const DLTensor& tensor = managed->tensor;
  const DType dtype = find_dtype(tensor.dtype);
  if (!is_reachable(tensor) || dtype == DType::kAny || tensor.rank > OARLOCK_MAX_RANK ||
      !has_memory(tensor) || !passes_guards_of(tensor.dtype, exchange, object)) {
    return {};
  }
  void* stream = nullptr;
  if (is_on_card(tensor) &&
      exchange.api->current_stream(OARLOCK_DEVICE_CUDA, tensor.device_id, &stream)) {
    throw py::error_already_set();
  }
  Loan loan = loan_of(tensor, dtype, managed->is_writable(), object, owner);
  loan.stream = stream;
  return loan;
}

const void* glimpse(PyObject* object, const Tensor& expected) {
  const Exchange exchange = exchange_of(Py_TYPE(object));
  if (!exchange.api || !exchange.api->describe_object) return nullptr;
  DLTensor tensor;
  if (!passes_guards(exchange, object) || exchange.api->describe_object(object, &tensor)) {
    PyErr_Clear();
    return nullptr;
  }
  if (tensor.device_type != OARLOCK_DEVICE_CPU || !tensor.data || tensor.rank != expected.rank ||
      find_dtype(tensor.dtype) != expected.type ||
      !passes_guards_of(tensor.dtype, exchange, object)) {
    return nullptr;
  }
  for (int64_t axis = tensor.rank - 1, stride = 1; axis >= 0; stride *= tensor.shape[axis--]) {
    if (tensor.shape[axis] != expected.shape[axis]) return nullptr;
    if (tensor.strides && tensor.shape[axis] > 1 && tensor.strides[axis] != stride) return nullptr;
  }
  const char* data = static_cast<const char*>(tensor.data) + tensor.offset_bytes;
  return reinterpret_cast<uintptr_t>(data) & (itemsize(expected.type) - 1) ? nullptr : data;
}

Loan borrow(py::handle tensor, const std::string& label, void* stream) {
  const py::tuple exported =
      helper("foreign", "export")(tensor, label, reinterpret_cast<uintptr_t>(stream));
  const py::object capsule = exported[0];
  const bool writable = exported[1].cast<bool>();
  Loan loan;
  if (Versioned* managed = peek<Versioned>(capsule); managed && managed->major == 1) {
    loan = consume(capsule, managed, writable && managed->is_writable(), tensor, label);
  } else if (Unversioned* managed = peek<Unversioned>(capsule)) {
    loan = consume(capsule, managed, writable, tensor, label);
  } else {
    fail(Fault::kType, label, ".__dlpack__() returned no capsule of DLPack 0.x or 1.x");
  }
  if (!exported[2].is_none()) loan.stream = reinterpret_cast<void*>(exported[2].cast<uintptr_t>());
  return loan;
}

py::handle lender_of(void* array) { return PyTuple_GET_ITEM(PyArray_BASE(as_array(array)), 0); }

py::object import_dlpack(py::handle tensor, const std::string& label) {
  Loan loan = borrow(tensor, label, nullptr);
  if (loan.card) fail(Fault::kValue, label, " is on cuda:", *loan.card, ", expected the CPU");
  return std::move(loan.array);
}

py::object convert(py::object object, PyObject* model) {
  PyArrayObject* array = as_array(object.ptr());
  const ExchangeApi* api = exchange_of(Py_TYPE(model)).api;
  if (!api || !is_dense(array) || !PyArray_ISWRITEABLE(array)) {
    return helper("foreign", "convert")(object, py::handle(model));
  }
  int64_t dims[OARLOCK_MAX_RANK];
  std::copy_n(PyArray_DIMS(array), PyArray_NDIM(array), dims);
  void* result = nullptr;
  api->to_object(lend<Versioned>(PyArray_DATA(array), dtype_of(array), {dims, PyArray_NDIM(array)},
                                 std::nullopt, object),
                 &result);
  return checked(result);
}

void bind_dlpack(py::module_& module) {
  module.def("relabel_capsule", relabel_capsule);
  module.def("export_device_memory", export_device_memory);
  module.def("describe_device_tensor", describe_device_tensor);
}

}  // namespace oarlock::binding
