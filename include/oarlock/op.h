// Everything that a CPU op needs: views of its arguments, the host's services, and the macros that
// declare it. This header sets every op's build time, so it keeps the standard library out.
#pragma once

#include <oarlock/detail/arguments.h>
#include <oarlock/detail/records.h>
#include <oarlock/detail/services.h>

#include <cstdint>

// Declares an op by its schema. Each function is its `default` variant for one set of dtypes.
#define OL_OP(op, schema, ...) OARLOCK_FUNCTIONS(OP, #op, nullptr, schema, __VA_ARGS__)

// Declares the op `<op>_grad`. The string picks its inputs and names the gradients that it yields.
#define OL_GRAD(op, picks, ...) OARLOCK_FUNCTIONS(GRAD, #op, nullptr, picks, __VA_ARGS__)

// Adds an implementation, which `using` and the tuner may choose.
#define OL_VARIANT(op, name, ...) OARLOCK_FUNCTIONS(VARIANT, #op, #name, nullptr, __VA_ARGS__)

// Adds an implementation that applies only where the condition holds, and is preferred there.
#define OL_VARIANT_IF(op, name, condition, ...) \
  OARLOCK_FUNCTIONS(VARIANT, #op, #name, condition, __VA_ARGS__)

// Declares an integer that kernels read with ol::knob("name"). The first value is the default.
#define OL_KNOB(op, name, ...) OARLOCK_KNOB(#op, nullptr, #name, __VA_ARGS__)

// The same for one variant. It hides a knob of the op that has its name.
#define OL_VARIANT_KNOB(op, variant, name, ...) OARLOCK_KNOB(#op, #variant, #name, __VA_ARGS__)

// Runs a function of the picked arguments before the variant's kernel, to fill ol::prepared<T>().
#define OL_PREPARE(op, variant, picks, ...) \
  OARLOCK_FUNCTIONS(PREPARE, #op, #variant, picks, __VA_ARGS__)

// Names the function that gives the shapes of the op's `T[?]` outputs.
#define OL_SHAPE(op, ...) OARLOCK_FUNCTIONS(SHAPE, #op, nullptr, nullptr, __VA_ARGS__)

// Fails the call unless the condition holds. The message joins strings, numbers and shapes.
#define OL_CHECK(condition, ...)                                               \
  do {                                                                         \
    if (__builtin_expect(!(condition), 0)) oarlock::detail::fail(__VA_ARGS__); \
  } while (false)
