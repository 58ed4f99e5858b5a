// The gradients of the normalisations.
#pragma once

#include "../detail/reduction/column_sums.h"
#include "unbroadcast.h"

namespace builtin {

// Not inlined, so that one loop serves each of a row's means.
template <class T>
[[gnu::noinline]] T mean_of_products(const T* a, const T* b, int64_t n) {
  using V = ol::Vec<T>;
  const auto term = [=](int64_t i, auto lanes) {
    return b ? V::load(a + i, lanes) * V::load(b + i, lanes) : V::load(a + i, lanes);
  };
  return fold<Sum, T>(n, term) / T(n);
}

// With u the normalised row, s its scale and h = weight * grad_y: s (h - mean(h) - u mean(h u)).
// Without centring, the mean of h drops out too.
template <class T>
void normalized_grad(bool centres, ol::In<T> x, ol::In<T> weight, ol::In<T> grad_y, double eps,
                     ol::Out<T> grad_x, ol::Out<T> grad_weight, double* totals) {
  const int64_t n = x.dim(-1);
  column_sums(x.rows(), n, 2 * n, totals, [&](int64_t begin, int64_t end, double* sums) {
    const ol::Scratch<T> buffer(2 * n);
    T* const __restrict u = buffer.data(), * const __restrict h = u + n;
    for (int64_t row = begin; row < end; ++row) {
      const T *const from = &x[row * n], *const g = &grad_y[row * n];
      // The second centring takes out what the rounding of the first mean has left.
      const T mean = centres ? mean_of_products<T>(from, nullptr, n) : 0;
      for (int64_t i = 0; i < n; ++i) u[i] = from[i] - mean;
      const T rest = centres ? mean_of_products<T>(u, nullptr, n) : 0;
      for (int64_t i = 0; i < n; ++i) u[i] -= rest;
      const T scale = T(1 / __builtin_sqrt(mean_of_products(u, u, n) + eps));
      for (int64_t i = 0; i < n; ++i) u[i] *= scale;
      for (int64_t i = 0; i < n; ++i) sums[i] += g[i] * u[i], sums[n + i] += g[i];
      if (!grad_x) continue;
      if (weight) {
        for (int64_t i = 0; i < n; ++i) h[i] = g[i] * weight[i];
      }
      const T* const scaled = weight ? h : g;
      const T shift = centres ? mean_of_products<T>(scaled, nullptr, n) : 0;
      const T along = mean_of_products(scaled, u, n);
      T* const to = &grad_x[row * n];
      for (int64_t i = 0; i < n; ++i) to[i] = scale * (scaled[i] - shift - u[i] * along);
    }
  });
  store_sums(totals, grad_weight);
}

template <class T>
void layer_norm_grad(ol::In<T> x, ol::In<T> weight, ol::In<T> grad_y, double eps, ol::Out<T> grad_x,
                     ol::Out<T> grad_weight, ol::Out<T> grad_bias) {
  const ol::Scratch<double> totals(2 * x.dim(-1));
  normalized_grad(/*centres=*/true, x, weight, grad_y, eps, grad_x, grad_weight, totals.data());
  store_sums(totals.data() + x.dim(-1), grad_bias);
}
OL_GRAD(layer_norm,
        "(x, weight, grad_y, eps) -> (grad_x | None, grad_weight | None, grad_bias | None)",
        FLOATS(layer_norm_grad));

template <class T>
void rms_norm_grad(ol::In<T> x, ol::In<T> weight, ol::In<T> grad_y, double eps, ol::Out<T> grad_x,
                   ol::Out<T> grad_weight) {
  const ol::Scratch<double> totals(2 * x.dim(-1));
  normalized_grad(/*centres=*/false, x, weight, grad_y, eps, grad_x, grad_weight, totals.data());
}
OL_GRAD(rms_norm, "(x, weight, grad_y, eps) -> (grad_x | None, grad_weight | None)",
        FLOATS(rms_norm_grad));

template <class V>
V centred_product(V x, V centre, V factor) {
  return (x - centre) * factor;
}

// The statistics are given, so each channel is an affine map.
template <class T>
void batch_norm_grad(ol::In<T> x, ol::In<T> weight, ol::In<T> mean, ol::In<T> variance,
                     ol::In<T> grad_y, double eps, int64_t axis, ol::Out<T> grad_x,
                     ol::Out<T> grad_weight, ol::Out<T> grad_bias) {
  check_shape("weight", weight, {{x.dim(axis)}});
  check_shape("grad_y", grad_y, x);
  ol::Dims channels = weight;
  for (int i = axis_index(axis, x.rank()); i + 1 < x.rank(); ++i) channels.push_back(1);
  const auto multiply = [&](const Operand(&in)[3], T* to) {
    for_tiles(in, x, to, sizeof(T), kLightGrain, term_kernel<T, centred_product>, nullptr);
  };
  sum_terms(x, grad_weight.data(), channels,
            [&](T* terms) { multiply({x, {mean.data(), channels}, grad_y}, terms); });
  if (grad_bias) sum_to(grad_y.data(), x, grad_bias.data(), channels);
  const ol::Scratch<T> gains(weight.size());
  for (int64_t i = 0; i < gains.size(); ++i) {
    const T scale = T(1 / __builtin_sqrt(variance[i] + eps));
    gains[i] = weight[i] * scale;
    if (grad_weight) grad_weight[i] *= scale;
  }
  const T zero = 0;
  if (grad_x.size()) multiply({grad_y, {&zero, {}}, {gains.data(), channels}}, grad_x.data());
}
OL_GRAD(batch_norm,
        "(x, weight, mean, variance, grad_y, eps, axis)"
        " -> (grad_x | None, grad_weight | None, grad_bias | None)",
        FLOATS(batch_norm_grad));

}  // namespace builtin
