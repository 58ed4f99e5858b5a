// Every spelling of the 8-bit floats and of complex numbers that nvcc's kernels may take.
#include <cuda_fp8.h>
#include <oarlock/cuda.h>
#include <thrust/complex.h>

#include <complex>
#include <cuda/std/complex>

template <class T>
__device__ T squared(T x) {
  return T(float(x) * float(x));
}
template <class Real>
__device__ std::complex<Real> squared(std::complex<Real> z) {
  return {z.real() * z.real() - z.imag() * z.imag(), 2 * z.real() * z.imag()};
}
template <template <class> class Complex, class Real, class = decltype(Complex<Real>().imag())>
__device__ Complex<Real> squared(Complex<Real> z) {
  return z * z;
}

template <class T>
__global__ void kernel(ol::In<T> x, ol::Out<T> y) {
  y[threadIdx.x] = squared(x[threadIdx.x]);
}

template <class T>
void square(ol::In<T> x, ol::Out<T> y) {
  ol::launch(kernel<T>, 1, x.size(), 0, x, y);
}

#define SQUARE(op, dtype, T) OL_OP(op, "(x: " dtype "[n]) -> (y: " dtype "[n])", square<T>)
SQUARE(our_e4m3, "f8e4m3", ol::f8e4m3);
SQUARE(our_e5m2, "f8e5m2", ol::f8e5m2);
SQUARE(cuda_e4m3, "f8e4m3", __nv_fp8_e4m3);
SQUARE(cuda_e5m2, "f8e5m2", __nv_fp8_e5m2);
SQUARE(standard, "c64", std::complex<float>);
SQUARE(libcudacxx, "c128", cuda::std::complex<double>);
SQUARE(thrusts, "c64", thrust::complex<float>);
