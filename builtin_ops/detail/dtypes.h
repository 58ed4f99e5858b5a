// What kernels that serve many dtypes need to know about each.
#pragma once

#include <oarlock/vec.h>

#include <type_traits>

// Lists of a kernel template's instances, for OL_OP.
#define FLOATS(kernel) kernel<float>, kernel<double>
#define SIGNED_NUMBERS(kernel) \
  FLOATS(kernel), kernel<int8_t>, kernel<int16_t>, kernel<int32_t>, kernel<int64_t>
#define NUMBERS(kernel) SIGNED_NUMBERS(kernel), kernel<uint8_t>

namespace builtin {

// A bool is a lane of 0 or 1.
template <class T>
using Lane = std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>;
template <class T>
using VecOf = ol::Vec<Lane<T>>;

// The ends of a dtype's range, which for floats are the infinities.
template <class T>
constexpr T kHighest = [] {
  if constexpr (std::is_floating_point_v<T>) return T(__builtin_inf());
  return T(~uint64_t{0} >> (64 - 8 * sizeof(T) + std::is_signed_v<T>));
}();
template <class T>
constexpr T kLowest = std::is_signed_v<T> ? T(-kHighest<T> - 1) : T(0);

// As static_cast, but a float that is beyond an integer type saturates, and NaN becomes 0.
template <class To, class From>
OL_VEC_INLINE To convert_number(From x) {
  if constexpr (__is_class(From)) {
    return convert_number<To>(float(x));
  } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To> &&
                       !std::is_same_v<To, bool>) {
    if (x >= From(kHighest<To>)) return kHighest<To>;
    return x > From(kLowest<To>) ? To(x) : x == x ? kLowest<To> : To(0);
  } else {
    return To(x);
  }
}

}  // namespace builtin
