// Scalar, with serial sums and 1 / sqrt.
#include <oarlock/op.h>

#include <cmath>

template <class T>
T inverse_rms(const T* row, int64_t n, double eps) {
  T squares = 0;
  for (int64_t j = 0; j < n; ++j) squares += row[j] * row[j];
  return 1 / std::sqrt(squares / n + T(eps));
}

template <class T>
void forward(ol::In<T> x, ol::In<T> weight, double eps, ol::Out<T> y) {
  const int64_t n = x.dim(-1);
  ol::parallel_for(x.rows(), 8, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const T scale = inverse_rms(&x[i * n], n, eps);
      for (int64_t j = 0; j < n; ++j) y[i * n + j] = x[i * n + j] * scale * weight[j];
    }
  });
}

template <class T>
void backward(ol::In<T> x, ol::In<T> weight, ol::In<T> g, double eps, ol::Out<T> dx,
              ol::Out<T> dw) {
  const int64_t n = x.dim(-1);
  for (int64_t j = 0; j < n; ++j) dw[j] = 0;
  const auto rows = [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const T r = inverse_rms(&x[i * n], n, eps);
      T dot = 0;
      for (int64_t j = 0; j < n; ++j) dot += g[i * n + j] * weight[j] * x[i * n + j];
      for (int64_t j = 0; j < n; ++j) {
        dx[i * n + j] = r * (g[i * n + j] * weight[j] - x[i * n + j] * r * r * dot / n);
        dw[j] += g[i * n + j] * x[i * n + j] * r;
      }
    }
  };
  rows(0, x.rows());
}

OL_OP(rms_norm,
      "(x: T[..., n], weight: T[n], eps: float = 1e-6) -> (y: T[..., n]) where n >= 1, eps > 0",
      forward<float>, forward<double>);
OL_GRAD(rms_norm, "(x, weight, grad_y, eps) -> (grad_x, grad_weight)", backward<float>,
        backward<double>);
