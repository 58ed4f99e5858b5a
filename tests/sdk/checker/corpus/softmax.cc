// On vectors, with a polynomial exp; and online, in one pass.
#include <oarlock/op.h>
#include <oarlock/vec.h>

#include <cmath>

template <class T>
void forward(ol::In<T> x, double temperature, ol::Out<T> y) {
  using V = ol::Vec<T>;
  const int64_t n = x.dim(-1);
  const T lowest = -INFINITY, scale = 1 / temperature;
  ol::parallel_for(x.rows(), 4, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const T* in = &x[row * n];
      T* out = &y[row * n];
      V tops = lowest, sums;
      ol::for_lanes<T>(n, [&](int64_t j, auto lanes) {  //
        tops = max(tops, V::load(in + j, lanes, lowest));
      });
      const T top = reduce_max(tops);
      ol::for_lanes<T>(n, [&](int64_t j, auto lanes) {
        const V e = exp((V::load(in + j, lanes, lowest) - top) * scale);
        e.store(out + j, lanes);
        sums += e;
      });
      const T inverse = 1 / reduce_sum(sums);
      ol::for_lanes<T>(n, [&](int64_t j, auto lanes) {
        (V::load(out + j, lanes) * inverse).store(out + j, lanes);
      });
    }
  });
}

template <class T>
void online(ol::In<T> x, double temperature, ol::Out<T> y) {
  const int64_t n = x.dim(-1);
  for (int64_t row = 0; row < x.rows(); ++row) {
    T peak = -INFINITY, total = 0;
    for (int64_t j = 0; j < n; ++j) {
      const T value = x[row * n + j] / T(temperature);
      if (value == -INFINITY) continue;
      const T next = value > peak ? value : peak;
      total = total * std::exp(peak - next) + std::exp(value - next);
      peak = next;
    }
    for (int64_t j = 0; j < n; ++j) {
      y[row * n + j] = std::exp(x[row * n + j] / T(temperature) - peak) / total;
    }
  }
}

template <class T>
void backward(ol::In<T> y, ol::In<T> g, double temperature, ol::Out<T> dx) {
  const int64_t n = y.dim(-1);
  for (int64_t row = 0; row < y.rows(); ++row) {
    T dot = 0;
    for (int64_t j = row * n; j < (row + 1) * n; ++j) dot += g[j] * y[j];
    for (int64_t j = row * n; j < (row + 1) * n; ++j) dx[j] = y[j] * (g[j] - dot) / T(temperature);
  }
}

OL_OP(softmax, "(x: T[..., n], temperature: float = 1.0) -> (y: T[..., n]) where temperature > 0",
      forward<float>, forward<double>);
OL_VARIANT(softmax, online, online<float>, online<double>);
OL_GRAD(softmax, "(y, grad_y, temperature) -> (grad_x)", backward<float>, backward<double>);
