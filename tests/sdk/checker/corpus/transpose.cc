// Tiles, through a buffer on the stack.
#include <oarlock/op.h>

template <class T>
void forward(ol::In<T> x, ol::Out<T> y) {
  constexpr int64_t kTile = 32;
  const int64_t m = x.dim(0), n = x.dim(1);
  ol::parallel_for((m + kTile - 1) / kTile, 1, [&](int64_t begin, int64_t end) {
    T tile[kTile * kTile];
    for (int64_t top = begin * kTile; top < end * kTile; top += kTile) {
      for (int64_t left = 0; left < n; left += kTile) {
        const int64_t rows = m - top < kTile ? m - top : kTile;
        const int64_t columns = n - left < kTile ? n - left : kTile;
        for (int64_t i = 0; i < rows; ++i) {
          for (int64_t j = 0; j < columns; ++j) tile[j * kTile + i] = x[(top + i) * n + left + j];
        }
        for (int64_t j = 0; j < columns; ++j) {
          for (int64_t i = 0; i < rows; ++i) y[(left + j) * m + top + i] = tile[j * kTile + i];
        }
      }
    }
  });
}

OL_OP(transpose, "(x: T[m, n]) -> (y: T[n, m])", forward<float>, forward<int16_t>);
