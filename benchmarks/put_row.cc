// Writes one row of a cache that may be a view of a larger one.
#include <oarlock/op.h>

#include <algorithm>

void put_row(ol::InOut<float> cache, ol::In<float> row, int64_t index) {
  OL_CHECK(index >= 0 && index < cache.dim(0), "index is out of range");
  std::copy_n(row.data(), row.size(), cache.row(index));
}

OL_OP(put_row, "(cache: mut strided f32[m, n], row: f32[n], index: int) -> ()", put_row);
