// Integers: the floor of a mean that the dtype could not sum, and a dot product that widens.
#include <oarlock/op.h>

template <class T>
void forward(ol::In<T> a, ol::In<T> b, ol::Out<T> mean, ol::Out<int64_t> total) {
  total[0] = 0;
  for (int64_t i = 0; i < a.size(); ++i) {
    const int64_t sum = int64_t(a[i]) + b[i];
    mean[i] = T(sum >> 1);
    total[0] += sum;
  }
}

OL_OP(midpoint, "(a: T[n], b: T[n]) -> (mean: T[n], total: i64[])", forward<int8_t>,
      forward<uint8_t>, forward<int32_t>);
