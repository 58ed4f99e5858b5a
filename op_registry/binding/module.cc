// `oarlock.op_registry._native`: libraries, the registry, the machine, and errors.
#define OARLOCK_IMPORTS_NUMPY
#include <pybind11/stl.h>

#include "binding/arrays.h"
#include "binding/bridge.h"
#include "binding/buffers.h"
#include "binding/unwinding.h"
#include "core/cgroups.h"
#include "core/cpu.h"
#include "core/pool.h"

namespace oarlock::binding {
namespace {

py::object exception_type(Fault fault) {
  switch (fault) {
    case Fault::kType:
      return py::reinterpret_borrow<py::object>(PyExc_TypeError);
    case Fault::kValue:
      return py::reinterpret_borrow<py::object>(PyExc_ValueError);
    case Fault::kMemory:
      return py::reinterpret_borrow<py::object>(PyExc_MemoryError);
    case Fault::kSchema:
      return helper("errors", "SchemaError");
    case Fault::kLibrary:
      return helper("errors", "BuildError");
    default:
      return helper("errors", "KernelError");
  }
}

// Without the best target, which has a dot product of bytes, and which few libraries are built for.
std::vector<std::string> usual(std::vector<std::string> targets) {
  if (targets.size() > 1 && targets[0] == all_targets()[0]) targets.erase(targets.begin());
  return targets;
}

// The rows of <oarlock/dtypes.h>, with the fields of dtypes.Info.
py::list dtype_rows() {
  py::list rows;
  for (const DTypeInfo& x : kDTypes) {
    rows.append(py::make_tuple(x.name, x.kind, x.fraction_bits, x.numpy_name, x.extends_numpy(),
                               x.safetensors_name, x.onnx, x.xla, x.paddle));
  }
  return rows;
}

void bind_machine(py::module_& module) {
  module.attr("TARGETS") = usual(all_targets());
  module.def(
      "cpu_targets", [](bool dot) { return dot ? cpu_targets() : usual(cpu_targets()); },
      py::arg("dot") = false);
  module.def("cpu_features", cpu_features);
  module.def("cpu_model", cpu_model);
  module.def("usable_cpus", usable_cpus);
  module.def("cgroup_cpu_limit", cgroup_cpu_limit, py::arg("root"), py::arg("membership"),
             py::arg("mountinfo") = "");
  module.def("get_num_threads", num_threads, "The most threads that a call uses.");
  module.def("set_num_threads", set_num_threads, py::arg("threads"),
             "Sets the most threads that a call uses, for the whole process.");
}

}  // namespace

void set_python_error(const Error& error) {
  // A kernel's message may hold any bytes.
  const std::string_view text = error.what();
  const py::object message = checked(PyUnicode_DecodeUTF8(text.data(), text.size(), "replace"));
  PyErr_SetObject(exception_type(error.fault).ptr(), message.ptr());
}

}  // namespace oarlock::binding

PYBIND11_MODULE(_native, module) {
  using namespace oarlock::binding;
  if (PyArray_ImportNumPyAPI() < 0) throw py::error_already_set();
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      set_python_error(error);
    }
  });
  module.attr("ABI_VERSION") = OARLOCK_ABI_VERSION;
  module.attr("DTYPES") = dtype_rows();
  static const Bridge bridge{engine(),      dtype_of,         descr_of,    view_of,
                             import_dlpack, set_python_error, release_gil, take_gil};
  module.attr("bridge") = py::capsule(&bridge, kBridgeName);
  wait_for_kernels_at_exit();
  bind_ops(module);
  bind_libraries(module);
  bind_machine(module);
  bind_caller(module);
  bind_cuda(module);
  bind_dlpack(module);
  bind_probe(module);
  bind_python_ops(module);
  bind_tuning(module);
  bind_buffers(module);
  bind_xla(module);
}
