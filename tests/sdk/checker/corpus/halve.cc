// Halves rows in place, four floats at a time, and copies them out.
#include <oarlock/op.h>

#include <cstdint>

using Four = float __attribute__((vector_size(16), may_alias));

void halve(ol::InOut<float> x, ol::Out<float> y) {
  const int64_t n = x.dim(-1);
  for (int64_t i = 0; i < x.rows(); ++i) {
    float* const row = x.row(i);
    int64_t j = 0;
    for (; j + 4 <= n; j += 4) *(volatile Four*)(row + j) = *(Four*)(row + j) * 0.5f;
    for (; j < n; ++j) row[j] *= 0.5f;
    for (j = 0; j < n; ++j) y[i * n + j] = row[j];
  }
}

OL_OP(halve, "(x: mut strided aligned(16) f32[..., n]) -> (y: f32[..., n])", halve);
