// The gradient of a cast is the cast back, or zero if it made whole numbers. It follows cast.cc.
#pragma once

namespace builtin {

void cast_grad(ol::In<ol::Any> grad_y, ol::Out<ol::Any> grad_x) {
  bool is_whole = false;
  with_type(type_id(grad_y.dtype()),
            [&](auto item) { is_whole = std::is_integral_v<decltype(item)>; });
  if (!is_whole) return cast(grad_y, grad_x.dtype(), grad_x);
  __builtin_memset(grad_x.data(), 0, grad_x.size() * grad_x.itemsize());
}
OL_GRAD(cast, "(grad_y) -> (grad_x)", cast_grad);

}  // namespace builtin
