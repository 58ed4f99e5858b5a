// Ops whose CUDA forms are in placed.cu, and two that have none.
#include <oarlock/op.h>

namespace {

void scale(ol::In<float> x, ol::In<float> weight, ol::Out<float> y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = x[i] * weight[i % weight.size()];
}

void negate(ol::In<float> x, ol::Out<float> y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = -x[i];
}

void copy_rows(ol::In<float> x, ol::Out<float> y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = x.row(i / x.dim(1))[i % x.dim(1)];
}

}  // namespace

OL_OP(scale, "(x: T[..., n], weight: T[n]) -> (y: T[..., n])", scale);
OL_OP(copy_rows, "(x: strided aligned(16) f32[m, n]) -> (y: f32[m, n])", copy_rows);
OL_OP(negate, "(x: f32[...]) -> (y: f32[...])", negate);
OL_OP(flatten, "(x: T[m, n]) -> (y: view(x) T[m * n])");
