// It skips the padding that its reference, a Python loop, multiplies by.
#include <oarlock/op.h>

template <class T>
void forward(ol::In<T> x, ol::In<T> w, ol::In<T> bias, int64_t stride, int64_t pad, ol::Out<T> y) {
  const int64_t c = x.dim(0), l = x.dim(1), k = w.dim(2), length = y.dim(1);
  for (int64_t o = 0; o < y.dim(0); ++o) {
    for (int64_t t = 0; t < length; ++t) {
      T sum = bias ? bias[o] : 0;
      for (int64_t i = 0; i < c; ++i) {
        for (int64_t j = 0; j < k; ++j) {
          const int64_t at = t * stride + j - pad;
          if (at >= 0 && at < l) sum += x[i * l + at] * w[(o * c + i) * k + j];
        }
      }
      y[o * length + t] = sum;
    }
  }
}

OL_OP(conv1d,
      "(x: T[c, l], w: T[o, c, k], bias: T[o] | None = None, stride: int = 1, pad: int = 0)"
      " -> (y: T[o, (l + 2 * pad - k) // stride + 1])"
      " where stride >= 1, pad >= 0, k >= 1, l + 2 * pad >= k",
      forward<float>, forward<double>);
