// Its angles grow with the position, and so do their rounding errors.
#include <oarlock/op.h>

#include <cmath>

template <class T>
void forward(ol::In<T> x, ol::In<T> gain, ol::In<int32_t> position, ol::Out<T> y) {
  const int64_t h = gain.size();
  for (int64_t i = 0; i < position.size(); ++i) {
    for (int64_t j = 0; j < h; ++j) {
      const T angle = T(position[i]) * std::pow(T(10000), -T(j) / h);
      const T a = x[2 * (i * h + j)] * gain[j], b = x[2 * (i * h + j) + 1] * gain[j];
      y[2 * (i * h + j)] = a * std::cos(angle) - b * std::sin(angle);
      y[2 * (i * h + j) + 1] = a * std::sin(angle) + b * std::cos(angle);
    }
  }
}

OL_OP(rope, "(x: T[t, 2 * h], gain: T[h], position: i32[t]) -> (y: T[t, 2 * h])", forward<float>,
      forward<double>);
