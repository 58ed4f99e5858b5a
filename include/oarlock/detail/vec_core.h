// The types behind vec.h: Vec, its mask, and the loop that drives them.
#pragma once

#include "vec_isa.h"

namespace oarlock {

// A count of lanes that is known to the compiler to fill a vector. It converts to its number.
template <int N>
struct AllLanes {
  constexpr operator int64_t() const { return N; }
};

// A truth value for each lane, shared by all the Vecs whose lanes are LaneBytes wide.
template <int LaneBytes>
struct LaneMask {
  using Lane = typename detail::isa::Integers<LaneBytes>::Signed;
  using Raw = detail::isa::Raw<Lane>;
  static constexpr int size = detail::isa::kBytes / LaneBytes;

  Raw raw{};  // all ones or all zeros in each lane

  // True in the first `count` lanes.
  static OL_VEC_INLINE LaneMask first(int64_t count) {
    using Index = typename detail::isa::Integers<LaneBytes == 8 ? 4 : LaneBytes>::Signed;
    const int lanes = count < 0 ? 0 : count < size ? int(count) : size;
    const auto index = detail::isa::iota<Index>(detail::isa::LaneIndices<Index>{});
    return {Raw(index < Index(lanes * LaneBytes / sizeof(Index)))};  // SSE2 has no 64-bit compare
  }

  OL_VEC_INLINE bool operator[](int64_t lane) const { return raw[lane] != 0; }

  friend OL_VEC_INLINE LaneMask operator&(LaneMask a, LaneMask b) { return {a.raw & b.raw}; }
  friend OL_VEC_INLINE LaneMask operator|(LaneMask a, LaneMask b) { return {a.raw | b.raw}; }
  friend OL_VEC_INLINE LaneMask operator^(LaneMask a, LaneMask b) { return {a.raw ^ b.raw}; }
  friend OL_VEC_INLINE LaneMask operator!(LaneMask a) { return {~a.raw}; }
  friend OL_VEC_INLINE LaneMask operator~(LaneMask a) { return {~a.raw}; }
  OL_VEC_INLINE LaneMask& operator&=(LaneMask other) { return *this = *this & other; }
  OL_VEC_INLINE LaneMask& operator|=(LaneMask other) { return *this = *this | other; }
};

namespace detail {

// How elements of type U in memory become the lanes of a Vec<T>, and back.
template <class T, class U>
struct Storage {
  static_assert(sizeof(U) <= sizeof(T), "a Vec can't load or store a type wider than its lanes");
  static constexpr int N = isa::kBytes / sizeof(T);
  using Element = U;
  static OL_VEC_INLINE isa::Raw<T> decode(isa::Raw<U, N> v) { return isa::convert<T, U, N>(v); }
  static OL_VEC_INLINE isa::Raw<U, N> encode(isa::Raw<T> v) { return isa::convert<U, T, N>(v); }
};

template <class T>
struct Storage<T, bool> : Storage<T, uint8_t> {
  static OL_VEC_INLINE auto encode(isa::Raw<T> v) {
    return Storage<isa::Signed<T>, uint8_t>::encode(isa::Raw<isa::Signed<T>>(v != T(0)) & 1);
  }
};

template <class T, class Format>
struct Storage<T, SmallFloat<Format>> {
  static_assert(isa::is_same<T, float>, "8- and 16-bit floats are loaded and stored by Vec<float>");
  using Element = typename Format::Bits;
  static OL_VEC_INLINE isa::Raw<T> decode(isa::Encoded<Format> v) { return isa::decode<Format>(v); }
  static OL_VEC_INLINE isa::Encoded<Format> encode(isa::Raw<T> v) { return isa::encode<Format>(v); }
};

// Integers are added and multiplied as unsigned, so that overflow wraps as it does in numpy.
template <class T, bool = isa::is_real<T>>
struct Wrapping {
  using Raw = isa::Raw<T>;
};
template <class T>
struct Wrapping<T, false> {
  using Raw = isa::Raw<isa::Unsigned<T>>;
};

}  // namespace detail

// As many lanes of T as one register of the target holds.
template <class T>
struct Vec {
  static_assert(!__is_class(T),
                "lanes are plain numbers: load 8- and 16-bit floats into a Vec<float>");

