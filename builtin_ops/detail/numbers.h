// What CPU and CUDA kernels both know about dtypes. In a CUDA source, include <oarlock/cuda.h>
// first.
#pragma once

#include <oarlock/op.h>

#include <type_traits>

// Marks a function that is compiled into a kernel, on whichever device the source is for.
#ifdef OL_CUDA
#define KERNEL_INLINE __device__ __forceinline__
#else
#define KERNEL_INLINE __attribute__((always_inline)) inline
#endif

namespace builtin {

using ol::detail::Complex;

template <class T>
inline constexpr bool kIsComplex = false;
template <class Real>
inline constexpr bool kIsComplex<Complex<Real>> = true;

// The floats of 8 and 16 bits, which compute as float.
template <class T>
inline constexpr bool kIsSmallFloat = std::is_class_v<T> && !kIsComplex<T>;

// A dtype as a number, which a kernel can switch on.
#define ENUMERATOR(id, ...) id,
enum class TypeId { OARLOCK_DTYPES(ENUMERATOR) };
#undef ENUMERATOR

inline TypeId type_id(ol::DType dtype) {
#define MATCH(id, name, T, ...) \
  if (dtype.is<T>()) return TypeId::id;
  OARLOCK_DTYPES(MATCH)
#undef MATCH
  OL_CHECK(false, "the op was built without this dtype");
  return {};
}

// Calls visit(T()), where T is the dtype's type. So `visit` has to compile for every dtype.
template <class Visit>
KERNEL_INLINE void with_type(TypeId dtype, const Visit& visit) {
#define CASE(id, name, T, ...) \
  case TypeId::id:             \
    return visit(T());
  switch (dtype) { OARLOCK_DTYPES(CASE) }
#undef CASE
}

struct alignas(16) SixteenBytes {
  int64_t halves[2];
};

// Kernels that only move elements treat them as integers of 1, 2, 4 or 8 bytes, or as SixteenBytes.
#define HAS_A_KNOWN_SIZE(id, name, T, ...) \
  static_assert(16 % sizeof(T) == 0, name " is too wide to move");
OARLOCK_DTYPES(HAS_A_KNOWN_SIZE)
#undef HAS_A_KNOWN_SIZE

// Calls function(T()) for the one of those types that has that many bytes.
template <class F>
void with_itemsize(int64_t itemsize, F function) {
  if (itemsize == 4) return function(int32_t());
  if (itemsize == 8) return function(int64_t());
  if (itemsize == 1) return function(int8_t());
  if (itemsize == 2) return function(int16_t());
  function(SixteenBytes());
}

// The ends of a dtype's range, which for floats are the infinities.
template <class T>
inline constexpr T kHighest = T(~uint64_t{0} >> (64 - 8 * sizeof(T) + std::is_signed_v<T>));
template <>
inline constexpr float kHighest<float> = __builtin_huge_valf();
template <>
inline constexpr double kHighest<double> = __builtin_huge_val();
template <class T>
inline constexpr T kLowest = std::is_signed_v<T> ? T(-kHighest<T> - 1) : T(0);

// As static_cast, but a float that is beyond an integer type saturates, and NaN becomes 0. A
// complex number is true if either part is, and gives any other real type its real part.
template <class To, class From>
KERNEL_INLINE To convert_number(From x) {
  if constexpr (kIsComplex<To> && kIsComplex<From>) {
    return {decltype(To::real)(x.real), decltype(To::real)(x.imag)};
  } else if constexpr (kIsComplex<To>) {
    return {decltype(To::real)(x), 0};
  } else if constexpr (kIsComplex<From> && std::is_same_v<To, bool>) {
    return x.real != 0 || x.imag != 0;
  } else if constexpr (kIsComplex<From>) {
    return convert_number<To>(x.real);
  } else if constexpr (kIsSmallFloat<From>) {
    return convert_number<To>(float(x));
  } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To> &&
                       !std::is_same_v<To, bool>) {
    if (x >= From(kHighest<To>)) return To(kHighest<To>);
    return x > From(kLowest<To>) ? To(x) : x == x ? To(kLowest<To>) : To(0);
  } else {
    return To(x);
  }
}

}  // namespace builtin
