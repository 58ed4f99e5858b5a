// Runs a library's functions, as their host.
#pragma once

#include <exception>

#include "core/dispatch.h"
#include "core/services.h"

namespace oarlock::core {

// Prepares, runs the chosen kernel, and checks that it set its bounded outputs. A call with
// nothing to write runs nothing. Throws Fault::kKernel or Fault::kMemory.
void invoke(const Choice& choice, const Call& call, Services& services);

// What a shape function refuses is a bad argument: Fault::kValue.
void invoke_shape_function(const Definition& op, void* const* slots);

// For the functions that the host itself defines: the one that is running, and a way for it to fail
// its call with an exception of the host's own.
const Function& running_function(const oarlock_context* context);
void fail_with(const oarlock_context* context, std::exception_ptr exception);

}  // namespace oarlock::core
