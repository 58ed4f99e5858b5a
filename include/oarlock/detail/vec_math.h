// exp, log, tanh, erf and erfc on Vec<float> and Vec<double>, without branches or tables.
// docs/vectors.md states their errors; tools/fit_vec_math.py fits their polynomials.
#pragma once

#include "vec_coefficients.h"
#include "vec_ops.h"

namespace oarlock {
namespace detail {

template <class T>
struct Real {
  static_assert(isa::is_real<T>, "the maths functions take float or double lanes");
  using Bits = isa::Unsigned<T>;
  static constexpr bool is_float = sizeof(T) == 4;
  static constexpr int fraction_bits = is_float ? 23 : 52;
  static constexpr int bias = is_float ? 127 : 1023;
  static constexpr T smallest_normal = is_float ? 0x1p-126 : 0x1p-1022;
  static constexpr T infinity = __builtin_inf();
  // Between this and its double, values are 1 apart: a sum there holds an integer in its low bits.
  static constexpr T whole = is_float ? 0x1p23 : 0x1p52;

  static constexpr T log2_e = 1.4426950408889634;
  static constexpr T ln2 = 0.6931471805599453;
  // ln 2 in two parts, the first so short that its product with any exponent is exact.
  static constexpr T ln2_high = 0x1.62e4p-1;
  static constexpr T ln2_low = 1.4286068203094173e-06;
};

template <class T, int N>
OL_VEC_INLINE Vec<T> polynomial(Vec<T> x, const T (&coefficients)[N]) {
  Vec<T> sum = coefficients[N - 1];
#pragma GCC unroll 32
  for (int i = N - 2; i >= 0; --i) sum = fma(sum, x, coefficients[i]);
  return sum;
}

// exp(r) - 1 for |r| <= ln(2) / 2.
template <class T>
OL_VEC_INLINE Vec<T> expm1_near_zero(Vec<T> r) {
  return fma(polynomial(r, Coefficients<T>::expm1), r * r, r);
}

// exp(x + tail) = 2^n exp(r), for |x| <= 2 bias ln 2; `rounded` is x + tail to working precision.
// 2^n is applied in two halves, so that results overflow and go subnormal as they should. At the
// low end both halves are 0, which spares the slow underflow that masked scores (-inf) would meet.
template <class T>
OL_VEC_INLINE Vec<T> scaled_exp(Vec<T> x, Vec<T> tail, Vec<T> rounded, Vec<T> factor) {
  using R = Real<T>;
  constexpr T shift = T(1.5) * R::whole + 2 * R::bias;
  const Vec<T> shifted = fma(rounded, R::log2_e, shift);
  const Vec<T> n = shifted - shift;
  const Vec<T> r = fma(n, -R::ln2_low, fma(n, -R::ln2_high, x) - tail);
  const auto exponents = bit_cast<typename R::Bits>(shifted);
  const auto first = exponents >> 1 << R::fraction_bits;
  const auto second = (exponents << R::fraction_bits) - first;
  const Vec<T> scale = factor * bit_cast<T>(first);
  return fma(expm1_near_zero(r), scale, scale) * bit_cast<T>(second);
}

// exp(x) = scale (1 + fraction), for callers to whom a relative error of eps |x| is harmless.
template <class T>
struct SplitExp {
  Vec<T> scale, fraction;
};

template <class T>
OL_VEC_INLINE SplitExp<T> split_exp(Vec<T> x) {
  using R = Real<T>;
  constexpr T shift = T(1.5) * R::whole + R::bias;
  const Vec<T> shifted = fma(x, R::log2_e, shift);
  const Vec<T> r = fma(shifted - shift, -R::ln2, x);
  return {bit_cast<T>(bit_cast<typename R::Bits>(shifted) << R::fraction_bits), expm1_near_zero(r)};
}

// copysign for a y whose sign bit is already clear.
template <class T>
OL_VEC_INLINE Vec<T> with_sign(Vec<T> y, Vec<T> x) {
  using Bits = typename Real<T>::Bits;
  return bit_cast<T>(bit_cast<Bits>(y) | (bit_cast<Bits>(x) & ~(~Bits(0) >> 1)));
}

}  // namespace detail

template <class T>
OL_VEC_INLINE Vec<T> exp(Vec<T> x) {
  using R = detail::Real<T>;
  constexpr T limit = 2 * R::bias * R::ln2;
  x = clamp(x, -limit, limit);
  return detail::scaled_exp<T>(x, T(0), x, T(1));
}

// x = 2^k (1 + f) with 1 + f in [sqrt(1/2), sqrt(2)). With s = f / (2 + f), which makes
// 2s = f - s f, log(1 + f) = 2s + s^3 P(s^2) = f - s (f - s^2 P(s^2)).
template <class T>
OL_VEC_INLINE Vec<T> log(Vec<T> x) {
  using R = detail::Real<T>;
  using Bits = typename R::Bits;
  const auto is_subnormal = x < R::smallest_normal;
  const Vec<Bits> one = bit_cast<Bits>(Vec<T>(1));
  const Vec<Bits> root_half = bit_cast<Bits>(Vec<T>(T(0.7071067811865476)));
  const Vec<Bits> bits = bit_cast<Bits>(select(is_subnormal, x * R::whole, x)) + (one - root_half);

  const Vec<T> biased = bit_cast<T>(bits >> R::fraction_bits | bit_cast<Bits>(Vec<T>(R::whole)));
  const Vec<T> k = biased - (R::whole + R::bias) - select(is_subnormal, R::fraction_bits, Vec<T>());
  const Vec<T> f = bit_cast<T>((bits & ((Bits(1) << R::fraction_bits) - 1)) + root_half) - T(1);
  const Vec<T> s = f / (f + T(2));
  const Vec<T> z = s * s;
  const Vec<T> slope = fma(z, detail::polynomial(z, detail::Coefficients<T>::log), -f);
  const Vec<T> y = fma(k, R::ln2_high, f + fma(s, slope, k * R::ln2_low));

  const Vec<T> not_positive = select(x == T(0), -R::infinity, Vec<T>(T(__builtin_nan(""))));
  return select(x > T(0), select(x == R::infinity, x, y), not_positive);
}

// tanh(a) = t / (t + 2) with t = exp(2a) - 1. It has rounded to 1 by a = 10, or 20 in double.
template <class T>
OL_VEC_INLINE Vec<T> tanh(Vec<T> x) {
  const Vec<T> a = min(abs(x), detail::Real<T>::is_float ? 10 : 20);
  const auto e = detail::split_exp(a + a);
  const Vec<T> t = fma(e.scale, e.fraction, e.scale - T(1));
  return detail::with_sign(t / (t + T(2)), x);
}

// erf(a) = 1 - exp(-(a + a P(a))), one formula from 0 to saturation.
template <class T>
OL_VEC_INLINE Vec<T> erf(Vec<T> x) {
  using C = detail::Coefficients<T>;
  const Vec<T> a = min(abs(x), C::erf_end);
  const auto e = detail::split_exp(fma(-a, detail::polynomial(a, C::erf), -a));
  return detail::with_sign(fma(-e.scale, e.fraction, T(1) - e.scale), x);
}

// erfc(a) = exp(-a^2) (1 + P(q)) / (1 + 2a) with q = (a - pole) / (a + pole). exp would magnify a
// rounding of a^2, so that is taken as high^2, which is exact, and a small rest.
template <class T>
OL_VEC_INLINE Vec<T> erfc(Vec<T> x) {
  using C = detail::Coefficients<T>;
  using Bits = typename detail::Real<T>::Bits;
  constexpr Bits upper_half = ~Bits(0) << (detail::Real<T>::fraction_bits / 2 + 1);
  const Vec<T> a = min(abs(x), C::erfc_end);
  const Vec<T> p = detail::polynomial((a - C::pole) / (a + C::pole), C::erfc);
  const Vec<T> factor = (p + T(1)) / fma(a, T(2), T(1));
  const Vec<T> high = bit_cast<T>(bit_cast<Bits>(a) & upper_half);
  const Vec<T> y = detail::scaled_exp(-high * high, (a - high) * (a + high), -a * a, factor);
  return select(x < T(0), T(2) - y, y);
}

}  // namespace oarlock
