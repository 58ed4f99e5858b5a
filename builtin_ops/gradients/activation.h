// The gradients of the activation family. One that can is worked out from `y`, which the next layer
// keeps anyway, so that a graph may fuse the activation into the op before it.
#pragma once

#include "slopes.h"

namespace builtin {

template <class T>
void relu_grad(ol::In<T> y, ol::In<T> grad_y, ol::Out<T> grad_x) {
  chain_rule(y, grad_y, grad_x, kLightGrain, [](auto v, auto g) { return chain::relu(v, g); });
}
OL_GRAD(relu, "(y, grad_y) -> (grad_x)", FLOATS(relu_grad));

template <class T>
void leaky_relu_grad(ol::In<T> x, ol::In<T> grad_y, double alpha, ol::Out<T> grad_x) {
  chain_rule(x, grad_y, grad_x, kLightGrain,
             [=](auto v, auto g) { return chain::leaky_relu(v, g, T(alpha)); });
}
OL_GRAD(leaky_relu, "(x, grad_y, alpha) -> (grad_x)", FLOATS(leaky_relu_grad));

template <class T>
void sigmoid_grad(ol::In<T> y, ol::In<T> grad_y, ol::Out<T> grad_x) {
  chain_rule(y, grad_y, grad_x, kLightGrain, [](auto v, auto g) { return g * v * (T(1) - v); });
}
OL_GRAD(sigmoid, "(y, grad_y) -> (grad_x)", FLOATS(sigmoid_grad));

template <class T>
void silu_grad(ol::In<T> x, ol::In<T> grad_y, ol::Out<T> grad_x) {
  chain_rule(x, grad_y, grad_x, kHeavyGrain, [](auto v, auto g) { return chain::gated(v, v, g); });
}
OL_GRAD(silu, "(x, grad_y) -> (grad_x)", FLOATS(silu_grad));

template <class T>
void gelu_grad(ol::In<T> x, ol::In<T> grad_y, ol::Str approximate, ol::Out<T> grad_x) {
  chain_rule(x, grad_y, grad_x, kHeavyGrain, [by_tanh = approximate == "tanh"](auto v, auto g) {
    return by_tanh ? chain::gelu_tanh(v, g) : chain::gelu(v, g);
  });
}
OL_GRAD(gelu, "(x, grad_y, approximate) -> (grad_x)", FLOATS(gelu_grad));

template <class T>
void hard_sigmoid_grad(ol::In<T> y, ol::In<T> grad_y, double alpha, ol::Out<T> grad_x) {
  chain_rule(y, grad_y, grad_x, kLightGrain,
             [=](auto v, auto g) { return chain::between(v, g * T(alpha), T(0), T(1)); });
}
OL_GRAD(hard_sigmoid, "(y, grad_y, alpha) -> (grad_x)", FLOATS(hard_sigmoid_grad));

template <class T>
void hard_swish_grad(ol::In<T> x, ol::In<T> grad_y, ol::Out<T> grad_x) {
  chain_rule(x, grad_y, grad_x, kLightGrain,
             [](auto v, auto g) { return chain::hard_swish(v, g); });
}
OL_GRAD(hard_swish, "(x, grad_y) -> (grad_x)", FLOATS(hard_swish_grad));

}  // namespace builtin
