// Layer, RMS and batch normalisation.
#include "detail/axes.h"
#include "detail/dtypes.h"
#include "detail/elementwise/elementwise.h"
#include "detail/reduction/fold.h"

namespace builtin {

inline float scalar_sqrt(float x) { return __builtin_sqrtf(x); }
inline double scalar_sqrt(double x) { return __builtin_sqrt(x); }

// Calls function(x_row, y_row, n) on each row.
template <class T, class F>
void for_rows(ol::In<T> x, ol::Out<T> y, F function) {
  const int64_t n = x.dim(-1);
  ol::parallel_for(x.rows(), tasks_in(1 << 14, n + 32), [=](int64_t begin, int64_t end) {
    const F local = function;  // which no store can alias
    for (int64_t row = begin; row < end; ++row) local(&x[row * n], &y[row * n], n);
  });
}

template <class T>
void layer_norm(ol::In<T> x, ol::In<T> weight, ol::In<T> bias, double eps, ol::Out<T> y) {
  using V = ol::Vec<T>;
  const T *weights = weight.data(), *biases = bias.data(), share = T(1) / x.dim(-1);
  for_rows(x, y, [=](const T* from, T* to, int64_t n) {
    // Summed as offsets from one of its elements, a row far from zero keeps its digits. Should that
    // element prove to be an outlier, the mean serves in its place.
    T mean = from[0], variance;
    for (int attempt = 0; attempt < 2; ++attempt) {
      const auto centred = [&](int64_t i, auto lanes) { return V::load(from + i, lanes) - mean; };
      const T offset = share * fold<Sum, T>(n, centred);
      mean += offset;
      const T squares = fold<Sum, T>(n, [&](int64_t i, auto lanes) {
        // A short row is in the cache by now, so memory can meanwhile serve the next two passes.
        if (n <= 2048) __builtin_prefetch(to + i, 1), __builtin_prefetch(from + n + i);
        return centred(i, lanes) * centred(i, lanes);
      });
      variance = share * squares;
      if (offset * offset <= 16 * variance) break;
    }
    const T scale = 1 / scalar_sqrt(variance + T(eps));
    store_all<T>(to, n, [&](int64_t i, auto lanes) {
      V v = (V::load(from + i, lanes) - mean) * scale;
      if (weights) v *= V::load(weights + i, lanes);
      return biases ? v + V::load(biases + i, lanes) : v;
    });
  });
}
// `(x - mean) / sqrt(variance + eps) * weight + bias`, where the mean and the variance are taken
// over the last axis. ONNX: LayerNormalization.
OL_OP(layer_norm,
      "(x: T[..., n], weight: T[n] | None = None, bias: T[n] | None = None, eps: float = 1e-5)"
      " -> (y: reuses(x) T[..., n]) where eps >= 0",
      FLOATS(layer_norm));

template <class T>
void rms_norm(ol::In<T> x, ol::In<T> weight, double eps, ol::Out<T> y) {
  using V = ol::Vec<T>;
  const T *weights = weight.data(), share = T(1) / x.dim(-1);
  for_rows(x, y, [=](const T* from, T* to, int64_t n) {
    const T squares = fold<Sum, T>(n, [&](int64_t i, auto lanes) {
      const V v = V::load(from + i, lanes);
      return v * v;
    });
    const T scale = 1 / scalar_sqrt(share * squares + T(eps));
    store_all<T>(to, n, [&](int64_t i, auto lanes) {
      const V v = V::load(from + i, lanes) * scale;
      return weights ? v * V::load(weights + i, lanes) : v;
    });
  });
}
// `x / sqrt(mean(x * x) + eps) * weight`, where the mean is taken over the last axis.
// ONNX: RMSNormalization.
OL_OP(rms_norm,
      "(x: T[..., n], weight: T[n] | None = None, eps: float = 1e-6) -> (y: reuses(x) T[..., n])"
      " where eps >= 0",
      FLOATS(rms_norm));

void batch_norm_shape(ol::Shape x, ol::Shape weight, ol::Shape, ol::Shape, ol::Shape, double,
                      int64_t axis, ol::OutShape y) {
  OL_CHECK(x.dim(axis) == weight.size(), "weight has shape ", weight, ", expected (", x.dim(axis),
           ",) from axis ", axis, " of x, which has shape ", x);
  y.set(x);
}

template <class T>
void batch_norm(ol::In<T> x, ol::In<T> weight, ol::In<T> bias, ol::In<T> mean, ol::In<T> variance,
                double eps, int64_t axis, ol::Out<T> y) {
  const ol::Scratch<T> scale(weight.size());
  for (int64_t i = 0; i < scale.size(); ++i) {
    scale[i] = weight[i] / scalar_sqrt(variance[i] + T(eps));
  }
  ol::Dims channels = weight;
  for (int i = axis_index(axis, x.rank()); i + 1 < x.rank(); ++i) channels.push_back(1);
  auto affine = [](auto v, auto centre, auto gain, auto shift) {
    return fma(v - centre, gain, shift);
  };
  for_tiles<4>({x, {mean.data(), channels}, {scale.data(), channels}, {bias.data(), channels}}, y,
               kLightGrain, vector_kernel<T, T, decltype(affine), 0, 1, 2, 3>, &affine);
}
// `(x - mean) / sqrt(variance + eps) * weight + bias`. The statistics are inputs, with one value
// for each channel along `axis`. ONNX: BatchNormalization, in inference mode.
OL_OP(batch_norm,
      "(x: T[?], weight: T[c], bias: T[c], mean: T[c], variance: T[c], eps: float = 1e-5,"
      " axis: int = -1) -> (y: reuses(x) T[?]) along(x, axis)"
      " where eps >= 0, axis >= -rank(x), axis < rank(x)",
      FLOATS(batch_norm));
OL_SHAPE(batch_norm, batch_norm_shape);

}  // namespace builtin

#ifndef OL_INFERENCE_ONLY
#include "gradients/normalization.h"
#endif
