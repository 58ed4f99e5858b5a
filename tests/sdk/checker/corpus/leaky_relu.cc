// A vector body with a scalar tail, and a kink.
#include <oarlock/op.h>
#include <oarlock/vec.h>

template <class T>
void forward(ol::In<T> x, double slope, ol::Out<T> y) {
  using V = ol::Vec<T>;
  const int64_t n = x.size();
  int64_t i = 0;
  for (; i + V::size <= n; i += V::size) {
    const V v = V::load(&x[i]);
    select(v > 0, v, v * T(slope)).store(&y[i]);
  }
  for (; i < n; ++i) y[i] = x[i] > 0 ? x[i] : x[i] * T(slope);
}

template <class T>
void backward(ol::In<T> x, ol::In<T> g, double slope, ol::Out<T> dx) {
  for (int64_t i = 0; i < x.size(); ++i) dx[i] = g[i] * (x[i] > 0 ? 1 : T(slope));
}

OL_OP(leaky_relu, "(x: T[...], slope: float = 0.01) -> (y: T[...])", forward<float>,
      forward<double>);
OL_GRAD(leaky_relu, "(x, grad_y, slope) -> (grad_x)", backward<float>, backward<double>);
