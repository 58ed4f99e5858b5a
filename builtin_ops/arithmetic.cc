// Arithmetic on operands that broadcast. Integers wrap.
#include "detail/dtypes.h"
#include "detail/elementwise.h"

namespace builtin {

template <class T>
void add(ol::In<T> a, ol::In<T> b, ol::Out<T> y) {
  map(a, b, y, [](auto u, auto v) { return u + v; });
}
// `a + b`. ONNX: Add.
OL_OP(add, "(a: T[...a], b: T[...b]) -> (y: reuses(a) T[broadcast(...a, ...b)])", NUMBERS(add));

template <class T>
void subtract(ol::In<T> a, ol::In<T> b, ol::Out<T> y) {
  map(a, b, y, [](auto u, auto v) { return u - v; });
}
// `a - b`. ONNX: Sub.
OL_OP(subtract, "(a: T[...a], b: T[...b]) -> (y: reuses(a) T[broadcast(...a, ...b)])",
      NUMBERS(subtract));

template <class T>
void multiply(ol::In<T> a, ol::In<T> b, ol::Out<T> y) {
  map(a, b, y, [](auto u, auto v) { return u * v; });
}
// `a * b`. ONNX: Mul.
OL_OP(multiply, "(a: T[...a], b: T[...b]) -> (y: reuses(a) T[broadcast(...a, ...b)])",
      NUMBERS(multiply));

template <class T>
void divide(ol::In<T> a, ol::In<T> b, ol::Out<T> y) {
  if constexpr (std::is_integral_v<T>) {
    for (int64_t i = 0; i < b.size(); ++i) OL_CHECK(b[i] != 0, "integer division by zero");
  }
  map(a, b, y, [](auto u, auto v) { return u / v; });
}
// `a / b`. Integers keep their dtype: they round toward zero, and a zero divisor is an error.
// ONNX: Div.
OL_OP(divide, "(a: T[...a], b: T[...b]) -> (y: reuses(a) T[broadcast(...a, ...b)])",
      NUMBERS(divide));

template <class T>
void maximum(ol::In<T> a, ol::In<T> b, ol::Out<T> y) {
  map(a, b, y, [](auto u, auto v) { return max(u, v); });
}
// The larger of `a` and `b`; NaN if either is. ONNX: Max.
OL_OP(maximum, "(a: T[...a], b: T[...b]) -> (y: reuses(a) T[broadcast(...a, ...b)])",
      NUMBERS(maximum));

template <class T>
void minimum(ol::In<T> a, ol::In<T> b, ol::Out<T> y) {
  map(a, b, y, [](auto u, auto v) { return min(u, v); });
}
// The smaller of `a` and `b`; NaN if either is. ONNX: Min.
OL_OP(minimum, "(a: T[...a], b: T[...b]) -> (y: reuses(a) T[broadcast(...a, ...b)])",
      NUMBERS(minimum));

template <class T>
void clip(ol::In<T> x, ol::In<T> min, ol::In<T> max, ol::Out<T> y) {
  const T low = min ? min[0] : kLowest<T>, high = max ? max[0] : kHighest<T>;
  map(x, y, kLightGrain, [=](ol::Vec<T> v) { return clamp(v, low, high); });
}
// `minimum(maximum(x, min), max)`, with scalars as bounds. ONNX: Clip.
OL_OP(clip, "(x: T[...], min: T[] | None = None, max: T[] | None = None) -> (y: reuses(x) T[...])",
      NUMBERS(clip));

}  // namespace builtin
