// Its gradient is the plain sigmoid, and has a gradient of its own.
#include <oarlock/op.h>

#include <cmath>

template <class T>
T sigmoid(T x) {
  return 1 / (1 + std::exp(-x));
}

template <class T>
void forward(ol::In<T> x, ol::Out<T> y) {
  for (int64_t i = 0; i < x.size(); ++i) {
    y[i] = (x[i] > 0 ? x[i] : 0) + std::log(1 + std::exp(-std::fabs(x[i])));
  }
}

template <class T>
void backward(ol::In<T> x, ol::In<T> g, ol::Out<T> dx) {
  for (int64_t i = 0; i < x.size(); ++i) dx[i] = g[i] * sigmoid(x[i]);
}

template <class T>
void second(ol::In<T> x, ol::In<T> g, ol::In<T> gg, ol::Out<T> dx, ol::Out<T> dg) {
  for (int64_t i = 0; i < x.size(); ++i) {
    const T s = sigmoid(x[i]);
    dx[i] = gg[i] * g[i] * s * (1 - s);
    dg[i] = gg[i] * s;
  }
}

OL_OP(softplus, "(x: T[...]) -> (y: T[...])", forward<float>, forward<double>);
OL_GRAD(softplus, "(x, grad_y) -> (grad_x)", backward<float>, backward<double>);
OL_GRAD(softplus_grad, "(x, grad_y, grad_grad_x) -> (grad_x, grad_grad_y)", second<float>,
        second<double>);
