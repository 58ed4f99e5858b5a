// What CPU kernels that serve many dtypes need.
#pragma once

#include <oarlock/vec.h>

#include "numbers.h"

// Lists of a kernel template's instances, for OL_OP.
#define FLOATS(kernel) kernel<float>, kernel<double>
#define SIGNED_NUMBERS(kernel) \
  FLOATS(kernel), kernel<int8_t>, kernel<int16_t>, kernel<int32_t>, kernel<int64_t>
#define NUMBERS(kernel) SIGNED_NUMBERS(kernel), kernel<uint8_t>
#define COMPLEX_NUMBERS(kernel) kernel<Complex<float>>, kernel<Complex<double>>
#define DIFFERENTIABLE(kernel)                                                                    \
  FLOATS(kernel), COMPLEX_NUMBERS(kernel), kernel<ol::f16>, kernel<ol::bf16>, kernel<ol::f8e4m3>, \
      kernel<ol::f8e5m2>

namespace builtin {

// A bool is a lane of 0 or 1.
template <class T>
using Lane = std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>;
template <class T>
using VecOf = ol::Vec<Lane<T>>;

}  // namespace builtin
