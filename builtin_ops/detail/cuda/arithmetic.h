// Arithmetic in kernels, with the rules of the CPU's: NaN wins a comparison, and integers wrap.
#pragma once

#include <oarlock/cuda.h>

#include "../numbers.h"

namespace builtin::cuda {

// The type in which + - and * of T cannot overflow.
template <class T>
using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;

// Each of these three is also a way to fold many values, from its identity.
struct Sum {
  template <class T>
  static constexpr T identity = 0;
  template <class T>
  __device__ T operator()(T a, T b) const {
    return T(Wrapping<T>(a) + Wrapping<T>(b));
  }
};

struct Max {
  template <class T>
  static constexpr T identity = kLowest<T>;
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a > b || a != a ? a : b;
  }
};

struct Min {
  template <class T>
  static constexpr T identity = kHighest<T>;
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a < b || a != a ? a : b;
  }
};

// A sum of any number of terms, which keeps what each addition rounds away (Knuth's two-sum).
template <class T>
struct Total {
  T sum = 0, lost = 0;

  __device__ void operator+=(T term) {
    const T next = sum + term, added = next - sum;
    lost += (sum - (next - added)) + (term - added);
    sum = next;
  }
  __device__ void operator*=(T factor) { sum *= factor, lost *= factor; }
  // `lost` is NaN once the sum is not finite.
  __device__ T value() const { return lost == lost ? sum + lost : sum; }
};

}  // namespace builtin::cuda
