// The matrix products that gradients are made of.
#pragma once

#include "../detail/gemm/batch.h"
#include "unbroadcast.h"

namespace builtin {

// A batch of dense matrices, which are stored by rows or, if transposed, by columns.
template <class T>
struct Factor {
  const T* data;
  int64_t rows, columns;
  bool transposed = false;

  Factor transpose() const { return {data, columns, rows, !transposed}; }
  gemm::Matrix<T> matrix() const { return {data, transposed ? rows : columns, transposed}; }
};

// y = a b, by the micro-kernel alone, so that a family without thin products compiles none. The op
// has the knobs `depth` and `block_kib`.
template <class T>
[[gnu::noinline]] void product(Factor<T> a, Factor<T> b, T* y) {
  const int64_t m = a.rows, n = b.columns, k = a.columns;
  if (m * n == 0 || k == 0) return set_to_zero(y, m * n);
  const gemm::Batch<T> batch{{1, m, n, k}, {{}, {{}, {}}}, a.matrix(), b.matrix(), {y}};
  if (a.transposed && m > 256)
    return gemm::multiply_transposed<T>(gemm::default_tile<T>(), batch, nullptr);
  gemm::multiply_tiled<T>(gemm::default_tile<T>(), batch, nullptr);
}

template <class T>
void add_to(T* __restrict y, const T* __restrict x, int64_t n) {
  ol::for_lanes<T>(n, [=](int64_t i, auto lanes) {
    (ol::Vec<T>::load(y + i, lanes) + ol::Vec<T>::load(x + i, lanes)).store(y + i, lanes);
  });
}

// Makes y the sum of `count` arrays. Each is written to `next()`, and then `add` is called.
template <class T>
class ArraySum {
 public:
  ArraySum(T* y, int64_t size, int64_t count)
      : y_(y), count_(count), term_(count > 1 ? size : 0), totals_(count > kLongestChain, size) {
    if (count == 0) set_to_zero(y, size);
  }

  T* next() const { return added_ % kLongestChain ? term_.data() : y_; }
  void add() {
    if (added_++ % kLongestChain) add_to(y_, term_.data(), term_.size());
    if (count_ <= kLongestChain) return;
    if (added_ % kLongestChain == 0 || added_ == count_) totals_.add(0, y_);
    if (added_ == count_) totals_.store(0, y_);
  }

 private:
  T* y_;
  int64_t count_, added_ = 0;
  ol::Scratch<T> term_;
  Totals totals_;
};

}  // namespace builtin
