// Ops whose functions are Python's. The core calls them through the ABI, like any other.
#include <pybind11/stl.h>

#include "binding/attributes.h"
#include "binding/views.h"
#include "core/invoke.h"

namespace oarlock::binding {
namespace {

struct PythonFunction {
  py::object callable;
  Schema schema;
};

// No object owns a graph's memory, and Python may keep an array for ever, if only in a traceback.
// So it gets copies of such inputs, and these arrays in place of such outputs.
using StandIns = std::vector<std::pair<const Tensor*, py::object>>;

py::object to_python(const Param& param, void* slot, bool with_data, bool writable,
                     StandIns& stand_ins) {
  if (!slot || !param.shaped()) return attribute_to_python(param, slot);
  const auto convert = [&](const Tensor& tensor) -> py::object {
    if (!with_data || param.kind == Kind::kShape) return to_tuple(tensor.dims());
    if (tensor.owner) return view_of(tensor, writable, static_cast<PyObject*>(tensor.owner));
    const py::object array = new_fitting_array(param, tensor);
    if (writable) stand_ins.emplace_back(&tensor, array);
    if (!writable || param.mut) copy_into(array, view_of(tensor, /*writable=*/false, {}));
    PyArrayObject* copy = as_array(array.ptr());
    return view_of(PyArray_DATA(copy), tensor.type, tensor.dims(), PyArray_STRIDES(copy), writable,
                   array);
  };
  if (!param.is_list) return convert(*static_cast<Tensor*>(slot));
  const oarlock_list& list = *static_cast<oarlock_list*>(slot);
  py::list items;
  for (int64_t i = 0; i < list.count; ++i) {
    items.append(convert(*static_cast<Tensor* const*>(list.items)[i]));
  }
  return items;
}

// Calls `callable(arguments, outputs)`, two dicts. It returns the bounded outputs' lengths by name.
void run_kernel(const PythonFunction& function, const std::vector<int>& passed,
                void* const* slots) {
  py::dict arguments, outputs;
  StandIns stand_ins;
  for (size_t i = 0; i < passed.size(); ++i) {
    const Param& param = function.schema.params[passed[i]];
    const bool is_output = passed[i] >= static_cast<int>(function.schema.input_count);
    (is_output ? outputs : arguments)[py::str(param.name)] =
        to_python(param, slots[i], /*with_data=*/true, is_output || param.mut, stand_ins);
  }
  const py::dict lengths = function.callable(arguments, outputs);
  for (const auto& [tensor, array] : stand_ins) {
    copy_into(view_of(*tensor, /*writable=*/true, {}), array);
  }
  for (size_t i = 0; i < passed.size(); ++i) {
    const Param& param = function.schema.params[passed[i]];
    if (!param.bounded || !slots[i]) continue;
    static_cast<Tensor*>(slots[i])->length = lengths[py::str(param.name)].cast<int64_t>();
  }
}

// Calls `callable(arguments)`, which returns a list of shapes for each `T[?]` output.
void run_shape(const PythonFunction& function, const std::vector<int>&, void* const* slots) {
  py::dict arguments;
  StandIns none;
  for (size_t i = 0; i < function.schema.input_count; ++i) {
    const Param& param = function.schema.params[i];
    arguments[py::str(param.name)] =
        to_python(param, slots[i], param.host, /*writable=*/false, none);
  }
  void* const* next = slots + function.schema.input_count;
  for (const py::handle shapes : function.callable(arguments)) {
    auto* sink = static_cast<oarlock_shape_sink*>(*next++);
    for (const py::handle shape : shapes) {
      const auto dims = shape.cast<std::vector<int64_t>>();
      sink->add(sink, dims.data(), static_cast<int32_t>(dims.size()));
    }
  }
}

template <auto Run>
Function make_function(py::object callable, const Schema& schema, std::vector<int> passed) {
  const oarlock_invoke invoke = [](const oarlock_context* context, void* const* slots) {
    const Function& function = running_function(context);
    try {
      const WithGil gil;
      Run(*static_cast<PythonFunction*>(function.state.get()), function.passed, slots);
    } catch (const std::exception&) {
      fail_with(context, std::current_exception());
    }
  };
  return {invoke, std::move(passed), std::vector(schema.variables.size(), DType::kAny),
          shared_with_core(PythonFunction{std::move(callable), schema})};
}

constexpr const char* kTarget = "python";

void implement(Definition& op, py::object kernel) {
  Variant& variant = op.variants.emplace_back();
  variant.name = "default";
  variant.target = kTarget;
  variant.kernels.push_back(make_function<run_kernel>(std::move(kernel), op.schema, op.passed));
  op.dtypes = op.schema.allowed;
}

std::shared_ptr<Library> define_library(const std::string& name, const std::string& text,
                                        py::object kernel, py::object shape,
                                        const std::optional<std::string>& selection,
                                        py::object gradient) {
  const Schema schema = parse_schema(text);
  std::vector<Definition> ops = {define_op(schema.name, schema)};
  implement(ops[0], std::move(kernel));
  if (!shape.is_none())
    ops[0].shape = make_function<run_shape>(shape, schema, shape_params(schema));
  if (selection) {
    Definition derived = define_gradient(ops[0], *selection);
    implement(derived, std::move(gradient));
    ops.push_back(std::move(derived));
  }
  return std::make_shared<Library>(Library::Identity{name, concat(name, "/", schema.name), ""},
                                   std::vector<std::string>{kTarget},
                                   [ops](const std::string&) { return ops; });
}

}  // namespace

void bind_python_ops(py::module_& module) { module.def("define_library", define_library); }

}  // namespace oarlock::binding
