// Welford's mean and variance down the columns. Its reference casts to float64 by itself.
#include <oarlock/op.h>

template <class T>
void forward(ol::In<T> x, int64_t correction, ol::Out<T> mean, ol::Out<T> variance) {
  const int64_t m = x.dim(0), n = x.dim(1);
  for (int64_t j = 0; j < n; ++j) {
    T center = 0, squares = 0;
    for (int64_t i = 0; i < m; ++i) {
      const T value = x[i * n + j], delta = value - center;
      center += delta / (i + 1);
      squares += delta * (value - center);
    }
    mean[j] = center;
    variance[j] = squares / (m - correction);
  }
}

OL_OP(moments,
      "(x: T[m, n], correction: int = 0) -> (mean: T[n], variance: T[n]) where 0 <= correction < m",
      forward<float>, forward<double>);
