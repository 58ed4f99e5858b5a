// Attributes and shapes, between Python's objects and the ABI's form.
#pragma once

#include "binding/python.h"

namespace oarlock::binding {

// Sets a parameter that isn't a tensor. A string is borrowed from `object`.
void set_attribute(Call& call, size_t param, PyObject* object);

// A list or tuple of ints, in the call's arena.
Dims to_integers(Call& call, size_t param, PyObject* object);

// The reverse of set_attribute.
py::object attribute_to_python(const Param& param, const void* slot);

[[noreturn]] void refuse_type(const Call& call, size_t param, py::handle object);

}  // namespace oarlock::binding
