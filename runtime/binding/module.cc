// `oarlock.runtime._executor`: the executor, on the core that `op_registry`'s module lends it.
#define OARLOCK_IMPORTS_NUMPY
#include <pybind11/stl.h>

#include "binding/bridge.h"
#include "binding/unwinding.h"
#include "runtime/core/executor.h"

namespace oarlock::runtime {
namespace {

namespace py = pybind11;
using binding::as_array;
using binding::checked;

using Shape = std::vector<int64_t>;

const binding::Bridge* bridge = nullptr;

// Keeps the arrays whose data the executor borrows.
struct Model {
  py::list weights;
  std::unique_ptr<Executor> executor;
};

template <class Work>
void without_gil(const Work& work) {
  binding::without_gil(work, bridge->release_gil, bridge->take_gil);
}

DType to_dtype(py::handle name) {
  return name.is_none() ? DType::kAny : find_dtype(name.cast<std::string>());
}

// Nothing unless its elements are in this CPU's byte order, and a whole number of them apart.
std::optional<Array> with_strides(PyArrayObject* array, DType dtype) {
  if (!PyArray_ISNOTSWAPPED(array)) return std::nullopt;
  Array described{dtype, {}, PyArray_DATA(array)};
  for (int axis = 0; axis < PyArray_NDIM(array); ++axis) {
    if (PyArray_STRIDE(array, axis) % itemsize(dtype)) return std::nullopt;
    described.shape.push_back(PyArray_DIM(array, axis));
    described.strides.push_back(PyArray_STRIDE(array, axis) / itemsize(dtype));
  }
  return described;
}

// Replaces `object` with a numpy array that has the data. That is a copy only if it isn't dense,
// and `takes_strided` refuses it.
template <class Takes>
Array to_array(py::object& object, const char* role, const std::string& name, DType expected,
               const Takes& takes_strided) {
  if (PyArray_IsScalar(object.ptr(), Generic)) {
    object = checked(PyArray_FromScalar(object.ptr(), nullptr));
  } else if (!PyArray_Check(object.ptr())) {
    if (!py::hasattr(object, "__dlpack__")) {
      fail(Fault::kType, role, name, " is of type ", Py_TYPE(object.ptr())->tp_name,
           ", expected a numpy array or a DLPack tensor");
    }
    object = bridge->import_dlpack(object, role + name);
  }
  PyArrayObject* array = as_array(object.ptr());
  const DType dtype = bridge->dtype_of(array);
  if (dtype == DType::kAny) {
    fail(Fault::kType, role, name, " has dtype ", std::string(py::str(object.attr("dtype"))),
         expected == DType::kAny ? ", which no op takes"
                                 : concat(", expected ", info(expected).numpy_name));
  }
  if (!binding::is_dense(array)) {
    if (auto view = with_strides(array, dtype); view && takes_strided(*view)) return *view;
    PyArray_Descr* descr = bridge->descr_of(dtype);
    Py_INCREF(descr);
    object = checked(PyArray_FromArray(array, descr, NPY_ARRAY_CARRAY_RO | NPY_ARRAY_ENSURECOPY));
    array = as_array(object.ptr());
  }
  const npy_intp* dims = PyArray_DIMS(array);
  return {dtype, {dims, dims + PyArray_NDIM(array)}, PyArray_DATA(array)};
}

Constant to_constant(const Param& param, py::handle value) {
  if (value.is_none()) return {};
  if (param.kind == Kind::kStr) return value.cast<std::string>();
  if (param.kind == Kind::kDType) return to_dtype(value);
  if (param.kind == Kind::kFloat) {
    return param.is_list ? Constant(value.cast<std::vector<double>>()) : value.cast<double>();
  }
  const bool is_list = param.is_list || param.kind == Kind::kShape;
  return is_list ? Constant(value.cast<Shape>()) : value.cast<int64_t>();
}

// Parameters go by their indices.
Node to_node(py::handle op, const std::string& name, const py::dict& values,
             const py::dict& attributes) {
  Node node{op.cast<const binding::Handle&>().op, name, {}};
  const std::vector<Param>& params = node.schema().params;
  node.arguments.resize(params.size());
  for (const auto& [param, numbers] : values) {
    node.arguments.at(param.cast<size_t>()).values = numbers.cast<std::vector<int>>();
  }
  for (const auto& [param, value] : attributes) {
    const size_t index = param.cast<size_t>();
    node.arguments.at(index).attribute = to_constant(params[index], value);
  }
  return node;
}

template <class... Fields>
using Rows = std::vector<std::tuple<Fields...>>;

Model make_model(
    int value_count,
    const Rows<std::string, int, py::object, std::optional<Shape>, std::string>& inputs,
    const std::vector<int>& outputs, const Rows<py::object, std::string, py::dict, py::dict>& nodes,
    const Rows<std::string, int, py::object, bool>& weights, int threads, const std::string& target,
    int card) {
  Model model;
  Graph graph{value_count, {}, outputs, {}, {}};
  for (const auto& [name, value, dtype, shape, shape_text] : inputs) {
    graph.inputs.push_back({name, value, to_dtype(dtype), shape, shape_text});
  }
  for (const auto& node : nodes) graph.nodes.push_back(std::apply(to_node, node));
  for (const auto& [name, value, given, is_mapped] : weights) {
    py::object dense = given;
    Array array = to_array(dense, "the constant ", name, DType::kAny, [](auto&) { return false; });
    graph.weights.push_back({value, std::move(array), is_mapped && dense.is(given)});
    model.weights.append(dense);
  }
  without_gil([&] {
    model.executor = std::make_unique<Executor>(bridge->engine, std::move(graph), threads,
                                                Device{kind_of_target(target), card});
  });
  return model;
}

py::tuple shape_of(const Array& array) { return py::tuple(py::cast(array.shape)); }

// An array, or on the device (dtype, shape, address, owner).
py::object to_python(Result& result) {
  if (result.array.side == kDevice) {
    const py::capsule owner(new DeviceBuffer(std::move(result.device_buffer)),
                            [](void* buffer) { delete static_cast<DeviceBuffer*>(buffer); });
    return py::make_tuple(info(result.array.dtype).name, shape_of(result.array),
                          reinterpret_cast<uintptr_t>(result.array.data), owner);
  }
  const py::capsule owner(result.buffer.get(), [](void* data) { Free()(data); });
  void* data = result.buffer.release();
  return bridge->view_of(data, result.array.dtype, dims_of(result.array.shape), nullptr, true,
                         owner);
}

// For each, (dtype, shape) or None.
py::list to_python(const std::vector<Array>& arrays) {
  py::list items;
  for (const Array& array : arrays) {
    items.append(array.dtype == DType::kAny
                     ? py::object(py::none())
                     : py::object(py::make_tuple(info(array.dtype).name, shape_of(array))));
  }
  return items;
}

py::tuple to_python(const Event& event) {
  const auto nanoseconds = [](Clock::time_point time) {
    return std::chrono::nanoseconds(time.time_since_epoch()).count();
  };
  return py::make_tuple(event.node, event.variant->label(), nanoseconds(event.start),
                        nanoseconds(event.end), to_python(event.outputs));
}

// By a feed's index: its dtype, shape and address on the device.
using Resident = std::map<size_t, std::tuple<py::object, Shape, uintptr_t>>;

// With `resident`, which are ready on the device's default stream, the results stay there.
py::list run(Model& model, const py::list& feeds, std::optional<double> timeout,
             const py::object& profile, const std::optional<Resident>& resident) {
  const std::vector<Input>& inputs = model.executor->graph().inputs;
  std::vector<py::object> held;
  std::vector<Array> arrays;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (resident && resident->count(i)) {
      const auto& [dtype, shape, address] = resident->at(i);
      arrays.push_back({to_dtype(dtype), shape, reinterpret_cast<void*>(address), kDevice});
    } else {
      py::object& feed = held.emplace_back(feeds[i]);
      const auto takes = [&](const Array& view) { return model.executor->takes_strided(i, view); };
      arrays.push_back(to_array(feed, "the input ", inputs[i].name, inputs[i].dtype, takes));
    }
  }
  std::vector<Event> events;
  RunOptions options;
  if (resident) options.stream = nullptr;
  if (!profile.is_none()) options.events = &events;
  if (timeout) options.deadline = deadline_after(Clock::now(), *timeout);
  std::vector<Result> results;
  without_gil([&] { results = model.executor->run(arrays, options); });
  for (const Event& event : events) py::list(profile).append(to_python(event));
  py::list outputs;
  for (Result& result : results) outputs.append(to_python(result));
  return outputs;
}

py::list describe(Model& model, const Rows<py::object, Shape>& feeds) {
  std::vector<Array> arrays, values;
  for (const auto& [dtype, shape] : feeds) arrays.push_back({to_dtype(dtype), shape, nullptr});
  without_gil([&] { values = model.executor->describe(arrays); });
  return to_python(values);
}

void translate(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Timeout& timeout) {
    PyErr_SetString(PyExc_TimeoutError, timeout.what());
  } catch (const Error& error) {
    bridge->set_python_error(error);
  }
}

}  // namespace
}  // namespace oarlock::runtime

PYBIND11_MODULE(_executor, module) {
  using namespace oarlock::runtime;
  if (PyArray_ImportNumPyAPI() < 0) throw py::error_already_set();
  const py::object capsule = py::module_::import("oarlock.op_registry._native").attr("bridge");
  bridge = static_cast<const oarlock::binding::Bridge*>(
      PyCapsule_GetPointer(capsule.ptr(), oarlock::binding::kBridgeName));
  if (!bridge) throw py::error_already_set();
  py::register_local_exception_translator(translate);
  py::class_<Model>(module, "Executor")
      .def(py::init(&make_model))
      .def("run", run, py::arg(), py::arg(), py::arg(), py::arg() = py::none())
      .def("describe", describe)
      .def("cached_plans", [](Model& model) { return model.executor->cached_plans(); })
      .def("device_copies", [](Model& model) { return model.executor->device_copies(); });
}
