// __half and __nv_bfloat16, and their pairs: the same functions under two sets of names.
#pragma once

#include <oarlock/detail/cudasim/cudasim.h>

// Sums, products and quotients that are made in float and rounded again are correctly rounded.
#define OARLOCK_SIM_OPERATOR(H, H2, op, name)                                  \
  inline H operator op(H a, H b) { return float(a) op float(b); }              \
  inline H2 operator op(H2 a, H2 b) { return {a.x op b.x, a.y op b.y}; }       \
  OARLOCK_SIM_INLINE H& operator op## = (H & a, H b) { return a = a op b; }    \
  OARLOCK_SIM_INLINE H2& operator op## = (H2 & a, H2 b) { return a = a op b; } \
  inline H __h##name(H a, H b) { return a op b; }                              \
  inline H __h##name##_rn(H a, H b) { return a op b; }                         \
  inline H __h##name##_sat(H a, H b) { return __saturatef(a op b); }           \
  inline H2 __h##name##2(H2 a, H2 b) { return a op b; }                        \
  inline H2 __h##name##2_rn(H2 a, H2 b) { return a op b; }

#define OARLOCK_SIM_COMPARISON(H, H2, op, name)                                                \
  inline bool operator op(H a, H b) { return float(a) op float(b); }                           \
  inline bool __h##name(H a, H b) { return a op b && a == a && b == b; }                       \
  inline bool __h##name##u(H a, H b) { return a op b || !(a == a && b == b); }                 \
  inline H2 __h##name##2(H2 a, H2 b) { return {__h##name(a.x, b.x), __h##name(a.y, b.y)}; }    \
  inline bool __hb##name##2(H2 a, H2 b) { return __h##name(a.x, b.x) && __h##name(a.y, b.y); } \
  inline bool operator op(H2 a, H2 b) { return a.x op b.x && a.y op b.y; }

#define OARLOCK_SIM_UNARY(H, H2, name, result) \
  inline H h##name(H a) {                      \
    const float x = a;                         \
    return result;                             \
  }                                            \
  inline H2 h2##name(H2 a) { return {h##name(a.x), h##name(a.y)}; }

#define OARLOCK_SIM_EXTREME(H, H2, name)                                                   \
  inline H __h##name(H a, H b) { return f##name##f(a, b); }                                \
  inline H __h##name##_nan(H a, H b) { return a != a ? a : b != b ? b : __h##name(a, b); } \
  inline H2 __h##name##2(H2 a, H2 b) { return {__h##name(a.x, b.x), __h##name(a.y, b.y)}; }