  using Lane = T;
  using Mask = LaneMask<sizeof(T)>;
  using Raw = detail::isa::Raw<T>;
  static constexpr int size = detail::isa::kBytes / sizeof(T);

  Raw raw;  // the compiler's own vector type, for intrinsics

  OL_VEC_INLINE Vec() : raw{} {}
  OL_VEC_INLINE Vec(T x) : raw(detail::isa::broadcast<T>(x, detail::isa::LaneIndices<T>{})) {}
  OL_VEC_INLINE explicit Vec(Raw lanes) : raw(lanes) {}

  // start, start + 1, ...
  static OL_VEC_INLINE Vec iota(T start = 0) {
    return Vec(detail::isa::iota<T>(detail::isa::LaneIndices<T>{})) + start;
  }

  // Loads and stores convert from and to any U that is no wider than T. With a count they touch
  // that many elements and no more; a count beyond 0..size is clamped.
  template <class U>
  static OL_VEC_INLINE Vec load(const U* p, AllLanes<size> = {}, Vec /*fill*/ = {}) {
    using Storage = detail::Storage<T, U>;
    return Vec(Storage::decode(detail::isa::load<typename Storage::Element, size>(p)));
  }

  template <class U>
  static OL_VEC_INLINE Vec load(const U* p, int64_t count) {
    using Storage = detail::Storage<T, U>;
    using Element = typename Storage::Element;
    return Vec(Storage::decode(detail::isa::load_first<Element, size>(p, clamped(count))));
  }

  template <class U>
  static OL_VEC_INLINE Vec load(const U* p, int64_t count, Vec fill) {
    return Vec(detail::isa::select<T>(Mask::first(count).raw, load(p, count).raw, fill.raw));
  }

  template <class U>
  OL_VEC_INLINE void store(U* p, AllLanes<size> = {}) const {
    using Storage = detail::Storage<T, U>;
    detail::isa::store<typename Storage::Element, size>(p, Storage::encode(raw));
  }

  template <class U>
  OL_VEC_INLINE void store(U* p, int64_t count) const {
    using Storage = detail::Storage<T, U>;
    using Element = typename Storage::Element;
    detail::isa::store_first<Element, size>(p, Storage::encode(raw), clamped(count));
  }

  OL_VEC_INLINE T operator[](int64_t lane) const { return raw[lane]; }
  OL_VEC_INLINE void set(int64_t lane, T x) { raw[lane] = x; }

  friend OL_VEC_INLINE Vec operator-(Vec a) { return Vec(Raw(-a.wrap())); }
  friend OL_VEC_INLINE Vec operator+(Vec a, Vec b) {
    return Vec(Raw(detail::isa::add(a.wrap(), b.wrap())));
  }
  friend OL_VEC_INLINE Vec operator-(Vec a, Vec b) {
    return Vec(Raw(detail::isa::subtract(a.wrap(), b.wrap())));
  }
  friend OL_VEC_INLINE Vec operator*(Vec a, Vec b) {
    return Vec(Raw(detail::isa::multiply(a.wrap(), b.wrap())));
  }

  // Integer division truncates and never traps: the unused lanes of a tail divide by zero, to 0.
  friend OL_VEC_INLINE Vec operator/(Vec a, Vec b) {
    if constexpr (detail::isa::is_real<T>) {
      return Vec(a.raw / b.raw);
    } else {
      const Vec negated = -a;
      for (int i = 0; i < size; ++i) {
        const bool may_overflow = T(-1) < T(0) && b[i] == T(-1);
        a.set(i, b[i] == 0 ? T(0) : may_overflow ? negated[i] : T(a[i] / b[i]));
      }
      return a;
    }
  }

