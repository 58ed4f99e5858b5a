// Layer, RMS and batch normalisation on CUDA.
#include "detail/axes.h"
#include "detail/cuda/rows.h"

namespace builtin::cuda {

template <class T>
struct NormOfRow {
  const T *x, *weight, *bias;  // the last two may be null
  T* y;
  T eps;
  bool centres;

  template <class S>
  __device__ void operator()(S& share, int64_t offset, int64_t n) const {
    using P = typename S::P;
    T mean = 0;
    if (centres || S::is_whole) {
      Total<T> total;
      share.template for_spans<true>(x + offset, n, [&](int64_t) {
        T sum = 0;
        share.for_values([&](T& value) { sum += value; });
        total += sum;
      });
      mean = centres ? folded_row<Sum>(total.value()) / T(n) : 0;
    }
    // What the deviations add up to is the mean's rounding error, which matters far from zero.
    Total<T> deviations, squares;
    share.for_spans(x + offset, n, [&](int64_t) {
      T sum = 0, square = 0;
      share.for_values([&](T& value) {
        const T deviation = value - mean;
        sum += deviation, square += deviation * deviation;
      });
      deviations += sum, squares += square;
    });
    T sums[] = {deviations.value(), squares.value()};
    fold_row<Sum>(sums);
    const T error = centres ? sums[0] / T(n) : 0;
    const T scale = rsqrt(Max()(sums[1] / T(n) - error * error, T(0)) + eps);

    share.for_spans(x + offset, n, [&](int64_t start) {
      share.for_packs([&](P& pack, int at) {
        const P gains = weight ? P::load(weight + start + at) : P{};
        const P shifts = bias ? P::load(bias + start + at) : P{};
#pragma unroll
        for (int j = 0; j < P::size; ++j) {
          pack[j] = (pack[j] - mean - error) * scale * (weight ? gains[j] : 1) + shifts[j];
        }
        pack.store(y + offset + start + at);
      });
    });
  }
};

template <class T>
void normalise_rows(ol::Shape x, const NormOfRow<T>& body) {
  launch_rows<T>(x.rows(), x.dim(-1), aligned(body.x, body.weight, body.bias, body.y), body);
}

template <class T>
void layer_norm(ol::In<T> x, ol::In<T> weight, ol::In<T> bias, double eps, ol::Out<T> y) {
  normalise_rows<T>(x, {x.data(), weight.data(), bias.data(), y.data(), T(eps), true});
}
OL_CUDA(layer_norm, layer_norm<float>, layer_norm<double>);
ROW_KNOBS(layer_norm);

template <class T>
void rms_norm(ol::In<T> x, ol::In<T> weight, double eps, ol::Out<T> y) {
  normalise_rows<T>(x, {x.data(), weight.data(), nullptr, y.data(), T(eps), false});
}
OL_CUDA(rms_norm, rms_norm<float>, rms_norm<double>);
ROW_KNOBS(rms_norm);

template <class T>
struct NormOfChannel {
  const T *x, *weight, *bias, *mean, *variance;
  T* y;
  T eps;
  Around split;

  __device__ void operator()(int64_t i) const {
    const int64_t c = i / split.inner % split.n;
    y[i] = (x[i] - mean[c]) * (weight[c] * rsqrt(variance[c] + eps)) + bias[c];
  }
};

template <class T>
void batch_norm(ol::In<T> x, ol::In<T> weight, ol::In<T> bias, ol::In<T> mean, ol::In<T> variance,
                double eps, int64_t axis, ol::Out<T> y) {
  launch_each(y.size(), NormOfChannel<T>{x.data(), weight.data(), bias.data(), mean.data(),
                                         variance.data(), y.data(), T(eps), around(x, axis)});
}
CUDA_FORM(batch_norm, batch_norm<float>, batch_norm<double>);

}  // namespace builtin::cuda
