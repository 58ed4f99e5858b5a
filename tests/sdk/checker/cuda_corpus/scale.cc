// The op is declared here, and has its CUDA form in scale.cu.
#include <oarlock/op.h>

void scale(ol::In<float> x, ol::In<float> factor, ol::Out<float> y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = x[i] * factor[0];
}

OL_OP(scale, "(x: f32[n], factor: f32[]) -> (y: f32[n])", scale);
