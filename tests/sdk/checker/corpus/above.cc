// The length of its output depends on the data, and on a threshold that float32 rounds.
#include <oarlock/op.h>

template <class T>
void forward(ol::In<T> x, double threshold, ol::Out<int64_t> index) {
  int64_t count = 0;
  for (int64_t i = 0; i < x.size(); ++i) {
    if (x[i] > T(threshold)) index[count++] = i;
  }
  index.shrink(count);
}

OL_OP(above, "(x: T[n], threshold: float = 0.3) -> (index: i64[<=n])", forward<float>,
      forward<double>);
