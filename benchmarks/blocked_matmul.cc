#include "peers/blocked_matmul.h"

#include <oarlock/op.h>

void matmul(ol::In<float> a, ol::In<float> b, ol::Out<float> c) {
  blocked_matmul(a.data(), b.data(), c.data(), a.dim(0), a.dim(1), b.dim(1));
}

OL_OP(matmul,
      "(a: f32[m, k], b: f32[k, n]) -> (c: f32[m, n]) where m % 384 == 0, n % 192 == 0, k >= 1",
      matmul);
