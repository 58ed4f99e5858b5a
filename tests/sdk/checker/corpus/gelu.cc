// Its tail cancels in 1 + erf and in 1 + tanh. It may run in place.
#include <oarlock/op.h>

#include <cmath>

template <class T>
T phi(T x, bool approximate) {
  if (!approximate) return (1 + std::erf(x * T(0.7071067811865476))) / 2;
  return (1 + std::tanh(T(0.7978845608028654) * (x + T(0.044715) * x * x * x))) / 2;
}

template <class T>
void forward(ol::In<T> x, ol::Str form, ol::Out<T> y) {
  ol::parallel_for(x.size(), 16384, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) y[i] = x[i] * phi(x[i], form == "tanh");
  });
}

template <class T>
void backward(ol::In<T> x, ol::In<T> g, ol::Str form, ol::Out<T> dx) {
  for (int64_t i = 0; i < x.size(); ++i) {
    const T v = x[i], p = phi(v, form == "tanh");
    const T inner = T(0.7978845608028654) * (1 + T(3 * 0.044715) * v * v);
    const T density = form == "tanh" ? 2 * p * (1 - p) * inner  //
                                     : std::exp(-v * v / 2) * T(0.3989422804014327);
    dx[i] = g[i] * (p + v * density);
  }
}

OL_OP(gelu, "(x: T[...], form: str = 'erf') -> (y: reuses(x) T[...]) where form in ('erf', 'tanh')",
      forward<float>, forward<double>);
OL_GRAD(gelu, "(x, grad_y, form) -> (grad_x)", backward<float>, backward<double>);
