// Serial float32 sums, stored in three types; and partial sums by chunk.
#include <oarlock/op.h>

template <class T>
void forward(ol::In<T> x, ol::Out<T> y) {
  const int64_t n = x.dim(-1);
  for (int64_t i = 0; i < y.size(); ++i) {
    float sum = 0;
    for (int64_t j = 0; j < n; ++j) sum += x[i * n + j];
    y[i] = T(sum);
  }
}

void chunked(ol::In<float> x, ol::Out<float> y) {
  const int64_t n = x.dim(-1), grain = 256;
  ol::Scratch<float> partial((n + grain - 1) / grain);
  for (int64_t i = 0; i < y.size(); ++i) {
    for (int64_t k = 0; k < partial.size(); ++k) partial[k] = 0;
    ol::parallel_for(n, grain, [&](int64_t begin, int64_t end) {
      for (int64_t j = begin; j < end; ++j) partial[begin / grain] += x[i * n + j];
    });
    y[i] = 0;
    for (int64_t k = 0; k < partial.size(); ++k) y[i] += partial[k];
  }
}

OL_OP(row_sum, "(x: T[..., n]) -> (y: T[...])", forward<float>, forward<ol::f16>,
      forward<ol::bf16>);
OL_VARIANT(row_sum, chunked, chunked);
