// The gradients of the unary family.
#pragma once

#include "chain_rule.h"

namespace builtin {

template <class T>
void abs_grad(ol::In<T> x, ol::In<T> grad_y, ol::Out<T> grad_x) {
  chain_rule(x, grad_y, grad_x, kLightGrain,
             [](auto v, auto g) { return select(v == T(0), T(0), select(v < T(0), -g, g)); });
}
OL_GRAD(abs, "(x, grad_y) -> (grad_x)", FLOATS(abs_grad));

OL_GRAD(negative, "(grad_y) -> (grad_x)", FLOATS(negative));

template <class T>
void reciprocal_grad(ol::In<T> y, ol::In<T> grad_y, ol::Out<T> grad_x) {
  chain_rule(y, grad_y, grad_x, kLightGrain, [](auto v, auto g) { return -g * v * v; });
}
OL_GRAD(reciprocal, "(y, grad_y) -> (grad_x)", FLOATS(reciprocal_grad));

template <class T>
void sqrt_grad(ol::In<T> y, ol::In<T> grad_y, ol::Out<T> grad_x) {
  chain_rule(y, grad_y, grad_x, kLightGrain, [](auto v, auto g) { return g / (v + v); });
}
OL_GRAD(sqrt, "(y, grad_y) -> (grad_x)", FLOATS(sqrt_grad));

template <class T>
void exp_grad(ol::In<T> y, ol::In<T> grad_y, ol::Out<T> grad_x) {
  chain_rule(y, grad_y, grad_x, kLightGrain, [](auto v, auto g) { return g * v; });
}
OL_GRAD(exp, "(y, grad_y) -> (grad_x)", FLOATS(exp_grad));

template <class T>
void log_grad(ol::In<T> x, ol::In<T> grad_y, ol::Out<T> grad_x) {
  chain_rule(x, grad_y, grad_x, kLightGrain, [](auto v, auto g) { return g / v; });
}
OL_GRAD(log, "(x, grad_y) -> (grad_x)", FLOATS(log_grad));

template <class T>
void tanh_grad(ol::In<T> y, ol::In<T> grad_y, ol::Out<T> grad_x) {
  chain_rule(y, grad_y, grad_x, kLightGrain, [](auto v, auto g) { return g * fma(-v, v, T(1)); });
}
OL_GRAD(tanh, "(y, grad_y) -> (grad_x)", FLOATS(tanh_grad));

// erf' = 2 / sqrt(pi) exp(-x^2)
template <class T>
void erf_grad(ol::In<T> x, ol::In<T> grad_y, ol::Out<T> grad_x) {
  chain_rule(x, grad_y, grad_x, kHeavyGrain,
             [](auto v, auto g) { return g * T(1.1283791670955126) * ol::exp(-v * v); });
}
OL_GRAD(erf, "(x, grad_y) -> (grad_x)", FLOATS(erf_grad));

}  // namespace builtin
