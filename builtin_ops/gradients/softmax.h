// The gradients of softmax, y (g - sum(g y)), and of its logarithm, g - exp(y) sum(g).
#pragma once

#include "../detail/reduction/fold.h"
#include "../detail/reduction/long_sums.h"

namespace builtin {

template <class T, bool kLog = false>
void softmax_grad(ol::In<T> y, ol::In<T> grad_y, int64_t axis, ol::Out<T> grad_x) {
  using V = ol::Vec<T>;
  const auto term = [=](int64_t at, auto lanes) {
    const V g = V::load(&grad_y[at], lanes);
    return kLog ? g : g * V::load(&y[at], lanes);
  };
  const auto store = [=](int64_t at, auto lanes, V total) {
    const V g = V::load(&grad_y[at], lanes), v = V::load(&y[at], lanes);
    (kLog ? g - exp(v) * total : v * (g - total)).store(&grad_x[at], lanes);
  };
  const Around split = around(y, axis);
  const int64_t n = split.n, inner = split.inner;
  for_column_tiles(split, V::size, 1 << 13, [=](int64_t outer, int64_t column, int64_t width) {
    const int64_t first = outer * n * inner + column;
    if (inner == 1) {
      const T total =
          fold<Sum, T>(n, [&](int64_t i, auto lanes) { return term(first + i, lanes); });
      return ol::for_lanes<T>(n, [&](int64_t i, auto lanes) { store(first + i, lanes, total); });
    }
    double totals[V::size] = {};
    for (int64_t i = 0; i < n;) {
      V chain;
      for (const int64_t end = i + kLongestChain; i < end && i < n; ++i) {
        chain += term(first + i * inner, width);
      }
      for (int lane = 0; lane < V::size; ++lane) totals[lane] += chain[lane];
    }
    V total;
    for (int lane = 0; lane < V::size; ++lane) total.set(lane, T(totals[lane]));
    for (int64_t i = 0; i < n; ++i) store(first + i * inner, width, total);
  });
}
OL_GRAD(softmax, "(y, grad_y, axis) -> (grad_x)", FLOATS(softmax_grad));
OL_GRAD(log_softmax, "(y, grad_y, axis) -> (grad_x)", softmax_grad<float, true>,
        softmax_grad<double, true>);

}  // namespace builtin
