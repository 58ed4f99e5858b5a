// The scalar RMSNorm, with its gradient, that each tool builds in the benchmarks.
#include <oarlock/op.h>

#include <cmath>

template <class T>
T inverse_rms(const T* x, int64_t n, double eps) {
  T squares = 0;
  for (int64_t i = 0; i < n; ++i) squares += x[i] * x[i];
  return 1 / std::sqrt(squares / n + T(eps));
}

template <class T>
void rms_norm(ol::In<T> x, ol::In<T> weight, double eps, ol::Out<T> y) {
  const int64_t n = x.dim(-1);
  for (int64_t at = 0; at < x.size(); at += n) {
    const T scale = inverse_rms(&x[at], n, eps);
    for (int64_t i = 0; i < n; ++i) y[at + i] = x[at + i] * scale * weight[i];
  }
}

template <class T>
void rms_norm_grad(ol::In<T> x, ol::In<T> weight, ol::In<T> grad_y, double eps, ol::Out<T> grad_x,
                   ol::Out<T> grad_weight) {
  const int64_t n = x.dim(-1);
  for (int64_t i = 0; i < n; ++i) grad_weight[i] = 0;
  for (int64_t at = 0; at < x.size(); at += n) {
    const T scale = inverse_rms(&x[at], n, eps);
    T mean = 0;
    for (int64_t i = 0; i < n; ++i) mean += grad_y[at + i] * weight[i] * x[at + i] * scale / n;
    for (int64_t i = 0; i < n; ++i) {
      grad_x[at + i] = scale * (grad_y[at + i] * weight[i] - x[at + i] * scale * mean);
      grad_weight[i] += grad_y[at + i] * x[at + i] * scale;
    }
  }
}

OL_OP(rms_norm, "(x: T[..., n], weight: T[n], eps: float = 1e-6) -> (y: T[..., n]) where n >= 1",
      rms_norm<float>, rms_norm<double>);
OL_GRAD(rms_norm, "(x, weight, grad_y, eps) -> (grad_x, grad_weight)", rms_norm_grad<float>,
        rms_norm_grad<double>);
