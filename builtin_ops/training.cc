// Ops used only in training: a loss, dropout, and batch normalisation with the batch's statistics.
#include "detail/dtypes.h"
#include "detail/reduction/column_sums.h"
#include "detail/reduction/fold.h"

namespace builtin {

// A row of logits as its largest one, and the sum of exp(logit - top).
template <class T>
struct Partition {
  T top, total;

  Partition(const T* logits, int64_t n) {
    using V = ol::Vec<T>;
    top = fold<Max, T>(n, [&](int64_t i, auto lanes) { return V::load(logits + i, lanes); });
    total = fold<Sum, T>(
        n, [&](int64_t i, auto lanes) { return exp(V::load(logits + i, lanes, top) - top); });
  }
};

inline int64_t checked_label(int64_t label, int64_t classes) {
  OL_CHECK(label >= 0 && label < classes, "a label is ", label, ", expected 0 to ", classes - 1);
  return label;
}

template <class T, class I>
void cross_entropy(ol::In<T> logits, ol::In<I> labels, ol::Out<T> loss) {
  const int64_t n = logits.dim(-1);
  double total;
  column_sums(labels.size(), 4 * n + 32, 1, &total, [&](int64_t row, int64_t end, double* sum) {
    for (; row < end; ++row) {
      const Partition<T> z(&logits[row * n], n);
      const double chosen = logits[row * n + checked_label(labels[row], n)];
      *sum += (z.top - chosen) + __builtin_log(z.total);
    }
  });
  loss[0] = T(total / double(labels.size()));
}

template <class T, class I>
void cross_entropy_grad(ol::In<T> logits, ol::In<I> labels, ol::In<T> grad_loss,
                        ol::Out<T> grad_logits) {
  using V = ol::Vec<T>;
  const int64_t n = logits.dim(-1);
  const T share = grad_loss[0] / T(labels.size());
  ol::parallel_for(labels.size(), tasks_in(1 << 12, n + 16), [&](int64_t row, int64_t end) {
    for (; row < end; ++row) {
      const T* const from = &logits[row * n];
      T* const to = &grad_logits[row * n];
      const Partition<T> z(from, n);
      ol::for_lanes<T>(n, [&](int64_t i, auto lanes) {
        (exp(V::load(from + i, lanes, z.top) - z.top) * (share / z.total)).store(to + i, lanes);
      });
      to[checked_label(labels[row], n)] -= share;
    }
  });
}
#define BY_LABELS(kernel, T) kernel<T, int64_t>, kernel<T, int32_t>, kernel<T, uint8_t>
// The cross-entropy loss: the mean over the batch of `-log_softmax(logits)[label]`. A label out of
// range is an error.
OL_OP(cross_entropy, "(logits: T[..., c], labels: I[...]) -> (loss: T[]) where c >= 1",
      BY_LABELS(cross_entropy, float), BY_LABELS(cross_entropy, double));
OL_GRAD(cross_entropy, "(logits, labels, grad_loss) -> (grad_logits)",
        BY_LABELS(cross_entropy_grad, float), BY_LABELS(cross_entropy_grad, double));

// MurmurHash3's finaliser, a bijection in which each bit of x turns about half of the result's.
inline uint32_t mix(uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

// An element's draw depends on its index and the seed alone, so no mask is kept for the gradient.
template <class T>
void dropout(ol::In<T> x, ol::In<int64_t> seed, double rate, ol::Out<T> y) {
  const uint32_t low = mix(uint32_t(seed[0]) + 0x9e3779b9u);
  const uint32_t high = mix(uint32_t(uint64_t(seed[0]) >> 32) ^ low);
  const uint32_t threshold = uint32_t(rate * 0x1p32);
  const T gain = T(1 / (1 - rate));
  ol::parallel_for(x.size(), 1 << 13, [=](int64_t begin, int64_t end) {
    const T* const from = x.data();
    T* const to = y.data();
    for (int64_t i = begin; i < end; ++i) {
      const uint32_t draw = mix(mix(uint32_t(i) + low) ^ (high + uint32_t(i >> 32)));
      to[i] = from[i] * (draw < threshold ? T(0) : gain);
    }
  });
}
// Multiplies each element by 0 with probability `rate`, and otherwise by `1 / (1 - rate)`. The same
// seed drops the same elements, on any machine and with any number of threads.
OL_OP(dropout,
      "(x: T[...], seed: host i64[], rate: float = 0.5) -> (y: reuses(x) T[...])"
      " where 0 <= rate < 1",
      FLOATS(dropout));
OL_GRAD(dropout, "(grad_y, seed, rate) -> (grad_x)", FLOATS(dropout));

// A float's offset from the first row, and its square, are all but exact in float64, so one pass
// gives both moments. A double's are not, so they are taken again, around the mean.
template <class T>
void channel_moments(ol::In<T> x, double* __restrict mean, double* __restrict variance) {
  const int64_t rows = x.rows(), c = x.dim(-1);
  const ol::Scratch<double> totals(2 * c);
  for (int64_t i = 0; i < c; ++i) mean[i] = rows ? x[i] : 0;
  for (int pass = 0; pass < (sizeof(T) == 4 ? 1 : 2); ++pass) {
    column_sums(rows, c, 2 * c, totals.data(), [=](int64_t row, int64_t end, double* sums) {
      for (; row < end; ++row) {
        const T* const from = x.data() + row * c;
        for (int64_t i = 0; i < c; ++i) {
          const double offset = from[i] - mean[i];
          sums[i] += offset, sums[c + i] += offset * offset;
        }
      }
    });
    for (int64_t i = 0; i < c; ++i) {
      const double offset = totals[i] / rows, spread = totals[c + i] / rows - offset * offset;
      mean[i] += offset, variance[i] = spread < 0 ? 0 : spread;
    }
  }
}

// y = (x - centre) * gain + shift for each channel, and also + factor * g if there is a g. The
// constants are rows of one array.
template <class T>
void per_channel(ol::In<T> x, const T* constants, const T* g, ol::Out<T> y) {
  using V = ol::Vec<T>;
  const int64_t c = x.dim(-1);
  ol::parallel_for(x.rows(), tasks_in(1 << 14, c), [=](int64_t row, int64_t end) {
    for (; row < end; ++row) {
      ol::for_lanes<T>(c, [=](int64_t i, auto lanes) {
        const auto constant = [=](int k) { return V::load(constants + k * c + i, lanes); };
        const int64_t at = row * c + i;
        const V v = fma(V::load(&x[at], lanes) - constant(0), constant(1), constant(2));
        (g ? fma(V::load(g + at, lanes), constant(3), v) : v).store(&y[at], lanes);
      });
    }
  });
}

template <class T>
void batch_norm_train(ol::In<T> x, ol::In<T> weight, ol::In<T> bias, double eps, ol::Out<T> y,
                      ol::Out<T> mean, ol::Out<T> variance) {
  const int64_t c = x.dim(-1);
  const ol::Scratch<double> means(c), variances(c);
  channel_moments(x, means.data(), variances.data());
  store_sums(means.data(), mean), store_sums(variances.data(), variance);
  const ol::Scratch<T> constants(3 * c);
  for (int64_t i = 0; i < c; ++i) {
    const double gain = weight[i] / __builtin_sqrt(variances[i] + eps);
    constants[i] = mean[i], constants[c + i] = T(gain);
    constants[2 * c + i] = T(bias[i] + (mean[i] - means[i]) * gain);
  }
  per_channel<T>(x, constants.data(), nullptr, y);
}

// With u the normalised x and s its scale: weight s (g - mean(g) - u mean(g u)).
template <class T>
void batch_norm_train_grad(ol::In<T> x, ol::In<T> weight, ol::In<T> mean, ol::In<T> variance,
                           ol::In<T> grad_y, double eps, ol::Out<T> grad_x, ol::Out<T> grad_weight,
                           ol::Out<T> grad_bias) {
  const int64_t rows = x.rows(), c = x.dim(-1);
  const ol::Scratch<double> totals(3 * c);
  column_sums(rows, c, 3 * c, totals.data(),
              [=](int64_t row, int64_t end, double* __restrict sums) {
                for (; row < end; ++row) {
                  const T *const from = x.data() + row * c, *const g = grad_y.data() + row * c;
                  for (int64_t i = 0; i < c; ++i) {
                    const double offset = from[i] - mean[i];
                    sums[i] += g[i], sums[c + i] += g[i] * offset, sums[2 * c + i] += offset;
                  }
                }
              });
  store_sums(totals.data(), grad_bias);
  const ol::Scratch<T> constants(4 * c);
  for (int64_t i = 0; i < c; ++i) {
    // `rest` is what the rounding of the mean has left of it.
    const double scale = 1 / __builtin_sqrt(variance[i] + eps), rest = totals[2 * c + i] / rows;
    const double along = rows ? (totals[c + i] - rest * totals[i]) * scale : 0;
    if (grad_weight) grad_weight[i] = T(along);
    const double factor = weight[i] * scale, gain = -factor * scale * along / rows;
    constants[i] = mean[i], constants[c + i] = T(gain), constants[3 * c + i] = T(factor);
    constants[2 * c + i] = T(-factor * totals[i] / rows - rest * gain);
  }
  if (grad_x) per_channel<T>(x, constants.data(), grad_y.data(), grad_x);
}
// `batch_norm` with the channels on the last axis, using the mean and the variance of `x` itself.
// It also returns both. The variance is the biased one, which divides by the number of values. The
// gradient flows only through `y`.
OL_OP(batch_norm_train,
      "(x: T[..., c], weight: T[c], bias: T[c], eps: float = 1e-5)"
      " -> (y: T[..., c], mean: T[c], variance: T[c]) where eps >= 0",
      FLOATS(batch_norm_train));
OL_GRAD(batch_norm_train,
        "(x, weight, mean, variance, grad_y, eps)"
        " -> (grad_x | None, grad_weight | None, grad_bias | None)",
        FLOATS(batch_norm_train_grad));

}  // namespace builtin
