// Sums over the rows of a tensor, in float64, and in an order that no number of threads changes.
#pragma once

#include "../dims.h"

namespace builtin {

// Gives `width` sums in `totals`. add(begin, end, sums) adds those rows' terms to zeroed sums, and
// a row costs it about `row_size` elements.
template <class Add>
void column_sums(int64_t rows, int64_t row_size, int64_t width, double* totals, Add add) {
  constexpr int64_t kMostParts = 16, kPartElements = 1 << 14, kLine = 64 / sizeof(double);
  const int64_t parts = clamped(rows * row_size / kPartElements, 1, least(kMostParts, rows));
  const int64_t stride = round_up(width, kLine);
  const ol::Scratch<double> partial(parts * stride);
  ol::parallel_for(parts, 1, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      double* const sums = partial.data() + part * stride;
      for (int64_t i = 0; i < width; ++i) sums[i] = 0;
      add(rows * part / parts, rows * (part + 1) / parts, sums);
    }
  });
  for (int64_t i = 0; i < width; ++i) totals[i] = 0;
  for (int64_t part = 0; part < parts; ++part) {
    for (int64_t i = 0; i < width; ++i) totals[i] += partial[part * stride + i];
  }
}

// Rounds sums into an output, unless nobody wants it.
template <class T>
void store_sums(const double* sums, ol::Out<T> y) {
  for (int64_t i = 0; i < y.size(); ++i) y[i] = T(sums[i]);
}

}  // namespace builtin
