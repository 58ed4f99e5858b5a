// Rounding flips a branch: the kernel multiplies by a reciprocal where the reference divides.
#include <oarlock/op.h>

#include <cmath>

void fixed(ol::In<float> x, double scale, int64_t zero, ol::Out<int8_t> q) {
  const float inverse = 1 / scale;
  for (int64_t i = 0; i < x.size(); ++i) {
    const float level = std::nearbyint(x[i] * inverse) + zero;
    q[i] = int8_t(std::fmin(std::fmax(level, -128.f), 127.f));
  }
}

OL_OP(quantize,
      "(x: f32[...], scale: float = 0.1, zero: int = 0) -> (q: i8[...])"
      " where scale > 0, -128 <= zero <= 127",
      fixed);
