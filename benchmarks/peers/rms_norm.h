// The loops of ../rms_norm.cc on plain pointers, for the peers to wrap.
#pragma once

#include <cmath>
#include <cstdint>

template <class T>
T inverse_rms(const T* x, int64_t n, double eps) {
  T squares = 0;
  for (int64_t i = 0; i < n; ++i) squares += x[i] * x[i];
  return 1 / std::sqrt(squares / n + T(eps));
}

template <class T>
void forward(int64_t size, int64_t n, const T* x, const T* weight, double eps, T* y) {
  for (int64_t at = 0; at < size; at += n) {
    const T scale = inverse_rms(&x[at], n, eps);
    for (int64_t i = 0; i < n; ++i) y[at + i] = x[at + i] * scale * weight[i];
  }
}

template <class T>
void backward(int64_t size, int64_t n, const T* x, const T* weight, const T* grad_y, double eps,
              T* grad_x, T* grad_weight) {
  for (int64_t i = 0; i < n; ++i) grad_weight[i] = 0;
  for (int64_t at = 0; at < size; at += n) {
    const T scale = inverse_rms(&x[at], n, eps);
    T mean = 0;
    for (int64_t i = 0; i < n; ++i) mean += grad_y[at + i] * weight[i] * x[at + i] * scale / n;
    for (int64_t i = 0; i < n; ++i) {
      grad_x[at + i] = scale * (grad_y[at + i] * weight[i] - x[at + i] * scale * mean);
      grad_weight[i] += grad_y[at + i] * x[at + i] * scale;
    }
  }
}
