// Welford's update, or two passes and one multiply-add. The gradient reads saved statistics.
#include <oarlock/op.h>

#include <cmath>

template <class T, bool kWelford>
void forward(ol::In<T> x, ol::In<T> weight, ol::In<T> bias, double eps, ol::Out<T> y,
             ol::Out<T> means, ol::Out<T> scales) {
  const int64_t n = x.dim(1);
  for (int64_t i = 0; i < x.dim(0); ++i) {
    const T* row = &x[i * n];
    T mean = 0, squares = 0;
    if (kWelford) {
      for (int64_t j = 0; j < n; ++j) {
        const T delta = row[j] - mean;
        mean += delta / (j + 1);
        squares += delta * (row[j] - mean);
      }
    } else {
      for (int64_t j = 0; j < n; ++j) mean += row[j];
      mean *= T(1) / n;
      for (int64_t j = 0; j < n; ++j) squares += (row[j] - mean) * (row[j] - mean);
    }
    const T scale = 1 / std::sqrt(squares / n + T(eps)), shift = -mean * scale;
    for (int64_t j = 0; j < n; ++j) {
      const T normal = kWelford ? (row[j] - mean) * scale : row[j] * scale + shift;
      y[i * n + j] = normal * weight[j] + (bias ? bias[j] : 0);
    }
    if (means) means[i] = mean;
    if (scales) scales[i] = scale;
  }
}

template <class T>
void backward(ol::In<T> x, ol::In<T> weight, ol::In<T> means, ol::In<T> scales, ol::In<T> g,
              ol::Out<T> dx, ol::Out<T> dw, ol::Out<T> db) {
  const int64_t n = x.dim(1);
  for (int64_t j = 0; j < dw.size(); ++j) dw[j] = 0;
  for (int64_t j = 0; j < db.size(); ++j) db[j] = 0;
  for (int64_t i = 0; i < x.dim(0); ++i) {
    const auto normal = [&](int64_t j) { return (x[i * n + j] - means[i]) * scales[i]; };
    T sum = 0, dot = 0;
    for (int64_t j = 0; j < n; ++j) {
      sum += g[i * n + j] * weight[j];
      dot += g[i * n + j] * weight[j] * normal(j);
    }
    for (int64_t j = 0; j < n; ++j) {
      dx[i * n + j] = scales[i] * (g[i * n + j] * weight[j] - sum / n - normal(j) * dot / n);
      if (dw) dw[j] += g[i * n + j] * normal(j);
      if (db) db[j] += g[i * n + j];
    }
  }
}

OL_OP(layer_norm,
      "(x: T[m, n], weight: T[n], bias: T[n] | None = None, eps: float = 1e-5)"
      " -> (y: T[m, n], mean: saved T[m], scale: saved T[m]) where n >= 1, eps > 0",
      forward<float, true>, forward<double, true>);
OL_VARIANT(layer_norm, two_pass, forward<float, false>, forward<double, false>);
OL_GRAD(layer_norm,
        "(x, weight, mean, scale, grad_y) -> (grad_x, grad_weight | None, grad_bias | None)",
        backward<float>, backward<double>);
