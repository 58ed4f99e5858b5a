// The floats of 16 and 8 bits. They are storage types: arithmetic on them happens in float.
#pragma once

#include <oarlock/detail/target.h>

#include <cstdint>

#ifdef __CUDACC__
#define OL_HALF_INLINE __host__ __device__ inline
#else
#define OL_HALF_INLINE __attribute__((always_inline)) inline
#endif

namespace oarlock {
namespace detail {

template <class To, class From>
OL_HALF_INLINE To same_bits(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

// The formats. F and U are float and uint32_t, or vectors of them: vec.h runs the same code.

// IEEE 754 binary16: 5 exponent bits with a bias of 15, against float's 127; 10 fraction bits.
struct Binary16 {
  using Bits = uint16_t;

  template <class F, class U>
  static OL_HALF_INLINE F decode(U half) {
#ifdef OARLOCK_DEVICE_PASS
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(uint16_t(half)));
    return value;
#else
    const U magnitude = half & 0x7fffu;
    const U normal = (magnitude << 13) + (112u << 23);
    // A subnormal with fraction f is 2^-14 * (1 + f) - 2^-14.
    const U subnormal = same_bits<U>(same_bits<F>(normal + (1u << 23)) - 0x1p-14f);
    const U finite = magnitude < 0x0400u ? subnormal : normal;
    const U bits = magnitude < 0x7c00u ? finite : normal | 0x7f800000u;
    return same_bits<F>(bits | (half & 0x8000u) << 16);
#endif
  }

  template <class F, class U>
  static OL_HALF_INLINE U encode(F value) {
#ifdef OARLOCK_DEVICE_PASS
    uint16_t half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
#else
    const U bits = same_bits<U>(value);
    const U magnitude = bits & 0x7fffffffu;
    const U normal = (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1u)) >> 13;
    // Floats next to 0.5 are 2^-24 apart, as the subnormals are, so the addition rounds for us.
    const U subnormal = same_bits<U>(same_bits<F>(magnitude) + 0.5f) - 0x3f000000u;
    const U finite = magnitude < (113u << 23) ? subnormal : normal;
    const U special = magnitude > 0x7f800000u ? U{} + 0x7e00u : U{} + 0x7c00u;
    return (magnitude < (143u << 23) ? finite : special) | (bits >> 16 & 0x8000u);
#endif
  }
};

// bfloat16: the upper half of a float.
struct Brain16 {
  using Bits = uint16_t;

  template <class F, class U>
  static OL_HALF_INLINE F decode(U half) {
    return same_bits<F>(half << 16);
  }

  template <class F, class U>
  static OL_HALF_INLINE U encode(F value) {
#if defined(OARLOCK_DEVICE_PASS) && __CUDA_ARCH__ >= 800
    uint16_t half;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
#else
    const U bits = same_bits<U>(value);
    const U rounded = bits + 0x7fffu + (bits >> 16 & 1u);
    return (value == value ? rounded : bits | 0x00400000u) >> 16;
#endif
  }
};

// The two formats of the OCP 8-bit Floating Point Specification. E5M2 is the upper half of a
// binary16. E4M3 has no infinity: its last code is NaN, and the one before is 448. As in PyTorch,
// what is too large for the format becomes infinite in E5M2, and 448 in E4M3.
template <int kFraction>
struct Float8 {
  using Bits = uint8_t;
  static constexpr uint32_t kBias = (1 << (6 - kFraction)) - 1;
  static constexpr uint32_t kCeiling = kFraction == 2 ? 0x7c : 0x7e;
  static constexpr uint32_t kNaN = kFraction == 2 ? 0x7e : 0x7f;

  // Decoding goes through binary16, for which there are instructions: a value is kScale times the
  // binary16 that has the same fields.
  static constexpr float kScale = 1 << (15 - kBias);
  template <class U>
  static OL_HALF_INLINE U as_binary16(U byte) {
    if constexpr (kFraction == 2) {
      return byte << 8;
    } else {
      const U magnitude = byte & 0x7f;
      const U is_nan = (magnitude + 1) & 0x80;  // becomes the exponent's fifth bit
      return (byte & 0x80) << 8 | (is_nan | magnitude) << 7;
    }
  }

