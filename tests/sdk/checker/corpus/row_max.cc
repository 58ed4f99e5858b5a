// Ties go to the first, and a NaN wins. The index has no gradient, and the value has kinks.
#include <oarlock/op.h>

#include <cmath>

template <class T>
void forward(ol::In<T> x, ol::Out<T> value, ol::Out<int64_t> index) {
  const int64_t n = x.dim(1);
  for (int64_t i = 0; i < x.dim(0); ++i) {
    T best = -INFINITY;
    int64_t at = 0;
    for (int64_t j = 0; j < n && best == best; ++j) {
      if (!(x[i * n + j] <= best)) best = x[i * n + j], at = j;
    }
    value[i] = best;
    index[i] = at;
  }
}

template <class T>
void backward(ol::Shape x, ol::In<int64_t> index, ol::In<T> g, ol::Out<T> dx) {
  for (int64_t i = 0; i < dx.size(); ++i) dx[i] = 0;
  for (int64_t i = 0; i < g.size(); ++i) dx[i * x.dim(1) + index[i]] = g[i];
}

OL_OP(row_max, "(x: T[m, n]) -> (value: T[m], index: i64[m]) where n >= 1", forward<float>,
      forward<double>);
OL_GRAD(row_max, "(shape(x), index, grad_value) -> (grad_x)", backward<float>, backward<double>);
