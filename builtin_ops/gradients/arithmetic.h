// The gradients of the arithmetic family.
#pragma once

#include "chain_rule.h"
#include "unbroadcast.h"

namespace builtin {

template <class T>
void add_grad(ol::In<T> grad_y, ol::Out<T> grad_a, ol::Out<T> grad_b) {
  sum_to(grad_y, grad_a);
  sum_to(grad_y, grad_b);
}
OL_GRAD(add, "(grad_y) -> (grad_a | None, grad_b | None)", FLOATS(add_grad),
        COMPLEX_NUMBERS(add_grad));

template <class T>
void subtract_grad(ol::In<T> grad_y, ol::Out<T> grad_a, ol::Out<T> grad_b) {
  add_grad(grad_y, grad_a, grad_b);
  for (int64_t i = 0; i < grad_b.size(); ++i) grad_b[i] = -grad_b[i];
}
OL_GRAD(subtract, "(grad_y) -> (grad_a | None, grad_b | None)", FLOATS(subtract_grad));

// Each term is of the operand that it is the gradient by, the other operand, and grad_y.
template <class V>
V by_factor(V, V other, V g) {
  return g * other;
}

template <class V>
V by_dividend(V, V divisor, V g) {
  return g / divisor;
}

template <class V>
V by_divisor(V divisor, V dividend, V g) {
  return -g * (dividend / divisor / divisor);
}

// Equal operands take half each.
template <class V>
V by_larger(V own, V other, V g) {
  return select(own < other, V(), select(own == other, g / V(2), g));
}

template <class V>
V by_smaller(V own, V other, V g) {
  return by_larger(other, own, g);
}

template <class T>
using Term = ol::Vec<T> (*)(ol::Vec<T>, ol::Vec<T>, ol::Vec<T>);

template <class T, Term<T> ByA, Term<T> ByB = ByA>
void binary_grad(ol::In<T> a, ol::In<T> b, ol::In<T> grad_y, ol::Out<T> grad_a, ol::Out<T> grad_b) {
  sum_terms<3>({a, b, grad_y}, grad_y, grad_a, term_kernel<T, ByA>);
  sum_terms<3>({b, a, grad_y}, grad_y, grad_b, term_kernel<T, ByB>);
}
#define BINARY_GRAD(...) binary_grad<float, __VA_ARGS__>, binary_grad<double, __VA_ARGS__>
OL_GRAD(multiply, "(a, b, grad_y) -> (grad_a | None, grad_b | None)", BINARY_GRAD(by_factor));
OL_GRAD(divide, "(a, b, grad_y) -> (grad_a | None, grad_b | None)",
        BINARY_GRAD(by_dividend, by_divisor));
OL_GRAD(maximum, "(a, b, grad_y) -> (grad_a | None, grad_b | None)", BINARY_GRAD(by_larger));
OL_GRAD(minimum, "(a, b, grad_y) -> (grad_a | None, grad_b | None)", BINARY_GRAD(by_smaller));

template <class T>
void clip_grad(ol::In<T> y, ol::In<T> min, ol::In<T> max, ol::In<T> grad_y, ol::Out<T> grad_x) {
  const T low = min ? min[0] : kLowest<T>, high = max ? max[0] : kHighest<T>;
  chain_rule(y, grad_y, grad_x, kLightGrain,
             [=](auto v, auto g) { return Formulas<T>{low, high}.clip_grad(v, g); });
}
OL_GRAD(clip, "(y, min, max, grad_y) -> (grad_x)", FLOATS(clip_grad));

}  // namespace builtin
