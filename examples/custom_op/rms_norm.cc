// RMSNorm, y = x / sqrt(mean(x^2) + eps) * weight, over the last axis, with its gradient.
//
// Copy this file and rms_norm_ref.py to start an op of your own. The one source builds for every
// vector target: ol::Vec<T> is as wide as the one being built.
#include <oarlock/op.h>
#include <oarlock/vec.h>

#include <cmath>

namespace {

// A chunk of about this many elements repays waking a thread.
constexpr int64_t kChunkElements = 16384;

// The sum of term(i, lanes) over a row. A partial load fills the lanes past the row with zeros.
template <class T, class Term>
T sum_over_row(int64_t n, Term term) {
  ol::Vec<T> sum;
  ol::for_lanes<T>(n, [&](int64_t i, auto lanes) { sum += term(i, lanes); });
  return reduce_sum(sum);
}

// 1 / sqrt(mean(x^2) + eps)
template <class T>
T inverse_rms(const T* x, int64_t n, double eps) {
  const T squares = sum_over_row<T>(n, [&](int64_t i, auto lanes) {
    const auto value = ol::Vec<T>::load(x + i, lanes);
    return value * value;
  });
  return 1 / std::sqrt(squares / T(n) + T(eps));
}

template <class T>
void rms_norm(ol::In<T> x, ol::In<T> weight, double eps, ol::Out<T> y) {
  using Vec = ol::Vec<T>;
  const int64_t n = x.dim(-1);
  ol::parallel_for(x.rows(), /*grain=*/1 + kChunkElements / n, [&](int64_t begin, int64_t end) {
    const T* w = weight.data();
    for (int64_t row = begin; row < end; ++row) {
      const T* in = x.data() + row * n;
      T* out = y.data() + row * n;
      const T scale = inverse_rms(in, n, eps);
      ol::for_lanes<T>(n, [&](int64_t i, auto lanes) {
        (Vec::load(in + i, lanes) * scale * Vec::load(w + i, lanes)).store(out + i, lanes);
      });
    }
  });
}

// With s = inverse_rms(x), u = x s and g = grad_y weight:
//   grad_x = s (g - u mean(g u))        grad_weight = the sum over rows of grad_y u
template <class T>
void rms_norm_grad(ol::In<T> x, ol::In<T> weight, ol::In<T> grad_y, double eps, ol::Out<T> grad_x,
                   ol::Out<T> grad_weight) {
  using Vec = ol::Vec<T>;
  const int64_t rows = x.rows(), n = x.dim(-1);

  // Threads must not add to one grad_weight, so each block of rows has sums of its own. The blocks
  // depend on the shape alone, and so the result is the same on any number of threads.
  const int64_t block_rows = 32 + kChunkElements / n;
  const int64_t blocks = (rows + block_rows - 1) / block_rows;
  ol::Scratch<T> block_sums(blocks * n);

  ol::parallel_for(blocks, /*grain=*/1, [&](int64_t begin, int64_t end) {
    const T* w = weight.data();
    for (int64_t i = begin * n; i < end * n; ++i) block_sums[i] = 0;
    for (int64_t row = begin * block_rows; row < end * block_rows && row < rows; ++row) {
      const T* in = x.data() + row * n;
      const T* upstream = grad_y.data() + row * n;
      T* out = grad_x.data() + row * n;
      T* sums = block_sums.data() + row / block_rows * n;

      const T scale = inverse_rms(in, n, eps);
      const auto u = [&](int64_t i, auto lanes) { return Vec::load(in + i, lanes) * scale; };
      const auto dy = [&](int64_t i, auto lanes) { return Vec::load(upstream + i, lanes); };
      const auto g = [&](int64_t i, auto lanes) { return dy(i, lanes) * Vec::load(w + i, lanes); };
      const auto gx = [&](int64_t i, auto lanes) { return g(i, lanes) * Vec::load(in + i, lanes); };
      const T mean = sum_over_row<T>(n, gx) * scale / T(n);

      ol::for_lanes<T>(n, [&](int64_t i, auto lanes) {
        ((g(i, lanes) - u(i, lanes) * mean) * scale).store(out + i, lanes);
        fma(dy(i, lanes), u(i, lanes), Vec::load(sums + i, lanes)).store(sums + i, lanes);
      });
    }
  });

  // An output starts uninitialised, so it is written even when there are no rows.
  for (int64_t i = 0; i < n; ++i) grad_weight[i] = 0;
  for (int64_t block = 0; block < blocks; ++block) {
    for (int64_t i = 0; i < n; ++i) grad_weight[i] += block_sums[block * n + i];
  }
}

}  // namespace

OL_OP(rms_norm, "(x: T[..., n], weight: T[n], eps: float = 1e-6) -> (y: T[..., n]) where n >= 1",
      rms_norm<float>, rms_norm<double>);
OL_GRAD(rms_norm, "(x, weight, grad_y, eps) -> (grad_x, grad_weight)", rms_norm_grad<float>,
        rms_norm_grad<double>);
