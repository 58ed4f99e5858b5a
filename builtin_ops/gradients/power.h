// The gradient of a power by its base. It follows `element` in power.cc.
#pragma once

#include "unbroadcast.h"

namespace builtin {

template <class T, class U>
void power_terms(const Tile& tile, const void*) {
  T* term = static_cast<T*>(tile.out);
  for (int64_t row = 0; row < tile.rows; ++row) {
    for (int64_t i = 0; i < tile.n; ++i) {
      const double a = element<T>(tile.in[0], row, i), b = element<U>(tile.in[1], row, i);
      const double slope = b == 0 ? 0 : b == 2 ? 2 * a : b * __builtin_pow(a, b - 1);
      *term++ = T(slope * element<T>(tile.in[2], row, i));
    }
  }
}

template <class T, class U>
void power_grad(ol::In<T> a, ol::In<U> b, ol::In<T> grad_y, ol::Out<T> grad_a) {
  sum_terms<3>({a, b, grad_y}, grad_y, grad_a, power_terms<T, U>);
}
#define BY_EXPONENTS(T) \
  power_grad<T, float>, power_grad<T, double>, power_grad<T, int32_t>, power_grad<T, int64_t>
OL_GRAD(power, "(a, b, grad_y) -> (grad_a)", BY_EXPONENTS(float), BY_EXPONENTS(double));

}  // namespace builtin
