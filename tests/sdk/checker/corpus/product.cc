// It overflows and underflows as float32 must, and its gradient is right at zeros.
#include <oarlock/op.h>

template <class T>
void forward(ol::In<T> x, ol::Out<T> y) {
  const int64_t n = x.dim(1);
  for (int64_t i = 0; i < y.size(); ++i) {
    y[i] = 1;
    for (int64_t j = 0; j < n; ++j) y[i] *= x[i * n + j];
  }
}

template <class T>
void backward(ol::In<T> x, ol::In<T> g, ol::Out<T> dx) {
  const int64_t n = x.dim(1);
  for (int64_t i = 0; i < g.size(); ++i) {
    T before = g[i], after = 1;
    for (int64_t j = i * n; j < (i + 1) * n; before *= x[j++]) dx[j] = before;
    for (int64_t j = (i + 1) * n - 1; j >= i * n; after *= x[j--]) dx[j] *= after;
  }
}

OL_OP(product, "(x: T[m, n]) -> (y: T[m])", forward<float>, forward<double>);
OL_GRAD(product, "(x, grad_y) -> (grad_x)", backward<float>, backward<double>);
