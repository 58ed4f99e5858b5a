// Runs a library's functions, as their host.
//
// Each tensor that these are given is dense, or else fits() its parameter. They themselves copy a
// dense one that lacks a declared alignment.
#pragma once

#include <exception>

#include "core/dispatch.h"
#include "core/services.h"

namespace oarlock::core {

// Prepares, runs the chosen kernel, and checks that it set its bounded outputs. A call with
// nothing to write runs nothing. Throws Fault::kKernel or Fault::kMemory.
void invoke(const Choice& choice, const Call& call, Services& services);

// The parts of invoke(), for a caller that plans ahead and keeps what was prepared.
struct Prepared {
  std::shared_ptr<void> data;
  int64_t bytes = 0;
};
bool has_work(const Call& call);
// The choice has a prepare function, and only the slots that it takes are read. On a card, this
// waits for the stream, so that any other may use the result.
Prepared prepare(const Definition& op, const Choice& choice, void* const* slots);
// Runs the kernel, after its prepare function unless `kept` is what that gave before. On a
// card, it only queues the work.
void launch(const Definition& op, const Choice& choice, void* const* slots, const Prepared* kept,
            Services& services);

// What a shape function refuses is a bad argument: Fault::kValue.
void invoke_shape_function(const Definition& op, void* const* slots);

// For the functions that the host itself defines: the one that is running, and a way for it to fail
// its call with an exception of the host's own.
const Function& running_function(const oarlock_context* context);
void fail_with(const oarlock_context* context, std::exception_ptr exception);

}  // namespace oarlock::core
