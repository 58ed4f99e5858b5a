// ol::Vec<T>: vector maths that is written once and runs at the width of each target.
//
//   ol::for_lanes<T>(n, [&](int64_t i, auto lanes) {
//     const auto v = ol::Vec<T>::load(x + i, lanes);
//     (v / (T(1) + ol::exp(-v))).store(y + i, lanes);
//   });
//
// docs/vectors.md is the reference. No standard header but <cstdint> is included, for build time.
#pragma once

#include "detail/vec_core.h"  // Vec, its operators, loads and stores; masks; for_lanes
#include "detail/vec_dot.h"   // widening_dot
#include "detail/vec_math.h"  // exp, log, tanh, erf, erfc
#include "detail/vec_ops.h"   // fma, select, min, max, rounding, casts, reductions, transpose
