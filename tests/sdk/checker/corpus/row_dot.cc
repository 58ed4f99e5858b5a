// exp(a[i] . b[i] / n) for each row of two views. The gradient reads the result.
#include <oarlock/op.h>

#include <cmath>

void row_dot(ol::In<float> a, ol::In<float> b, ol::Out<float> y) {
  const int64_t n = a.dim(1);
  for (int64_t i = 0; i < y.size(); ++i) {
    const float *left = &a[i * a.stride(0)], *right = &b[i * b.stride(0)];
    float sum = 0;
    for (int64_t j = 0; j < n; ++j) sum += left[j * a.stride(1)] * right[j];
    y[i] = std::exp(sum / n);
  }
}

void row_dot_grad(ol::In<float> b, ol::In<float> y, ol::In<float> g, ol::Out<float> da) {
  const int64_t n = b.dim(1);
  for (int64_t i = 0; i < y.size(); ++i) {
    for (int64_t j = 0; j < n; ++j) da[i * n + j] = g[i] * y[i] * b.row(i)[j] / n;
  }
}

OL_OP(row_dot, "(a: strided(all) f32[m, n], b: strided f32[m, n]) -> (y: f32[m]) where n >= 1",
      row_dot);
OL_GRAD(row_dot, "(b, y, grad_y) -> (grad_a)", row_dot_grad);
