// Activation functions, applied to each element. `matmul` and `conv` can also apply them to their
// own result, through the attribute `activation`.
#include "detail/activation_list.h"
#include "detail/dtypes.h"
#include "gradients/chain_rule.h"

// The formulas are in detail/activation_list.h. Where it can be, a gradient is computed from `y`,
// which the next layer keeps anyway, so that a graph may fuse the activation into the op before it.

namespace builtin {

template <class T>
void relu(ol::In<T> x, ol::Out<T> y) {
  map(x, y, kLightGrain, [](auto v) { return Formulas<T>().relu(v); });
}
// `maximum(x, 0)`. ONNX: Relu.
OL_OP(relu, "(x: T[...]) -> (y: reuses(x) T[...]) elementwise", SIGNED_NUMBERS(relu));

template <class T>
void relu_grad(ol::In<T> y, ol::In<T> grad_y, ol::Out<T> grad_x) {
  chain_rule(y, grad_y, grad_x, kLightGrain,
             [](auto v, auto g) { return Formulas<T>().relu_grad(v, g); });
}
OL_GRAD(relu, "(y, grad_y) -> (grad_x)", FLOATS(relu_grad));

template <class T>
void leaky_relu(ol::In<T> x, double alpha, ol::Out<T> y) {
  map(x, y, kLightGrain, [f = Formulas<T>{T(alpha)}](auto v) { return f.leaky_relu(v); });
}
// `alpha * x` where `x` is negative, and `x` elsewhere. ONNX: LeakyRelu.
OL_OP(leaky_relu, "(x: T[...], alpha: float = 0.01) -> (y: reuses(x) T[...]) elementwise",
      FLOATS(leaky_relu));

template <class T>
void leaky_relu_grad(ol::In<T> x, ol::In<T> grad_y, double alpha, ol::Out<T> grad_x) {
  chain_rule(x, grad_y, grad_x, kLightGrain,
             [=](auto v, auto g) { return Formulas<T>{T(alpha)}.leaky_relu_grad(v, g); });
}
OL_GRAD(leaky_relu, "(x, grad_y, alpha) -> (grad_x)", FLOATS(leaky_relu_grad));

template <class T>
void sigmoid(ol::In<T> x, ol::Out<T> y) {
  map(x, y, kHeavyGrain, [](auto v) { return Formulas<T>().sigmoid(v); });
}
// `1 / (1 + exp(-x))`. ONNX: Sigmoid.
OL_OP(sigmoid, "(x: T[...]) -> (y: reuses(x) T[...]) elementwise", FLOATS(sigmoid));

template <class T>
void sigmoid_grad(ol::In<T> y, ol::In<T> grad_y, ol::Out<T> grad_x) {
  chain_rule(y, grad_y, grad_x, kLightGrain, [](auto v, auto g) { return g * v * (T(1) - v); });
}
OL_GRAD(sigmoid, "(y, grad_y) -> (grad_x)", FLOATS(sigmoid_grad));

template <class T>
void silu(ol::In<T> x, ol::Out<T> y) {
  map(x, y, kHeavyGrain, [](auto v) { return Formulas<T>().silu(v); });
}
// `x * sigmoid(x)`, also called swish.
OL_OP(silu, "(x: T[...]) -> (y: reuses(x) T[...]) elementwise", FLOATS(silu));

template <class T>
void silu_grad(ol::In<T> x, ol::In<T> grad_y, ol::Out<T> grad_x) {
  chain_rule(x, grad_y, grad_x, kHeavyGrain,
             [](auto v, auto g) { return Formulas<T>().silu_grad(v, g); });
}
OL_GRAD(silu, "(x, grad_y) -> (grad_x)", FLOATS(silu_grad));

template <class T>
void gelu(ol::In<T> x, ol::Str approximate, ol::Out<T> y) {
  if (approximate == "tanh")
    return map(x, y, kHeavyGrain, [](auto v) { return Formulas<T>().gelu_tanh(v); });
  map(x, y, kHeavyGrain, [](auto v) { return Formulas<T>().gelu(v); });
}
// `x * (1 + erf(x / sqrt(2))) / 2`. `approximate='tanh'` uses the tanh approximation instead.
// ONNX: Gelu.
OL_OP(gelu,
      "(x: T[...], approximate: str = 'none') -> (y: reuses(x) T[...]) elementwise"
      " where approximate in ('none', 'tanh')",
      FLOATS(gelu));

template <class T>
void gelu_grad(ol::In<T> x, ol::In<T> grad_y, ol::Str approximate, ol::Out<T> grad_x) {
  chain_rule(x, grad_y, grad_x, kHeavyGrain, [by_tanh = approximate == "tanh"](auto v, auto g) {
    return by_tanh ? Formulas<T>().gelu_tanh_grad(v, g) : Formulas<T>().gelu_grad(v, g);
  });
}
OL_GRAD(gelu, "(x, grad_y, approximate) -> (grad_x)", FLOATS(gelu_grad));

template <class T>
void hard_sigmoid(ol::In<T> x, double alpha, double beta, ol::Out<T> y) {
  map(x, y, kLightGrain,
      [f = Formulas<T>{T(alpha), T(beta)}](auto v) { return f.hard_sigmoid(v); });
}
// `clip(alpha * x + beta, 0, 1)`. ONNX: HardSigmoid.
OL_OP(hard_sigmoid,
      "(x: T[...], alpha: float = 0.2, beta: float = 0.5) -> (y: reuses(x) T[...]) elementwise",
      FLOATS(hard_sigmoid));

template <class T>
void hard_sigmoid_grad(ol::In<T> y, ol::In<T> grad_y, double alpha, ol::Out<T> grad_x) {
  chain_rule(y, grad_y, grad_x, kLightGrain,
             [=](auto v, auto g) { return Formulas<T>{0, 1}.clip_grad(v, g * T(alpha)); });
}
OL_GRAD(hard_sigmoid, "(y, grad_y, alpha) -> (grad_x)", FLOATS(hard_sigmoid_grad));

template <class T>
void hard_swish(ol::In<T> x, ol::Out<T> y) {
  map(x, y, kLightGrain, [](auto v) { return Formulas<T>().hard_swish(v); });
}
// `x * clip(x / 6 + 1 / 2, 0, 1)`. ONNX: HardSwish.
OL_OP(hard_swish, "(x: T[...]) -> (y: reuses(x) T[...]) elementwise", FLOATS(hard_swish));

template <class T>
void hard_swish_grad(ol::In<T> x, ol::In<T> grad_y, ol::Out<T> grad_x) {
  chain_rule(x, grad_y, grad_x, kLightGrain,
             [](auto v, auto g) { return Formulas<T>().hard_swish_grad(v, g); });
}
OL_GRAD(hard_swish, "(x, grad_y) -> (grad_x)", FLOATS(hard_swish_grad));

}  // namespace builtin
