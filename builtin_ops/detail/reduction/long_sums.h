// Keeps the digits of a sum of very many terms. Adding terms one by one rounds at the size of the
// total each time, so kernels add only a short chain of them that way, and total the chains in
// float64.
#pragma once

#include <oarlock/op.h>

namespace builtin {

// A float32 chain of this many equal terms, the worst case, is right to about 4e-6.
inline constexpr int64_t kLongestChain = 256;

// The float64 totals of some rows of sums, which start at zero.
class Totals {
 public:
  Totals(int64_t rows, int64_t columns) : columns_(columns), totals_(rows * columns) { clear(); }

  void clear() const {
    for (int64_t i = 0; i < totals_.size(); ++i) totals_[i] = 0;
  }
  // The row's totals are first multiplied by `fade`.
  template <class T>
  void add(int64_t row, const T* sums, double fade = 1) const {
    double* const to = totals_.data() + row * columns_;
    for (int64_t i = 0; i < columns_; ++i) to[i] = to[i] * fade + sums[i];
  }
  template <class T>
  void store(int64_t row, T* y, double divisor = 1) const {
    const double* const from = totals_.data() + row * columns_;
    for (int64_t i = 0; i < columns_; ++i) y[i] = T(from[i] / divisor);
  }

 private:
  int64_t columns_;
  ol::Scratch<double> totals_;
};

}  // namespace builtin