  template <class F, class U>
  static OL_HALF_INLINE F decode(U byte) {
    return Binary16::decode<F>(as_binary16(byte)) * kScale;
  }

  template <class F, class U>
  static OL_HALF_INLINE U encode(F value) {
    constexpr uint32_t kDropped = 23 - kFraction, kBelowTie = (1u << (kDropped - 1)) - 1;
    // Floats next to this one are as far apart as the subnormals, so the addition rounds for us.
    constexpr float kRounder = 1 << (kDropped + 1 - kBias);
    const U bits = same_bits<U>(value);
    const U magnitude = bits & 0x7fffffffu;
    const U rebiased = magnitude - ((127 - kBias) << 23);
    const U normal = (rebiased + kBelowTie + (magnitude >> kDropped & 1u)) >> kDropped;
    const U subnormal =
        same_bits<U>(same_bits<F>(magnitude) + kRounder) - same_bits<uint32_t>(+kRounder);
    const U rounded = magnitude < ((128 - kBias) << 23) ? subnormal : normal;
    const U number = rounded < kCeiling ? rounded : U{} + kCeiling;
    return (magnitude > 0x7f800000u ? U{} + kNaN : number) | (bits >> 24 & 0x80u);
  }
};

// Rounding to nearest twice can land on a false tie. Rounding first to the odd neighbour cannot.
OL_HALF_INLINE float round_to_odd(double value) {
  const float nearest = float(value);
  const double back = double(nearest);
  const bool overshot = value < 0 ? back < value : back > value;
  return same_bits<float>((same_bits<uint32_t>(nearest) - overshot) | (back != value));
}

// Exact as far as a double is; beyond, the 11 lowest bits fold into one that says "inexact".
template <class Integer>
OL_HALF_INLINE double widen_to_odd(Integer value) {
  if constexpr (sizeof(Integer) >= 8) {
    const bool is_large = double(value) >= 0x1p53 || double(value) <= -0x1p53;
    if (is_large && (value & 0x7ff)) return double((value & ~Integer(0x7ff)) | 0x800);
  }
  return double(value);
}

// Every conversion to a SmallFloat rounds to nearest, ties to even.
template <class Format>
struct SmallFloat {
  using Bits = typename Format::Bits;
  Bits bits;

  SmallFloat() = default;
  OL_HALF_INLINE SmallFloat(float value)
      : bits(Bits(Format::template encode<float, uint32_t>(value))) {}
  OL_HALF_INLINE SmallFloat(double value) : SmallFloat(round_to_odd(value)) {}
  template <class Integer, class = decltype(Integer() % 2)>
  OL_HALF_INLINE SmallFloat(Integer value) : SmallFloat(widen_to_odd(value)) {}

  static OL_HALF_INLINE SmallFloat from_bits(Bits bits) { return same_bits<SmallFloat>(bits); }

  OL_HALF_INLINE operator float() const { return Format::template decode<float, uint32_t>(bits); }

  OL_HALF_INLINE SmallFloat& operator+=(float other) { return *this = float(*this) + other; }
  OL_HALF_INLINE SmallFloat& operator-=(float other) { return *this = float(*this) - other; }
  OL_HALF_INLINE SmallFloat& operator*=(float other) { return *this = float(*this) * other; }
  OL_HALF_INLINE SmallFloat& operator/=(float other) { return *this = float(*this) / other; }
};

}  // namespace detail

using f16 = detail::SmallFloat<detail::Binary16>;
using bf16 = detail::SmallFloat<detail::Brain16>;
using f8e4m3 = detail::SmallFloat<detail::Float8<3>>;
using f8e5m2 = detail::SmallFloat<detail::Float8<2>>;

}  // namespace oarlock

namespace ol = oarlock;

#undef OL_HALF_INLINE
