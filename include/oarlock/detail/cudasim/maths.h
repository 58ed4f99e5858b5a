// What CUDA's maths library has beyond C's. The fast intrinsics are as exact as the plain
// functions.
#pragma once

#include <math.h>
#include <oarlock/detail/cudasim/machine.h>
#include <oarlock/detail/half.h>
#include <stdlib.h>

#include <limits>

// glibc declares these names, and exports none of them.
#define __expf(x) ::expf(x)
#define __exp10f(x) ::exp10f(x)
#define __logf(x) ::logf(x)
#define __log2f(x) ::log2f(x)
#define __log10f(x) ::log10f(x)
#define __powf(x, y) ::powf(x, y)
#define __sinf(x) ::sinf(x)
#define __cosf(x) ::cosf(x)
#define __tanf(x) ::tanf(x)
#define __tanhf(x) ::tanhf(x)
#define __sincosf(x, s, c) ::sincosf(x, s, c)

namespace oarlock::detail::cudasim {

// A GPU saturates where C++ leaves the result undefined.
template <class Integer>
Integer saturate(double whole) {
  using Limits = std::numeric_limits<Integer>;
  if (whole != whole) return sizeof(Integer) == 8 ? Integer(1ull << 63) : 0;
  if (whole >= double(Limits::max())) return Limits::max();
  return whole <= double(Limits::min()) ? Limits::min() : Integer(whole);
}

// Both are exact at the multiples of a half.
inline double sine_pi(double x) {
  const double turn = remainder(x, 2);
  return sin(M_PI * (fabs(turn) > 0.5 ? copysign(1, turn) - turn : turn));
}
inline double cosine_pi(double x) { return sine_pi(0.5 - fabs(remainder(x, 2))); }

// Newton's method on log(erfc(x)), which is concave, from a start that is right of the root.
inline double inverse_erfc(double y) {
  if (!(y > 0 && y < 2)) return y == 0 ? INFINITY : y == 2 ? -INFINITY : NAN;
  if (y > 1) return -inverse_erfc(2 - y);
  double x = sqrt(-log(y));
  for (int i = 0; i < 8; ++i) x += log(erfc(x) / y) * erfc(x) * exp(x * x) / M_2_SQRTPI;
  return x;
}
inline double inverse_erf(double y) {
  double x = copysign(inverse_erfc(1 - fabs(y)), y);
  if (fabs(y) < 0.5) x -= (erf(x) - y) * exp(x * x) / M_2_SQRTPI;  // restores what 1 - y lost
  return x;
}

// exp(x^2) erfc(x), by its asymptotic series where the factors leave the range.
inline double scaled_erfc(double x) {
  if (!(x > 25)) return exp(x * x) * erfc(x);
  double sum = 1, term = 1;
  for (int i = 1; i < 8; ++i) sum += term *= -(2 * i - 1) / (2 * x * x);
  return sum * M_2_SQRTPI / (2 * x);
}

}  // namespace oarlock::detail::cudasim

// These are templates so that a C library which has the name, as newer ones do, takes precedence.
#define OARLOCK_SIM_FUNCTION(name, result)      \
  template <class T, class = decltype(T() % 2)> \
  double name(T whole) {                        \
    const double x = whole;                     \
    return result;                              \
  }                                             \
  template <int = 0>                            \
  double name(double x) {                       \
    return result;                              \
  }                                             \
  template <int = 0>                            \
  float name(float x) {                         \
    return float(result);                       \
  }                                             \
  template <int = 0>                            \
  float name##f(float x) {                      \
    return float(result);                       \
  }
OARLOCK_SIM_FUNCTION(rsqrt, 1 / sqrt(double(x)))
OARLOCK_SIM_FUNCTION(rcbrt, 1 / cbrt(double(x)))
OARLOCK_SIM_FUNCTION(sinpi, oarlock::detail::cudasim::sine_pi(x))
OARLOCK_SIM_FUNCTION(cospi, oarlock::detail::cudasim::cosine_pi(x))
OARLOCK_SIM_FUNCTION(erfinv, oarlock::detail::cudasim::inverse_erf(x))
OARLOCK_SIM_FUNCTION(erfcinv, oarlock::detail::cudasim::inverse_erfc(x))
OARLOCK_SIM_FUNCTION(erfcx, oarlock::detail::cudasim::scaled_erfc(x))
OARLOCK_SIM_FUNCTION(normcdf, erfc(-M_SQRT1_2* x) / 2)
OARLOCK_SIM_FUNCTION(normcdfinv, -M_SQRT2* oarlock::detail::cudasim::inverse_erfc(2.0 * x))
#undef OARLOCK_SIM_FUNCTION

