// A step of a hash, which wraps around, and whether it went up.
#include <oarlock/op.h>

template <class T>
void scramble(ol::In<T> x, ol::Out<T> y, ol::Out<bool> rose) {
  for (int64_t i = 0; i < y.size(); ++i) {
    y[i] = T(uint64_t(x[i] ^ (x[i] >> 7)) * 40503);
    rose[i] = y[i] > x[i];
  }
}

OL_OP(scramble, "(x: T[n]) -> (y: T[n], rose: bool[n])", scramble<uint16_t>, scramble<uint32_t>,
      scramble<uint64_t>);
