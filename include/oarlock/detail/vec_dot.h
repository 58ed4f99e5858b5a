// The widening dot product of vec.h: sums of products of narrow integers, in 32-bit lanes.
#pragma once

#include "vec_ops.h"

#if defined(OL_VEC_AVX512) && defined(__AVX512VNNI__)
#define OL_VEC_VNNI
#elif defined(OL_VEC_NEON) && defined(__ARM_FEATURE_DOTPROD)
#define OL_VEC_SDOT
#endif

namespace oarlock {
namespace detail {

// The even and the odd lanes of v, as lanes of the signed type Wide, which is twice as wide.
template <class Wide, class T>
OL_VEC_INLINE Vec<Wide> even_lanes(Vec<T> v) {
  constexpr int kBits = 8 * sizeof(T);
  if constexpr (T(-1) < T(0)) return (bit_cast<Wide>(v) << kBits) >> kBits;
  return bit_cast<Wide>(v) & Wide((1 << kBits) - 1);
}

template <class Wide, class T>
OL_VEC_INLINE Vec<Wide> odd_lanes(Vec<T> v) {
  if constexpr (T(-1) < T(0)) return bit_cast<Wide>(v) >> 8 * sizeof(T);
  return bit_cast<Wide>(bit_cast<isa::Unsigned<Wide>>(v) >> 8 * sizeof(T));
}

}  // namespace detail

// Lane i is sums[i] + a[2i] b[2i] + a[2i + 1] b[2i + 1]. Nothing saturates; the lane wraps.
OL_VEC_INLINE Vec<int32_t> widening_dot(Vec<int16_t> a, Vec<int16_t> b, Vec<int32_t> sums) {
#if defined(OL_VEC_VNNI)
  __asm__("vpdpwssd %2, %1, %0" : "+v"(sums.raw) : "v"(a.raw), "v"(b.raw));
  return sums;
#elif defined(OL_VEC_AVX)
  Vec<int32_t> pairs;
  __asm__("vpmaddwd %2, %1, %0" : "=v"(pairs.raw) : "v"(a.raw), "v"(b.raw));
  return sums + pairs;
#elif defined(OL_VEC_SSE2)
  return sums + Vec<int32_t>(__builtin_ia32_pmaddwd128(a.raw, b.raw));
#elif defined(OL_VEC_NEON)
  Vec<int32_t> low, high;
  __asm__("smull %0.4s, %1.4h, %2.4h" : "=w"(low.raw) : "w"(a.raw), "w"(b.raw));
  __asm__("smull2 %0.4s, %1.8h, %2.8h" : "=w"(high.raw) : "w"(a.raw), "w"(b.raw));
  __asm__("addp %0.4s, %0.4s, %1.4s" : "+w"(low.raw) : "w"(high.raw));
  return sums + low;
#else
  return sums + detail::even_lanes<int32_t>(a) * detail::even_lanes<int32_t>(b) +
         detail::odd_lanes<int32_t>(a) * detail::odd_lanes<int32_t>(b);
#endif
}

// Lane i is sums[i] + a[4i] b[4i] + ... + a[4i + 3] b[4i + 3], where a is uint8_t or int8_t.
template <class A>
OL_VEC_INLINE Vec<int32_t> widening_dot(Vec<A> a, Vec<int8_t> b, Vec<int32_t> sums) {
  constexpr bool kIsSigned = detail::isa::is_same<A, int8_t>;
  static_assert(kIsSigned || detail::isa::is_same<A, uint8_t>, "a has uint8_t or int8_t lanes");
#if defined(OL_VEC_VNNI)
  // The instruction takes an unsigned a, and a signed one is (a ^ 128) - 128.
  if constexpr (kIsSigned) {
    const Vec<uint8_t> top = 128;
    return widening_dot(bit_cast<uint8_t>(a) ^ top, b, sums) - widening_dot(top, b, 0);
  }
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sums.raw) : "v"(a.raw), "v"(b.raw));
  return sums;
#elif defined(OL_VEC_SDOT)
  // The instruction takes a signed a, and an unsigned one is (a ^ 128) + 128.
  if constexpr (!kIsSigned) {
    const Vec<int8_t> top = -128;
    return widening_dot(bit_cast<int8_t>(a) ^ top, b, sums) - widening_dot(top, b, 0);
  }
  __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums.raw) : "w"(a.raw), "w"(b.raw));
  return sums;
#else
  const Vec<int16_t> a_even = detail::even_lanes<int16_t>(a), a_odd = detail::odd_lanes<int16_t>(a);
  const Vec<int16_t> b_even = detail::even_lanes<int16_t>(b), b_odd = detail::odd_lanes<int16_t>(b);
#if defined(OL_VEC_NEON)
  // The product of two bytes fits 16 bits.
  __asm__("sadalp %0.4s, %1.8h" : "+w"(sums.raw) : "w"((a_even * b_even).raw));
  __asm__("sadalp %0.4s, %1.8h" : "+w"(sums.raw) : "w"((a_odd * b_odd).raw));
  return sums;
#else
  return widening_dot(a_odd, b_odd, widening_dot(a_even, b_even, sums));
#endif
#endif
}

}  // namespace oarlock