inline void sincos(float x, float* s, float* c) { *s = sinf(x), *c = cosf(x); }
inline void sincospi(double x, double* s, double* c) { *s = sinpi(x), *c = cospi(x); }
inline void sincospif(float x, float* s, float* c) { *s = sinpif(x), *c = cospif(x); }
inline void sincospi(float x, float* s, float* c) { sincospif(x, s, c); }
inline double rhypot(double x, double y) { return 1 / hypot(x, y); }
inline float rhypotf(float x, float y) { return 1 / hypotf(x, y); }
inline double norm3d(double x, double y, double z) { return hypot(hypot(x, y), z); }
inline float norm3df(float x, float y, float z) { return float(norm3d(x, y, z)); }
inline double rnorm3d(double x, double y, double z) { return 1 / norm3d(x, y, z); }
inline float rnorm3df(float x, float y, float z) { return float(rnorm3d(x, y, z)); }
inline float fdividef(float x, float y) { return x / y; }
// The programming guide: a divisor between 2^126 and 2^128 gives zero.
inline float __fdividef(float x, float y) { return fabsf(y) > 0x1p126f ? x * (0 / y) : x / y; }
inline float __saturatef(float x) { return x > 0 ? fminf(x, 1) : 0; }

#define OARLOCK_SIM_ORDER(R, A, B)                                          \
  constexpr R min(A a, B b) { return (R)b < (R)a || a != a ? (R)b : (R)a; } \
  constexpr R max(A a, B b) { return (R)b > (R)a || a != a ? (R)b : (R)a; }
#define OARLOCK_SIM_ORDERS(Narrow, Wide)    \
  OARLOCK_SIM_ORDER(Narrow, Narrow, Narrow) \
  OARLOCK_SIM_ORDER(Wide, Wide, Wide)       \
  OARLOCK_SIM_ORDER(Wide, Narrow, Wide)     \
  OARLOCK_SIM_ORDER(Wide, Wide, Narrow)
OARLOCK_SIM_ORDERS(int, unsigned)
OARLOCK_SIM_ORDERS(long, unsigned long)
OARLOCK_SIM_ORDERS(long long, unsigned long long)
OARLOCK_SIM_ORDERS(float, double)
#undef OARLOCK_SIM_ORDER
#undef OARLOCK_SIM_ORDERS
constexpr unsigned umin(unsigned a, unsigned b) { return min(a, b); }
constexpr unsigned umax(unsigned a, unsigned b) { return max(a, b); }
constexpr long long llmin(long long a, long long b) { return min(a, b); }
constexpr long long llmax(long long a, long long b) { return max(a, b); }
constexpr auto ullmin(unsigned long long a, unsigned long long b) { return min(a, b); }
constexpr auto ullmax(unsigned long long a, unsigned long long b) { return max(a, b); }

// Their use is that they are never fused, which the volatile sees to.
#define OARLOCK_SIM_ROUNDED(T, prefix)                                \
  inline T prefix##add_rn(T a, T b) {                                 \
    const volatile T sum = a + b;                                     \
    return sum;                                                       \
  }                                                                   \
  inline T prefix##sub_rn(T a, T b) { return prefix##add_rn(a, -b); } \
  inline T prefix##mul_rn(T a, T b) {                                 \
    const volatile T product = a * b;                                 \
    return product;                                                   \
  }                                                                   \
  inline T prefix##div_rn(T a, T b) { return a / b; }                 \
  inline T prefix##rcp_rn(T a) { return 1 / a; }                      \
  inline T prefix##sqrt_rn(T a) { return sqrt(a); }
OARLOCK_SIM_ROUNDED(float, __f)
OARLOCK_SIM_ROUNDED(double, __d)
#undef OARLOCK_SIM_ROUNDED
inline float __frsqrt_rn(float x) { return rsqrtf(x); }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline double __fma_rn(double a, double b, double c) { return fma(a, b, c); }

