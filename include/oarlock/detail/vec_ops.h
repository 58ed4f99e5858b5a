// The functions of vec.h whose results are exact or correctly rounded.
#pragma once

#include "vec_core.h"

namespace oarlock {
namespace detail {

template <class T>
struct Undeduced {
  using Type = T;
};
// A parameter that takes a Vec<T> or a scalar, and leaves it to another to say what T is.
template <class T>
using VecLike = typename Undeduced<Vec<T>>::Type;
template <class T>
using Scalar = typename Undeduced<T>::Type;

}  // namespace detail

// As static_cast on each lane. A float beyond an integer type's range gives an unspecified value.
template <class To, class From>
OL_VEC_INLINE Vec<To> convert(Vec<From> v) {
  static_assert(sizeof(To) == sizeof(From), "lanes change width in load and store only");
  return Vec<To>(__builtin_convertvector(v.raw, typename Vec<To>::Raw));
}

template <class To, class From>
OL_VEC_INLINE Vec<To> bit_cast(Vec<From> v) {
  return Vec<To>(typename Vec<To>::Raw(v.raw));
}

template <int LaneBytes>
OL_VEC_INLINE bool any(LaneMask<LaneBytes> mask) {
  return detail::isa::any(detail::isa::Raw<char>(mask.raw));
}

template <int LaneBytes>
OL_VEC_INLINE bool all(LaneMask<LaneBytes> mask) {
  return !any(!mask);
}

// mask ? a : b
template <class T>
OL_VEC_INLINE Vec<T> select(typename Vec<T>::Mask mask, Vec<T> a, detail::VecLike<T> b) {
  return Vec<T>(detail::isa::select<T>(mask.raw, a.raw, b.raw));
}

template <class T>
OL_VEC_INLINE Vec<T> select(typename Vec<T>::Mask mask, detail::Scalar<T> a, Vec<T> b) {
  return select(mask, Vec<T>(a), b);
}

// a * b + c, with one rounding on every target but x86-64's baseline.
template <class T>
OL_VEC_INLINE Vec<T> fma(Vec<T> a, detail::VecLike<T> b, detail::VecLike<T> c) {
  if constexpr (detail::isa::is_real<T>) {
    return Vec<T>(detail::isa::fma<T>(a.raw, b.raw, c.raw));
  } else {
    return a * b + c;
  }
}

template <class T>
OL_VEC_INLINE Vec<T> fma(detail::Scalar<T> a, Vec<T> b, detail::VecLike<T> c) {
  return fma(b, a, c);
}

// NaN where either side is NaN, as numpy's maximum. One instruction when b is a constant.
template <class T>
OL_VEC_INLINE Vec<T> max(Vec<T> a, Vec<T> b) {
  if constexpr (detail::isa::is_real<T>) {
    return Vec<T>(detail::isa::extreme<T, true>(a.raw, b.raw));
  } else {
    return Vec<T>(a.raw > b.raw ? a.raw : b.raw);
  }
}

template <class T>
OL_VEC_INLINE Vec<T> min(Vec<T> a, Vec<T> b) {
  if constexpr (detail::isa::is_real<T>) {
    return Vec<T>(detail::isa::extreme<T, false>(a.raw, b.raw));
  } else {
    return Vec<T>(a.raw < b.raw ? a.raw : b.raw);
  }
}

// Scalars get overloads of their own, so that the all-vector forms win over std::max and the like.
template <class T>
OL_VEC_INLINE Vec<T> max(Vec<T> a, detail::Scalar<T> b) {
  return max(a, Vec<T>(b));
}

template <class T>
OL_VEC_INLINE Vec<T> max(detail::Scalar<T> a, Vec<T> b) {
  return max(b, Vec<T>(a));
}

template <class T>
OL_VEC_INLINE Vec<T> min(Vec<T> a, detail::Scalar<T> b) {
  return min(a, Vec<T>(b));
}

template <class T>
OL_VEC_INLINE Vec<T> min(detail::Scalar<T> a, Vec<T> b) {
  return min(b, Vec<T>(a));
}

template <class T>
OL_VEC_INLINE Vec<T> clamp(Vec<T> x, Vec<T> low, Vec<T> high) {
  return min(max(x, low), high);
}

template <class T, class Low, class High>
OL_VEC_INLINE Vec<T> clamp(Vec<T> x, Low low, High high) {
  return clamp(x, Vec<T>(low), Vec<T>(high));
}

template <class T>
OL_VEC_INLINE Vec<T> abs(Vec<T> x) {
  if constexpr (detail::isa::is_real<T>) {
    using Bits = detail::isa::Unsigned<T>;
    return bit_cast<T>(bit_cast<Bits>(x) & (~Bits(0) >> 1));
  } else {
    return T(-1) < T(0) ? max(x, -x) : x;
  }
}

template <class T>
OL_VEC_INLINE Vec<T> copysign(Vec<T> magnitude, detail::VecLike<T> sign) {
  static_assert(detail::isa::is_real<T>, "copysign takes float or double lanes");
  using Bits = detail::isa::Unsigned<T>;
  return bit_cast<T>(bit_cast<Bits>(abs(magnitude)) | (bit_cast<Bits>(sign) & ~(~Bits(0) >> 1)));
}

template <class T>
OL_VEC_INLINE Vec<T> sqrt(Vec<T> x) {
  static_assert(detail::isa::is_real<T>, "sqrt takes float or double lanes");
  return Vec<T>(detail::isa::sqrt<T>(x.raw));
}

namespace detail {

template <isa::Rounding Mode, class T>
OL_VEC_INLINE Vec<T> round_to_integer(Vec<T> x) {
  if constexpr (isa::is_real<T>) x.raw = isa::round<T, Mode>(x.raw);
  return x;
}

template <class Pick, class T>
OL_VEC_INLINE Vec<T> shuffle(Vec<T> a, Vec<T> b) {
  return Vec<T>(isa::shuffle<T, Pick>(a.raw, b.raw, isa::LaneIndices<T>{}));
}

template <int Distance>
struct Butterfly {
  static constexpr int source(int i) { return i ^ Distance; }
};

enum class Fold { kSum, kMax, kMin };

template <Fold How, class T, int Distance = Vec<T>::size / 2>
OL_VEC_INLINE T fold(Vec<T> v) {
  if constexpr (Distance == 0) {
    return v[0];
  } else {
    const Vec<T> other = shuffle<Butterfly<Distance>>(v, v);
    if constexpr (How == Fold::kSum) v += other;
    if constexpr (How == Fold::kMax) v = max(v, other);
    if constexpr (How == Fold::kMin) v = min(v, other);
    return fold<How, T, Distance / 2>(v);
  }
}

// One round of a transpose makes the Low or High one of two rows that are Distance apart. Within
// 16 bytes it interleaves them and beyond it swaps blocks, since each is one shuffle on any target.
template <class T, int Distance, bool High>
struct TransposeRound {
  static constexpr int source(int i) {
    constexpr int n = Vec<T>::size, block = 16 / sizeof(T);
    if (Distance < block) return i % 2 * n + i / block * block + (High * block + i % block) / 2;
    return (i & Distance ? n + i - Distance : i) + High * Distance;
  }
};

template <int Distance, class T>
OL_VEC_INLINE void transpose_rounds(Vec<T>* rows) {
#pragma GCC unroll 64
  for (int i = 0; i < Vec<T>::size; ++i) {
    if (i & Distance) continue;
    const Vec<T> a = rows[i], b = rows[i + Distance];
    rows[i] = shuffle<TransposeRound<T, Distance, false>>(a, b);
    rows[i + Distance] = shuffle<TransposeRound<T, Distance, true>>(a, b);
  }
  if constexpr (Distance > 1) transpose_rounds<Distance / 2>(rows);
}

}  // namespace detail

template <class T>
OL_VEC_INLINE Vec<T> floor(Vec<T> x) {
  return detail::round_to_integer<detail::isa::kDown>(x);
}

template <class T>
OL_VEC_INLINE Vec<T> ceil(Vec<T> x) {
  return detail::round_to_integer<detail::isa::kUp>(x);
}

// Ties go to the even neighbour, as in numpy and unlike std::round.
template <class T>
OL_VEC_INLINE Vec<T> round(Vec<T> x) {
  return detail::round_to_integer<detail::isa::kNearestEven>(x);
}

template <class T>
OL_VEC_INLINE T reduce_sum(Vec<T> v) {
  return detail::fold<detail::Fold::kSum>(v);
}

template <class T>
OL_VEC_INLINE T reduce_max(Vec<T> v) {
  return detail::fold<detail::Fold::kMax>(v);
}

template <class T>
OL_VEC_INLINE T reduce_min(Vec<T> v) {
  return detail::fold<detail::Fold::kMin>(v);
}

// Transposes a square of size x size lanes in place, in registers.
template <class T>
OL_VEC_INLINE void transpose(Vec<T> (&rows)[Vec<T>::size]) {
  detail::transpose_rounds<Vec<T>::size / 2>(rows);
}

}  // namespace oarlock
