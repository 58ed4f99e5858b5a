// float32 alone: blocked by a knob, packed beforehand, and on whole vectors where n allows.
#include <oarlock/op.h>
#include <oarlock/vec.h>

using In = ol::In<float>;
using Out = ol::Out<float>;

void blocked(In a, In b, Out c) {
  const int64_t m = a.dim(0), k = a.dim(1), n = b.dim(1), block = ol::knob("block");
  ol::parallel_for(m, 4, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin * n; i < end * n; ++i) c[i] = 0;
    for (int64_t first = 0; first < k; first += block) {
      const int64_t last = first + block < k ? first + block : k;
      for (int64_t i = begin; i < end; ++i) {
        for (int64_t p = first; p < last; ++p) {
          for (int64_t j = 0; j < n; ++j) c[i * n + j] += a[i * k + p] * b[p * n + j];
        }
      }
    }
  });
}

void pack(In b) {
  const int64_t k = b.dim(0), n = b.dim(1);
  float* columns = ol::allocate_prepared<float>(k * n);
  for (int64_t i = 0; i < k * n; ++i) columns[i % n * k + i / n] = b[i];
}

void packed(In a, In b, Out c) {
  const int64_t k = a.dim(1), n = b.dim(1);
  const float* columns = ol::prepared<float>();
  for (int64_t i = 0; i < c.size(); ++i) {
    float sum = 0;
    for (int64_t p = 0; p < k; ++p) sum += a[i / n * k + p] * columns[i % n * k + p];
    c[i] = sum;
  }
}

void wide(In a, In b, Out c) {
  using V = ol::Vec<float>;
  const int64_t k = a.dim(1), n = b.dim(1);
  for (int64_t i = 0; i < c.size(); i += V::size) {
    V sums;
    for (int64_t p = 0; p < k; ++p) sums += V::load(&b[p * n + i % n]) * a[i / n * k + p];
    sums.store(&c[i]);
  }
}

void backward(In a, In b, In g, Out da, Out db) {
  const int64_t m = a.dim(0), k = a.dim(1), n = b.dim(1);
  for (int64_t i = 0; i < da.size(); ++i) da[i] = 0;
  for (int64_t i = 0; i < db.size(); ++i) db[i] = 0;
  for (int64_t i = 0; i < m; ++i) {
    for (int64_t p = 0; p < k; ++p) {
      for (int64_t j = 0; j < n; ++j) {
        da[i * k + p] += g[i * n + j] * b[p * n + j];
        db[p * n + j] += g[i * n + j] * a[i * k + p];
      }
    }
  }
}

OL_OP(matmul, "(a: f32[m, k], b: f32[k, n]) -> (c: f32[m, n])", blocked);
OL_VARIANT_KNOB(matmul, default, block, 64, 16, 256);
OL_VARIANT(matmul, packed, packed);
OL_PREPARE(matmul, packed, "(b)", pack);
OL_VARIANT_IF(matmul, wide, "n % 48 == 0 and k > 2", wide);
OL_GRAD(matmul, "(a, b, grad_c) -> (grad_a, grad_b)", backward);
