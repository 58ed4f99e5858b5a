// A selection in scratch memory. Among three equal values, no single one moves it.
#include <oarlock/op.h>

#include <algorithm>

int64_t middle(ol::In<float> x) {
  const int64_t n = x.size();
  ol::Scratch<int64_t> order(n);
  for (int64_t i = 0; i < n; ++i) {
    if (x[i] != x[i]) return i;
    order[i] = i;
  }
  int64_t* first = order.data();
  std::nth_element(first, first + n / 2, first + n, [&](auto a, auto b) { return x[a] < x[b]; });
  return order[n / 2];
}

void forward(ol::In<float> x, ol::Out<float> y) { y[0] = x[middle(x)]; }

void backward(ol::In<float> x, ol::In<float> g, ol::Out<float> dx) {
  std::fill_n(dx.data(), dx.size(), 0.f);
  dx[middle(x)] = g[0];
}

OL_OP(median, "(x: f32[n]) -> (y: f32[]) where n % 2 == 1", forward);
OL_GRAD(median, "(x, grad_y) -> (grad_x)", backward);
