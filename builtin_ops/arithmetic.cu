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

OL_CUDA(add, binary<Sum, float>, binary<Sum, int64_t>);
BLOCK_KNOB(add);
OL_CUDA(subtract, binary<Difference, float>, binary<Difference, int64_t>);
BLOCK_KNOB(subtract);
OL_CUDA(multiply, binary<Product, float>, binary<Product, int64_t>);
BLOCK_KNOB(multiply);
OL_CUDA(maximum, binary<Max, float>, binary<Max, int64_t>);
BLOCK_KNOB(maximum);
OL_CUDA(minimum, binary<Min, float>, binary<Min, int64_t>);
BLOCK_KNOB(minimum);

// Integers are left to the CPU, which can refuse a zero divisor without waiting for a stream.
OL_CUDA(divide, binary<Quotient, float>);
BLOCK_KNOB(divide);

template <class T>
struct Clip {
  const T *low, *high;  // or null

  __device__ T operator()(T x) const {
    return clamp(x, low ? *low : T(kLowest<T>), high ? *high : T(kHighest<T>));
  }
};

template <class T>
void clip(ol::In<T> x, ol::In<T> min, ol::In<T> max, ol::Out<T> y) {
  map(x, y, Clip<T>{min.data(), max.data()});
}
OL_CUDA(clip, clip<float>, clip<int64_t>);
BLOCK_KNOB(clip);

}  // namespace builtin::cuda
