// The activations as ops of their own. Their formulas are in detail/activation.h.
#include "detail/activation.h"

#include "detail/dtypes.h"
#include "detail/elementwise/elementwise.h"

using builtin::kHeavyGrain, builtin::kLightGrain, builtin::map;

template <class T>
void relu(ol::In<T> x, ol::Out<T> y) {
  map(x, y, kLightGrain, [](ol::Vec<T> v) { return builtin::relu(v); });
}
// `maximum(x, 0)`. ONNX: Relu.
OL_OP(relu, "(x: T[...]) -> (y: reuses(x) T[...]) elementwise", SIGNED_NUMBERS(relu));

template <class T>
void leaky_relu(ol::In<T> x, double alpha, ol::Out<T> y) {
  map(x, y, kLightGrain,
      [slope = T(alpha)](ol::Vec<T> v) { return builtin::leaky_relu(v, slope); });
}
// `x`, or `alpha * x` where it is negative. ONNX: LeakyRelu.
OL_OP(leaky_relu, "(x: T[...], alpha: float = 0.01) -> (y: reuses(x) T[...]) elementwise",
      FLOATS(leaky_relu));

template <class T>
void sigmoid(ol::In<T> x, ol::Out<T> y) {
  map(x, y, kHeavyGrain, [](ol::Vec<T> v) { return builtin::sigmoid(v); });
}
// `1 / (1 + exp(-x))`. ONNX: Sigmoid.
OL_OP(sigmoid, "(x: T[...]) -> (y: reuses(x) T[...]) elementwise", FLOATS(sigmoid));

template <class T>
void silu(ol::In<T> x, ol::Out<T> y) {
  map(x, y, kHeavyGrain, [](ol::Vec<T> v) { return builtin::silu(v); });
}
// `x * sigmoid(x)`, also called swish.
OL_OP(silu, "(x: T[...]) -> (y: reuses(x) T[...]) elementwise", FLOATS(silu));

template <class T>
void gelu(ol::In<T> x, ol::Str approximate, ol::Out<T> y) {
  if (approximate == "tanh")
    return map(x, y, kHeavyGrain, [](auto v) { return builtin::gelu_tanh(v); });
  map(x, y, kHeavyGrain, [](ol::Vec<T> v) { return builtin::gelu(v); });
}
// `x * (1 + erf(x / sqrt(2))) / 2`, or its approximation by tanh. ONNX: Gelu.
OL_OP(gelu,
      "(x: T[...], approximate: str = 'none') -> (y: reuses(x) T[...]) elementwise"
      " where approximate in ('none', 'tanh')",
      FLOATS(gelu));

template <class T>
void hard_sigmoid(ol::In<T> x, double alpha, double beta, ol::Out<T> y) {
  map(x, y, kLightGrain, [=](ol::Vec<T> v) { return builtin::hard_sigmoid(v, T(alpha), T(beta)); });
}
// `clip(alpha * x + beta, 0, 1)`. ONNX: HardSigmoid.
OL_OP(hard_sigmoid,
      "(x: T[...], alpha: float = 0.2, beta: float = 0.5) -> (y: reuses(x) T[...]) elementwise",
      FLOATS(hard_sigmoid));

template <class T>
void hard_swish(ol::In<T> x, ol::Out<T> y) {
  map(x, y, kLightGrain, [](ol::Vec<T> v) { return builtin::hard_swish(v); });
}
// `x * clip(x / 6 + 1 / 2, 0, 1)`. ONNX: HardSwish.
OL_OP(hard_swish, "(x: T[...]) -> (y: reuses(x) T[...]) elementwise", FLOATS(hard_swish));

#ifndef OL_INFERENCE_ONLY
#include "gradients/activation.h"
#endif
