// The chain rule for a function of each element, and for a fused activation.
#pragma once

#include "../detail/activation.h"
#include "../detail/elementwise/elementwise.h"

namespace builtin {

// grad_x = chain(at, grad_y) on vectors, where `at` is an input or an output of the forward op.
template <class T, class F>
void chain_rule(const T* at, const T* grad_y, T* grad_x, int64_t n, int64_t grain, F chain) {
  ol::parallel_for(n, grain, [=](int64_t begin, int64_t end) {
    using V = ol::Vec<T>;
    const T *const from = at + begin, *const upstream = grad_y + begin;
    T* const to = grad_x + begin;
    ol::for_lanes<T>(end - begin, [=](int64_t i, auto lanes) {
      V(chain(V::load(from + i, lanes), V::load(upstream + i, lanes))).store(to + i, lanes);
    });
  });
}

template <class T, class F>
void chain_rule(ol::In<T> at, ol::In<T> grad_y, ol::Out<T> grad_x, int64_t grain, F chain) {
  chain_rule(at.data(), grad_y.data(), grad_x.data(), at.size(), grain, chain);
}

// Replaces the n inputs of a fused activation, in z, by the gradient by them.
template <class T>
void chain_through(ol::Str activation, ol::Optional<double> alpha, ol::Optional<double> beta, T* z,
                   const T* grad_y, int64_t n) {
  using V = ol::Vec<T>;
  // Through a pointer, so that the loop is compiled once. They are in the order of Kind.
#define GRADIENT(name, ...) \
  [](Formulas<T> formulas, V x, V g) { return formulas.name##_grad(x, g); },
  V (*const gradients[])(Formulas<T>, V, V) = {ACTIVATIONS(GRADIENT)};
#undef GRADIENT
  const auto choice = activations::choose<T>(activation.c_str(), alpha, beta);
  OL_CHECK(choice.kind != activations::Kind::none, "there is no activation to differentiate");
  chain_rule<T>(z, grad_y, z, n, kHeavyGrain,
                [=, gradient = gradients[int(choice.kind)]](V x, V g) {
                  return gradient(choice.formulas, x, g);
                });
}

}  // namespace builtin
