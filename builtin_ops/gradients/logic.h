// The gradient of `where`. It follows `choose` in logic.cc.
#pragma once

#include "unbroadcast.h"

namespace builtin {

// Sums grad_y into `grad`, from the places where the condition is `wanted`.
template <class T>
[[gnu::noinline]] void sum_where(ol::In<bool> condition, bool wanted, const T* grad_y, ol::Shape y,
                                 T* grad, ol::Shape shape) {
  using Bits = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
  const T zero = 0;
  const Operand all(grad_y, y), nothing(&zero, {});
  sum_terms(y, grad, shape, [&](T* terms) {
    for_tiles<3>({condition, wanted ? all : nothing, wanted ? nothing : all}, y, terms, sizeof(T),
                 kLightGrain, choose<Bits>, nullptr);
  });
}

template <class T>
void where_grad(ol::In<bool> condition, ol::In<T> grad_y, ol::Out<T> grad_a, ol::Out<T> grad_b) {
  for (int side = 0; side < 2; ++side) {
    const ol::Out<T> grad = side ? grad_b : grad_a;
    apply_linear(grad_y, grad, [&](const auto* from, auto* to) {
      sum_where(condition, !side, from, grad_y, to, grad);
    });
  }
}
OL_GRAD(where, "(condition, grad_y) -> (grad_a | None, grad_b | None)", DIFFERENTIABLE(where_grad));

}  // namespace builtin
