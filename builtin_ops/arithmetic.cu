// Arithmetic on CUDA, for float32 and int64.
#include "detail/cuda/arithmetic.h"
#include "detail/cuda/elementwise.h"

namespace builtin::cuda {

struct Difference {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return T(Wrapping<T>(a) - Wrapping<T>(b));
  }
};

struct Product {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return T(Wrapping<T>(a) * Wrapping<T>(b));
  }
};

struct Quotient {
  __device__ float operator()(float a, float b) const { return a / b; }
};

template <class F, class T>
void binary(ol::In<T> a, ol::In<T> b, ol::Out<T> y) {
  map(a, b, y, F());
}

CUDA_FORM(add, binary<Sum, float>, binary<Sum, int64_t>);
CUDA_FORM(subtract, binary<Difference, float>, binary<Difference, int64_t>);
CUDA_FORM(multiply, binary<Product, float>, binary<Product, int64_t>);
CUDA_FORM(maximum, binary<Max, float>, binary<Max, int64_t>);
CUDA_FORM(minimum, binary<Min, float>, binary<Min, int64_t>);

// Integers are left to the CPU, which can refuse a zero divisor without waiting for a stream.
CUDA_FORM(divide, binary<Quotient, float>);

template <class T>
struct Clip {
  const T *low, *high;  // or null

  __device__ T operator()(T x) const {
    return Min()(Max()(x, low ? *low : T(kLowest<T>)), high ? *high : T(kHighest<T>));
  }
};

template <class T>
void clip(ol::In<T> x, ol::In<T> min, ol::In<T> max, ol::Out<T> y) {
  map(x, y, Clip<T>{min.data(), max.data()});
}
CUDA_FORM(clip, clip<float>, clip<int64_t>);

}  // namespace builtin::cuda
