// Schemas and variants as the dataclasses of `oarlock.op_registry.schema`.
#pragma once

#include "binding/python.h"

namespace oarlock::binding {

py::object describe(const Schema& schema);
py::object describe(const Variant& variant, const Schema& schema);

}  // namespace oarlock::binding