  // For integers only. A shift is by 0 to the lane's bits - 1; >> keeps the sign of a signed T.
  friend OL_VEC_INLINE Vec operator~(Vec a) { return Vec(~a.raw); }
  friend OL_VEC_INLINE Vec operator&(Vec a, Vec b) { return Vec(a.raw & b.raw); }
  friend OL_VEC_INLINE Vec operator|(Vec a, Vec b) { return Vec(a.raw | b.raw); }
  friend OL_VEC_INLINE Vec operator^(Vec a, Vec b) { return Vec(a.raw ^ b.raw); }
  friend OL_VEC_INLINE Vec operator<<(Vec a, Vec b) { return Vec(Raw(a.wrap() << b.wrap())); }
  friend OL_VEC_INLINE Vec operator>>(Vec a, Vec b) { return Vec(a.raw >> b.raw); }
  friend OL_VEC_INLINE Vec operator<<(Vec a, int bits) { return Vec(Raw(a.wrap() << bits)); }
  friend OL_VEC_INLINE Vec operator>>(Vec a, int bits) { return Vec(a.raw >> bits); }

  OL_VEC_INLINE Vec& operator+=(Vec other) { return *this = *this + other; }
  OL_VEC_INLINE Vec& operator-=(Vec other) { return *this = *this - other; }
  OL_VEC_INLINE Vec& operator*=(Vec other) { return *this = *this * other; }
  OL_VEC_INLINE Vec& operator/=(Vec other) { return *this = *this / other; }
  OL_VEC_INLINE Vec& operator&=(Vec other) { return *this = *this & other; }
  OL_VEC_INLINE Vec& operator|=(Vec other) { return *this = *this | other; }
  OL_VEC_INLINE Vec& operator^=(Vec other) { return *this = *this ^ other; }
  OL_VEC_INLINE Vec& operator<<=(int bits) { return *this = *this << bits; }
  OL_VEC_INLINE Vec& operator>>=(int bits) { return *this = *this >> bits; }

  friend OL_VEC_INLINE Mask operator==(Vec a, Vec b) {
    return {MaskRaw(detail::isa::equal(a.raw, b.raw))};
  }
  friend OL_VEC_INLINE Mask operator!=(Vec a, Vec b) { return {MaskRaw(a.raw != b.raw)}; }
  friend OL_VEC_INLINE Mask operator<(Vec a, Vec b) {
    return {MaskRaw(detail::isa::less(a.raw, b.raw))};
  }
  friend OL_VEC_INLINE Mask operator<=(Vec a, Vec b) {
    return {MaskRaw(detail::isa::less_equal(a.raw, b.raw))};
  }
  friend OL_VEC_INLINE Mask operator>(Vec a, Vec b) { return b < a; }
  friend OL_VEC_INLINE Mask operator>=(Vec a, Vec b) { return b <= a; }

 private:
  using MaskRaw = typename Mask::Raw;
  OL_VEC_INLINE auto wrap() const { return typename detail::Wrapping<T>::Raw(raw); }
  static OL_VEC_INLINE int clamped(int64_t n) { return n < 0 ? 0 : n < size ? int(n) : size; }
};

// Calls body(i, lanes) for i = 0, size, 2 * size, ... below n. `lanes` is an AllLanes for each
// whole vector and a count for the tail, so a generic lambda is compiled once for either.
template <class T, class Body>
OL_VEC_INLINE __attribute__((flatten)) void for_lanes(int64_t n, Body&& body) {
  constexpr int size = Vec<T>::size;
  int64_t i = 0;
  for (; i + size <= n; i += size) body(i, AllLanes<size>{});
  if (i < n) body(i, (n - i) & (size - 1));  // the mask tells the compiler the count's range
}

}  // namespace oarlock
