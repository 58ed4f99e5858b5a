// Holds a C++ function's parameters against the schema, and deduces its dtypes from them.
#pragma once

#include "core/definition.h"

namespace oarlock::core {

// A shape function takes ol::Shape where a kernel takes a tensor, unless that is `host`.
enum class Purpose { kKernel, kShape };

// `passed` lists the parameters that the function must take. Throws Fault::kSchema.
Function match_function(const oarlock_function& function, const Schema& schema,
                        const std::vector<int>& passed, Purpose purpose);

}  // namespace oarlock::core
