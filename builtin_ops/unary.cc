// Mathematical functions, applied to each element.
#include "detail/dtypes.h"
#include "detail/elementwise/elementwise.h"

namespace builtin {

template <class T>
void abs(ol::In<T> x, ol::Out<T> y) {
  map(x, y, kLightGrain, [](ol::Vec<T> v) { return ol::abs(v); });
}
// The absolute value. The lowest value of a signed integer dtype overflows, and stays as it is.
// ONNX: Abs.
OL_OP(abs, "(x: T[...]) -> (y: reuses(x) T[...]) elementwise", NUMBERS(abs));

template <class T>
void negative(ol::In<T> x, ol::Out<T> y) {
  map(x, y, kLightGrain, [](ol::Vec<T> v) { return -v; });
}
// `-x`. ONNX: Neg.
OL_OP(negative, "(x: T[...]) -> (y: reuses(x) T[...]) elementwise", NUMBERS(negative));

template <class T>
void reciprocal(ol::In<T> x, ol::Out<T> y) {
  map(x, y, kLightGrain, [](ol::Vec<T> v) { return T(1) / v; });
}
// `1 / x`. ONNX: Reciprocal.
OL_OP(reciprocal, "(x: T[...]) -> (y: reuses(x) T[...]) elementwise", FLOATS(reciprocal));

template <class T>
void sqrt(ol::In<T> x, ol::Out<T> y) {
  map(x, y, kLightGrain, [](ol::Vec<T> v) { return ol::sqrt(v); });
}
// The square root. ONNX: Sqrt.
OL_OP(sqrt, "(x: T[...]) -> (y: reuses(x) T[...]) elementwise", FLOATS(sqrt));

template <class T>
void floor(ol::In<T> x, ol::Out<T> y) {
  map(x, y, kLightGrain, [](ol::Vec<T> v) { return ol::floor(v); });
}
// Rounds down to a whole number. ONNX: Floor.
OL_OP(floor, "(x: T[...]) -> (y: reuses(x) T[...]) elementwise", FLOATS(floor));

template <class T>
void ceil(ol::In<T> x, ol::Out<T> y) {
  map(x, y, kLightGrain, [](ol::Vec<T> v) { return ol::ceil(v); });
}
// Rounds up to a whole number. ONNX: Ceil.
OL_OP(ceil, "(x: T[...]) -> (y: reuses(x) T[...]) elementwise", FLOATS(ceil));

template <class T>
void exp(ol::In<T> x, ol::Out<T> y) {
  map(x, y, kHeavyGrain, [](ol::Vec<T> v) { return ol::exp(v); });
}
// The exponential. ONNX: Exp.
OL_OP(exp, "(x: T[...]) -> (y: reuses(x) T[...]) elementwise", FLOATS(exp));

template <class T>
void log(ol::In<T> x, ol::Out<T> y) {
  map(x, y, kHeavyGrain, [](ol::Vec<T> v) { return ol::log(v); });
}
// The natural logarithm. ONNX: Log.
OL_OP(log, "(x: T[...]) -> (y: reuses(x) T[...]) elementwise", FLOATS(log));

template <class T>
void tanh(ol::In<T> x, ol::Out<T> y) {
  map(x, y, kHeavyGrain, [](ol::Vec<T> v) { return ol::tanh(v); });
}
// The hyperbolic tangent. ONNX: Tanh.
OL_OP(tanh, "(x: T[...]) -> (y: reuses(x) T[...]) elementwise", FLOATS(tanh));

template <class T>
void erf(ol::In<T> x, ol::Out<T> y) {
  map(x, y, kHeavyGrain, [](ol::Vec<T> v) { return ol::erf(v); });
}
// The error function. ONNX: Erf.
OL_OP(erf, "(x: T[...]) -> (y: reuses(x) T[...]) elementwise", FLOATS(erf));

template <class T>
void isnan(ol::In<T> x, ol::Out<bool> y) {
  map(x, y, kLightGrain, [](ol::Vec<T> v) { return select(v != v, ol::Vec<T>(1), 0); });
}
// True where `x` is NaN. ONNX: IsNaN.
OL_OP(isnan, "(x: T[...]) -> (y: bool[...]) elementwise", FLOATS(isnan));

}  // namespace builtin

#ifndef OL_INFERENCE_ONLY
#include "gradients/unary.h"
#endif
