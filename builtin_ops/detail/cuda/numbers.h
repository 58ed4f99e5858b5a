// Arithmetic in kernels, with the rules of the CPU's: NaN wins a comparison, and integers wrap.
#pragma once

#include <oarlock/cuda.h>

#include <limits>
#include <type_traits>

namespace builtin::cuda {

// The ends of a dtype's range, which for floats are the infinities.
template <class T>
inline constexpr T kHighest = std::is_floating_point_v<T> ? std::numeric_limits<T>::infinity()
                                                          : std::numeric_limits<T>::max();
template <class T>
inline constexpr T kLowest =
    std::is_floating_point_v<T> ? T(-kHighest<T>) : std::numeric_limits<T>::min();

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

template <class T>
__device__ T clamp(T x, T low, T high) {
  return Min()(Max()(x, low), high);
}

// As static_cast, but a float that is beyond an integer type saturates, and NaN becomes 0.
template <class To, class From>
__device__ To convert_number(From x) {
  if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To> &&
                !std::is_same_v<To, bool>) {
    if (x != x) return 0;
    return x >= From(kHighest<To>)  ? To(kHighest<To>)
           : x <= From(kLowest<To>) ? To(kLowest<To>)
                                    : To(x);
  } else {
    return To(x);
  }
}

}  // namespace builtin::cuda