#define OARLOCK_SIM_TO_INTEGER(from, From, to, To)                   \
  inline To from##2##to##_rn(From x) {                               \
    return oarlock::detail::cudasim::saturate<To>(rint(double(x)));  \
  }                                                                  \
  inline To from##2##to##_rz(From x) {                               \
    return oarlock::detail::cudasim::saturate<To>(trunc(double(x))); \
  }                                                                  \
  inline To from##2##to##_ru(From x) {                               \
    return oarlock::detail::cudasim::saturate<To>(ceil(double(x)));  \
  }                                                                  \
  inline To from##2##to##_rd(From x) {                               \
    return oarlock::detail::cudasim::saturate<To>(floor(double(x))); \
  }
#define OARLOCK_SIM_CONVERSIONS(name, T)                     \
  OARLOCK_SIM_TO_INTEGER(__float, float, name, T)            \
  OARLOCK_SIM_TO_INTEGER(__double, double, name, T)          \
  inline float __##name##2float_rn(T x) { return float(x); } \
  inline double __##name##2double_rn(T x) { return double(x); }
OARLOCK_SIM_CONVERSIONS(int, int)
OARLOCK_SIM_CONVERSIONS(uint, unsigned)
OARLOCK_SIM_CONVERSIONS(ll, long long)
OARLOCK_SIM_CONVERSIONS(ull, unsigned long long)
#undef OARLOCK_SIM_CONVERSIONS
inline float __double2float_rn(double x) { return float(x); }

inline int __float_as_int(float x) { return oarlock::detail::same_bits<int>(x); }
inline unsigned __float_as_uint(float x) { return oarlock::detail::same_bits<unsigned>(x); }
inline float __int_as_float(int x) { return oarlock::detail::same_bits<float>(x); }
inline float __uint_as_float(unsigned x) { return oarlock::detail::same_bits<float>(x); }
inline long long __double_as_longlong(double x) { return oarlock::detail::same_bits<long long>(x); }
inline double __longlong_as_double(long long x) { return oarlock::detail::same_bits<double>(x); }
inline int __double2hiint(double x) { return int(__double_as_longlong(x) >> 32); }
inline int __double2loint(double x) { return int(__double_as_longlong(x)); }
inline double __hiloint2double(int high, int low) {
  return __longlong_as_double(uint64_t(high) << 32 | unsigned(low));
}

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline unsigned long long __brevll(unsigned long long x) {
  unsigned long long reversed = 0;
  for (int i = 0; i < 64; ++i) reversed = reversed << 1 | (x >> i & 1);
  return reversed;
}
inline unsigned __brev(unsigned x) { return unsigned(__brevll(x) >> 32); }
inline unsigned __umul24(unsigned a, unsigned b) { return (a & 0xffffff) * (b & 0xffffff); }
inline int __mul24(int a, int b) {
  return int(int64_t(int(unsigned(a) << 8) >> 8) * (int(unsigned(b) << 8) >> 8));
}
inline int __mulhi(int a, int b) { return int(int64_t(a) * b >> 32); }
inline unsigned __umulhi(unsigned a, unsigned b) { return unsigned(uint64_t(a) * b >> 32); }
inline long long __mul64hi(long long a, long long b) { return __int128_t(a) * b >> 64; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return __uint128_t(a) * b >> 64;
}
inline int __hadd(int a, int b) { return int((int64_t(a) + b) >> 1); }
inline int __rhadd(int a, int b) { return int((int64_t(a) + b + 1) >> 1); }
inline unsigned __uhadd(unsigned a, unsigned b) { return unsigned((uint64_t(a) + b) >> 1); }
inline unsigned __sad(int a, int b, unsigned c) { return unsigned(llabs(int64_t(a) - b)) + c; }
inline unsigned __usad(unsigned a, unsigned b, unsigned c) { return max(a, b) - min(a, b) + c; }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return unsigned((uint64_t(high) << 32 | low) << (shift & 31) >> 32);
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return unsigned((uint64_t(high) << 32 | low) >> (shift & 31));
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) {
    result |= unsigned((uint64_t(high) << 32 | low) >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  }
  return result;
}
inline int __dp4a(char4 a, char4 b, int c) {
  return int(unsigned(c) + (a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w));
}
inline unsigned __dp4a(uchar4 a, uchar4 b, unsigned c) {
  return c + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}
inline int __dp4a(int a, int b, int c) {
  return __dp4a(oarlock::detail::same_bits<char4>(a), oarlock::detail::same_bits<char4>(b), c);
}
inline unsigned __dp4a(unsigned a, unsigned b, unsigned c) {
  return __dp4a(oarlock::detail::same_bits<uchar4>(a), oarlock::detail::same_bits<uchar4>(b), c);
}
