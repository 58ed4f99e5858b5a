// The loss cancels to nothing where the model is sure, and so does its gradient.
#include <oarlock/op.h>

#include <cmath>

template <class T>
T log_sum_exp(const T* row, int64_t n) {
  T top = row[0], total = 0;
  for (int64_t j = 1; j < n; ++j) top = row[j] > top ? row[j] : top;
  for (int64_t j = 0; j < n; ++j) total += std::exp(row[j] - top);
  return top + std::log(total);
}

template <class T>
void forward(ol::In<T> x, ol::In<int32_t> labels, ol::Out<T> loss) {
  const int64_t n = x.dim(1);
  for (int64_t i = 0; i < loss.size(); ++i) {
    loss[i] = log_sum_exp(&x[i * n], n) - x[i * n + labels[i]];
  }
}

template <class T>
void backward(ol::In<T> x, ol::In<int32_t> labels, ol::In<T> g, ol::Out<T> dx) {
  const int64_t n = x.dim(1);
  for (int64_t i = 0; i < g.size(); ++i) {
    const T shift = log_sum_exp(&x[i * n], n);
    for (int64_t j = 0; j < n; ++j) {
      dx[i * n + j] = g[i] * (std::exp(x[i * n + j] - shift) - (j == labels[i]));
    }
  }
}

OL_OP(cross_entropy, "(x: T[m, n], labels: i32[m]) -> (loss: T[m]) where n >= 1", forward<float>,
      forward<double>);
OL_GRAD(cross_entropy, "(x, labels, grad_loss) -> (grad_x)", backward<float>, backward<double>);
