// Softmax and its logarithm on CUDA.
#include "detail/axes.h"
#include "detail/cuda/rows.h"

namespace builtin::cuda {

// A NaN need not win here: it reaches every result through the sum.
struct Larger : Max {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return fmax(a, b);
  }
};

template <class T>
struct SoftmaxOfRow {
  const T* x;
  T* y;
  bool logarithm;

  template <class S>
  __device__ void operator()(S& share, int64_t offset, int64_t n) const {
    T top = kLowest<T>, sum = 0;
    Total<T> of_spans;
    share.template for_spans<true>(x + offset, n, [&](int64_t) {
      const T before = top;
      share.for_values([&](T& value) { top = fmax(top, value); });
      if constexpr (!S::is_whole) {
        // A running sum, relative to the largest so far, saves a pass over memory.
        const T base = top == kLowest<T> ? 0 : top;
        of_spans *= exp(before - base);
        share.for_values([&](T& value) { of_spans += exp(value - base); });
      }
    });
    const T own_top = top;
    top = folded_row<Larger>(top);
    if constexpr (S::is_whole) {
      share.for_values([&](T& value) {
        const T power = exp(value - top);
        sum += power;
        if (!logarithm) value = power;
      });
    } else {
      sum = of_spans.value() * exp(own_top - top);
    }
    sum = folded_row<Sum>(sum);

    const T last = logarithm ? log(sum) : 1 / sum;
    share.for_spans(x + offset, n, [&](int64_t start) {
      share.for_values([&](T& value) {
        value = logarithm ? value - top - last : (S::is_whole ? value : exp(value - top)) * last;
      });
      share.for_packs([&](typename S::P& pack, int at) { pack.store(y + offset + start + at); });
    });
  }
};

// Along any axis but the last, neighbouring threads take neighbouring columns.
template <class T>
struct SoftmaxOfColumn {
  const T* x;
  T* y;
  Around split;
  bool logarithm;

  __device__ void operator()(int64_t task) const {
    const int64_t step = split.inner, first = task / step * split.n * step + task % step;
    const int64_t end = first + split.n * step;
    T top = kLowest<T>;
    for (int64_t i = first; i < end; i += step) top = fmax(top, x[i]);
    double sum = 0;
    for (int64_t i = first; i < end; i += step) sum += exp(x[i] - top);
    const T last = logarithm ? log(T(sum)) : 1 / T(sum);
    for (int64_t i = first; i < end; i += step) {
      y[i] = logarithm ? x[i] - top - last : exp(x[i] - top) * last;
    }
  }
};

template <class T, bool kLogarithm>
void softmax(ol::In<T> x, int64_t axis, ol::Out<T> y) {
  const Around split = around(x, axis);
  if (split.inner > 1) {
    return launch_each(split.outer * split.inner,
                       SoftmaxOfColumn<T>{x.data(), y.data(), split, kLogarithm});
  }
  launch_rows<T>(split.outer, split.n, aligned(x.data(), y.data()),
                 SoftmaxOfRow<T>{x.data(), y.data(), kLogarithm});
}
OL_CUDA(softmax, softmax<float, false>, softmax<double, false>);
ROW_KNOBS(softmax);

OL_CUDA(log_softmax, softmax<float, true>, softmax<double, true>);
ROW_KNOBS(log_softmax);

}  // namespace builtin::cuda
