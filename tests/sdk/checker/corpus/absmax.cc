// Half of a row's largest value lands on an exact tie, which rounding then decides.
#include <oarlock/op.h>

#include <cmath>

void forward(ol::In<float> x, ol::Out<int8_t> q, ol::Out<float> scale) {
  const int64_t n = x.dim(1);
  for (int64_t i = 0; i < x.dim(0); ++i) {
    float top = 0;
    for (int64_t j = 0; j < n; ++j) top = std::fmax(top, std::fabs(x[i * n + j]));
    const float inverse = top > 0 ? 127 / top : 0;
    for (int64_t j = 0; j < n; ++j) q[i * n + j] = int8_t(std::nearbyint(x[i * n + j] * inverse));
    scale[i] = top / 127;
  }
}

OL_OP(absmax, "(x: f32[m, n]) -> (q: i8[m, n], scale: f32[m])", forward);
