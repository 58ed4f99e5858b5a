// Comes before a built-in family whose gradients the model doesn't call. Kernels are templates, so
// what no record names is never compiled.
#pragma once

#include <oarlock/op.h>

#define OL_INFERENCE_ONLY
#undef OL_GRAD
#define OL_GRAD(...) static_assert(true)
