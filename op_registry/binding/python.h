// What every file of the binding shares.
#pragma once

#include <pybind11/pybind11.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL oarlock_numpy_api
#ifndef OARLOCK_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include "binding/gil.h"
#include "core/dispatch.h"

namespace oarlock::binding {

namespace py = pybind11;
using namespace core;

// What Python knows as `_native.Op`: an op, with what `using` has fixed.
struct Handle {
  explicit Handle(Op op, Pin pin = {});

  Op op;
  Pin pin;
  std::optional<int> card;           // where arrays in host memory count as being; for the tuner
  std::vector<py::object> names;     // of the inputs, interned
  std::vector<int> returned, saved;  // the outputs, as a plain call divides them
};

// Takes a new reference from the C API, or throws the error that it set.
inline py::object checked(void* object) {
  if (!object) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(static_cast<PyObject*>(object));
}

// A function of a module of this package.
inline py::object helper(const char* module, const char* name) {
  return py::module_::import(concat("oarlock.op_registry.", module).c_str()).attr(name);
}

// A value whose destructor needs the GIL, for the core to hold and drop on any thread.
template <class T>
std::shared_ptr<T> shared_with_core(T value) {
  return {new T(std::move(value)), [](T* held) {
            if (!can_take_gil()) return;
            const WithGil gil;
            delete held;
          }};
}

void set_python_error(const Error& error);

// Reads the tuning file again if it has changed, and warns once if it cannot be followed.
void follow_tuning_file();

// Each adds its part to the module.
void bind_caller(py::module_& module);
void bind_cuda(py::module_& module);
void bind_dlpack(py::module_& module);
void bind_libraries(py::module_& module);
void bind_ops(py::module_& module);
void bind_probe(py::module_& module);
void bind_python_ops(py::module_& module);
void bind_tuning(py::module_& module);

}  // namespace oarlock::binding
