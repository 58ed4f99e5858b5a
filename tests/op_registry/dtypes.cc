// Kernels on the dtypes that C++ lacks or that op.h cannot name. <complex> comes after op.h here,
// and before it where a test passes `-include complex`.
#include <oarlock/op.h>

#include <complex>

using C64 = std::complex<float>;

template <class T>
void square(ol::In<T> x, ol::Out<T> y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = T(x[i] * x[i]);
}
OL_OP(square, "(x: T[...]) -> (y: T[...])", square<uint16_t>, square<uint32_t>, square<uint64_t>,
      square<ol::f8e4m3>, square<ol::f8e5m2>, square<C64>, square<std::complex<double>>,
      square<float>);

void turn(ol::InOut<C64> z) {
  for (int64_t i = 0; i < z.size(); ++i) z[i] *= C64(0, 1);
}
OL_OP(turn, "(z: mut c64[...]) -> ()", turn);

template <class T, class Wide>
void total(ol::In<T> x, ol::Out<Wide> y) {
  y[0] = 0;
  for (int64_t i = 0; i < x.size(); ++i) y[0] += x[i];
}
OL_OP(total, "(x: T[n]) -> (y: wide(T)[])", total<uint32_t, int64_t>, total<uint64_t, uint64_t>,
      total<C64, C64>);

void zeros(ol::DType, ol::Out<ol::Any> y) { __builtin_memset(y.data(), 0, 2 * y.itemsize()); }
OL_OP(zeros, "(to: dtype[U] = f8e4m3) -> (y: U[2])", zeros);

void address(ol::In<ol::Any> x, ol::Out<uint64_t> at) { at[0] = uintptr_t(x.data()); }
OL_OP(address, "(x: T[?]) -> (at: u64[])", address);
