// The gradient of `where`. It follows `choose` in logic.cc.
#pragma once

#include "unbroadcast.h"

namespace builtin {

template <class T>
void where_grad(ol::In<bool> condition, ol::In<T> grad_y, ol::Out<T> grad_a, ol::Out<T> grad_b) {
  using Bits = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
  const T zero = 0;
  const Operand nothing(&zero, {});
  sum_terms<3>({condition, grad_y, nothing}, grad_y, grad_a, choose<Bits>);
  sum_terms<3>({condition, nothing, grad_y}, grad_y, grad_b, choose<Bits>);
}
OL_GRAD(where, "(condition, grad_y) -> (grad_a | None, grad_b | None)", FLOATS(where_grad));

}  // namespace builtin
