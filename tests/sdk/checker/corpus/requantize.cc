// Rescales from one 8-bit float to the other, and saturates.
#include <oarlock/op.h>

void requantize(ol::In<ol::f8e5m2> x, ol::In<float> scale, ol::Out<ol::f8e4m3> y) {
  for (int64_t i = 0; i < y.size(); ++i) {
    const float value = float(x[i]) * scale[i];
    y[i] = ol::f8e4m3(value > 448 ? 448 : value < -448 ? -448 : value);
  }
}

OL_OP(requantize, "(x: f8e5m2[n], scale: f32[n]) -> (y: f8e4m3[n])", requantize);
