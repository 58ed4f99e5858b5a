// c = a @ b on one thread, with every size of its blocks a macro. Both tuners get this very code.
// m must be a multiple of BLOCK_M, that of ROWS, and n of VECTORS vectors.
#pragma once

#include <stdint.h>

#ifdef __AVX512F__
constexpr int kLanes = 16;
#else
constexpr int kLanes = 8;
#endif
typedef float Vector __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

inline void add_tile(const float* a, const float* b, float* c, int64_t k, int64_t n, int64_t depth,
                     bool first) {
  Vector sums[ROWS][VECTORS] = {};
  for (int64_t p = 0; p < depth; ++p) {
    const Vector* row = reinterpret_cast<const Vector*>(b + p * n);
#pragma GCC unroll 16
    for (int i = 0; i < ROWS; ++i) {
#pragma GCC unroll 16
      for (int v = 0; v < VECTORS; ++v) sums[i][v] += a[i * k + p] * row[v];
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < ROWS; ++i) {
    Vector* out = reinterpret_cast<Vector*>(c + i * n);
#pragma GCC unroll 16
    for (int v = 0; v < VECTORS; ++v) out[v] = first ? sums[i][v] : out[v] + sums[i][v];
  }
}

inline void blocked_matmul(const float* a, const float* b, float* c, int64_t m, int64_t k,
                           int64_t n) {
  for (int64_t top = 0; top < m; top += BLOCK_M) {
    for (int64_t p = 0; p < k; p += BLOCK_K) {
      const int64_t depth = k - p < BLOCK_K ? k - p : BLOCK_K;
      for (int64_t j = 0; j < n; j += VECTORS * kLanes) {
        for (int64_t i = top; i < top + BLOCK_M; i += ROWS) {
          add_tile(a + i * k + p, b + p * n + j, c + i * n + j, k, n, depth, p == 0);
        }
      }
    }
  }
}