#define OARLOCK_SIM_WHOLE(H, word, name, T)    \
  OARLOCK_SIM_TO_INTEGER(__##word, H, name, T) \
  inline H __##name##2##word##_rn(T x) { return x; }

// H is the type, H2 its pair, `word` its name inside those of functions, and Storage Oarlock's own.
#define OARLOCK_SIM_HALF(H, H2, word, Storage)                                                   \
  struct H##_raw {                                                                               \
    unsigned short x;                                                                            \
  };                                                                                             \
  struct H {                                                                                     \
    H() = default;                                                                               \
    constexpr H(H##_raw raw) : __x(raw.x) {}                                                     \
    template <class T, std::enable_if_t<std::is_arithmetic_v<T>, int> = 0>                       \
    OARLOCK_SIM_INLINE H(T value) : __x(Storage(value).bits) {}                                  \
    template <class T,                                                                           \
              std::enable_if_t<std::is_class_v<T> && std::is_convertible_v<T, float>, int> = 0>  \
    OARLOCK_SIM_INLINE explicit H(const T& value) : H(float(value)) {}                           \
    OARLOCK_SIM_INLINE operator float() const { return Storage::from_bits(__x); }                \
    OARLOCK_SIM_INLINE operator H##_raw() const { return {__x}; }                                \
    unsigned short __x;                                                                          \
  };                                                                                             \
  struct __align__(4) H2 {                                                                       \
    H2() = default;                                                                              \
    OARLOCK_SIM_INLINE H2(H low, H high) : x(low), y(high) {}                                    \
    H x, y;                                                                                      \
  };                                                                                             \
  inline H __float2##word(float x) { return x; }                                                 \
  inline H __float2##word##_rn(float x) { return x; }                                            \
  inline H __float2##word##_rz(float x) {                                                        \
    const H near = x;                                                                            \
    return H##_raw{static_cast<unsigned short>(near.__x - (fabsf(near) > fabsf(x)))};            \
  }                                                                                              \
  inline H __float2##word##_ru(float x) {                                                        \
    const H inner = __float2##word##_rz(x);                                                      \
    return H##_raw{static_cast<unsigned short>(inner.__x + (float(inner) < x))};                 \
  }                                                                                              \
  inline H __float2##word##_rd(float x) { return -float(__float2##word##_ru(-x)); }              \
  inline H __double2##word(double x) { return x; }                                               \
  inline float __##word##2float(H x) { return x; }                                               \
  inline H2 make_##word##2(H low, H high) { return {low, high}; }                                \
  inline H2 __halves2##word##2(H low, H high) { return {low, high}; }                            \
  inline H2 __floats2##word##2_rn(float low, float high) { return {low, high}; }                 \
  inline H2 __float2##word##2_rn(float x) { return {x, x}; }                                     \
  inline H2 __float22##word##2_rn(float2 v) { return {v.x, v.y}; }                               \
  inline H2 __##word##2##word##2(H x) { return {x, x}; }                                         \
  inline float2 __##word##22float2(H2 v) { return {v.x, v.y}; }                                  \
  inline float __low2float(H2 v) { return v.x; }                                                 \
  inline float __high2float(H2 v) { return v.y; }                                                \
  inline H __low2##word(H2 v) { return v.x; }                                                    \
  inline H __high2##word(H2 v) { return v.y; }                                                   \
  inline H2 __low2##word##2(H2 v) { return {v.x, v.x}; }                                         \
  inline H2 __high2##word##2(H2 v) { return {v.y, v.y}; }                                        \
  inline H2 __lows2##word##2(H2 a, H2 b) { return {a.x, b.x}; }                                  \
  inline H2 __highs2##word##2(H2 a, H2 b) { return {a.y, b.y}; }                                 \
  inline H2 __lowhigh2highlow(H2 v) { return {v.y, v.x}; }                                       \
  inline short __##word##_as_short(H x) { return short(x.__x); }                                 \
  inline unsigned short __##word##_as_ushort(H x) { return x.__x; }                              \
  inline H __ushort_as_##word(unsigned short bits) { return H##_raw{bits}; }                     \
  inline H __short_as_##word(short bits) { return __ushort_as_##word(bits); }                    \
  OARLOCK_SIM_WHOLE(H, word, short, short)                                                       \
  OARLOCK_SIM_WHOLE(H, word, int, int)                                                           \
  OARLOCK_SIM_WHOLE(H, word, uint, unsigned)                                                     \
  OARLOCK_SIM_WHOLE(H, word, ll, long long)                                                      \
  OARLOCK_SIM_OPERATOR(H, H2, +, add)                                                            \
  OARLOCK_SIM_OPERATOR(H, H2, -, sub)                                                            \
  OARLOCK_SIM_OPERATOR(H, H2, *, mul)                                                            \
  OARLOCK_SIM_OPERATOR(H, H2, /, div)                                                            \
  OARLOCK_SIM_COMPARISON(H, H2, ==, eq)                                                          \
  OARLOCK_SIM_COMPARISON(H, H2, !=, ne)                                                          \
  OARLOCK_SIM_COMPARISON(H, H2, <, lt)                                                           \
  OARLOCK_SIM_COMPARISON(H, H2, <=, le)                                                          \
  OARLOCK_SIM_COMPARISON(H, H2, >, gt)                                                           \
  OARLOCK_SIM_COMPARISON(H, H2, >=, ge)                                                          \
  OARLOCK_SIM_EXTREME(H, H2, min)                                                                \
  OARLOCK_SIM_EXTREME(H, H2, max)                                                                \
  inline H operator+(H a) { return a; }                                                          \
  inline H operator-(H a) { return -float(a); }                                                  \
  inline H2 operator-(H2 a) { return {-a.x, -a.y}; }                                             \
  inline H __hneg(H a) { return -a; }                                                            \
  inline H2 __hneg2(H2 a) { return -a; }                                                         \
  inline H __habs(H a) { return fabsf(a); }                                                      \
  inline H2 __habs2(H2 a) { return {__habs(a.x), __habs(a.y)}; }                                 \
  inline H2 __h2div(H2 a, H2 b) { return a / b; }                                                \
  inline H __hfma(H a, H b, H c) { return double(a) * double(b) + double(c); }                   \
  inline H __hfma_relu(H a, H b, H c) { return __hmax_nan(__hfma(a, b, c), 0); }                 \
  inline H2 __hfma2(H2 a, H2 b, H2 c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; } \
  inline H2 __hfma2_relu(H2 a, H2 b, H2 c) {                                                     \
    return {__hfma_relu(a.x, b.x, c.x), __hfma_relu(a.y, b.y, c.y)};                             \
  }                                                                                              \
  inline bool __hisnan(H a) { return a != a; }                                                   \
  inline int __hisinf(H a) { return __builtin_isinf_sign(float(a)); }                            \
  OARLOCK_SIM_UNARY(H, H2, ceil, ceilf(x))                                                       \
  OARLOCK_SIM_UNARY(H, H2, floor, floorf(x))                                                     \
  OARLOCK_SIM_UNARY(H, H2, rint, rintf(x))                                                       \
  OARLOCK_SIM_UNARY(H, H2, trunc, truncf(x))                                                     \
  OARLOCK_SIM_UNARY(H, H2, sqrt, sqrtf(x))                                                       \
  OARLOCK_SIM_UNARY(H, H2, rsqrt, rsqrtf(x))                                                     \
  OARLOCK_SIM_UNARY(H, H2, rcp, 1 / x)                                                           \
  OARLOCK_SIM_UNARY(H, H2, exp, expf(x))                                                         \
  OARLOCK_SIM_UNARY(H, H2, exp2, exp2f(x))                                                       \
  OARLOCK_SIM_UNARY(H, H2, exp10, exp10f(x))                                                     \
  OARLOCK_SIM_UNARY(H, H2, log, logf(x))                                                         \
  OARLOCK_SIM_UNARY(H, H2, log2, log2f(x))                                                       \
  OARLOCK_SIM_UNARY(H, H2, log10, log10f(x))                                                     \
  OARLOCK_SIM_UNARY(H, H2, sin, sinf(x))                                                         \
  OARLOCK_SIM_UNARY(H, H2, cos, cosf(x))                                                         \
  OARLOCK_SIM_UNARY(H, H2, tanh, tanhf(x))                                                       \
  OARLOCK_SIM_ATOMIC(H, atomicAdd, kAccumulate, old + value)                                     \
  OARLOCK_SIM_ATOMIC(H2, atomicAdd, kAccumulate, old + value)
