// Powers and remainders. The C library computes them one element at a time.
#include "detail/dtypes.h"
#include "detail/elementwise/elementwise.h"

namespace builtin {

template <class T, class U>
T raise(T base, U exponent) {
  if constexpr (std::is_integral_v<T> && std::is_integral_v<U>) {
    OL_CHECK(exponent >= 0, "an integer cannot be raised to the negative power ", exponent);
    uint64_t product = 1;
    for (uint64_t square = base; exponent; exponent /= 2, square *= square) {
      if (exponent % 2) product *= square;
    }
    return T(product);
  } else if constexpr (std::is_same_v<T, float> && std::is_same_v<U, float>) {
    return __builtin_powf(base, exponent);
  } else {
    return convert_number<T>(__builtin_pow(double(base), double(exponent)));
  }
}

template <class T>
T element(Rows rows, int64_t row, int64_t i) {
  return static_cast<const T*>(rows.data)[row * rows.stride + (rows.repeats ? 0 : i)];
}

template <class T, class U>
void raise_all(const Tile& tile, const void*) {
  T* y = static_cast<T*>(tile.out);
  for (int64_t row = 0; row < tile.rows; ++row) {
    for (int64_t i = 0; i < tile.n; ++i) {
      *y++ = raise(element<T>(tile.in[0], row, i), element<U>(tile.in[1], row, i));
    }
  }
}

// Models square and cube whole tensors, in variances and in GELU.
template <class T>
bool raise_by_multiplying(ol::In<T> a, double exponent, ol::Out<T> y) {
  if (exponent == 2) map(a, y, kLightGrain, [](ol::Vec<T> v) { return v * v; });
  if (exponent == 3) map(a, y, kLightGrain, [](ol::Vec<T> v) { return v * v * v; });
  return exponent == 2 || exponent == 3;
}

template <class T, class U>
void power(ol::In<T> a, ol::In<U> b, ol::Out<T> y) {
  if constexpr (std::is_floating_point_v<T>) {
    if (b.size() == 1 && raise_by_multiplying(a, double(b[0]), y)) return;
  }
  for_tiles<2>({a, b}, y, kHeavyGrain, raise_all<T, U>);
}
#define EXPONENTS(T) power<T, float>, power<T, double>, power<T, int32_t>, power<T, int64_t>
// `a ** b`, in the dtype of `a`. If `a` is an integer and `b` a float, the result is converted as
// `cast` does. Raising an integer to a negative integer power is an error. ONNX: Pow.
OL_OP(power, "(a: T[...a], b: U[...b]) -> (y: reuses(a) T[broadcast(...a, ...b)]) elementwise",
      EXPONENTS(float), EXPONENTS(double), EXPONENTS(int32_t), EXPONENTS(int64_t));

template <class T, bool kTruncates>
void divide_all(const Tile& tile, const void*) {
  T* y = static_cast<T*>(tile.out);
  for (int64_t row = 0; row < tile.rows; ++row) {
    for (int64_t i = 0; i < tile.n; ++i) {
      const double b = element<T>(tile.in[1], row, i);
      const double left = __builtin_fmod(element<T>(tile.in[0], row, i), b);
      const bool is_opposite = left != 0 && (left < 0) != (b < 0);
      *y++ = T(kTruncates ? left : is_opposite ? left + b : __builtin_copysign(left, b));
    }
  }
}

template <class T>
void remainder(ol::In<T> a, ol::In<T> b, bool fmod, ol::Out<T> y) {
  for_tiles<2>({a, b}, y, kHeavyGrain, fmod ? divide_all<T, true> : divide_all<T, false>);
}
// `a % b`, for floats. The result has the sign of `b`. With `fmod`, it has the sign of `a`.
// ONNX: Mod.
OL_OP(remainder,
      "(a: T[...a], b: T[...b], fmod: bool = False) -> (y: reuses(a) T[broadcast(...a, ...b)]) "
      "elementwise",
      FLOATS(remainder));

}  // namespace builtin

#ifndef OL_INFERENCE_ONLY
#include "gradients/power.h"
#endif
