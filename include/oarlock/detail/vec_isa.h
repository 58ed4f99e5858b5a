// What ol::Vec needs and the vector extensions can't say, on raw vectors: all that depends on the
// instruction set is here. Every function ends in a portable form.
#pragma once

#include <cstdint>

#include "half.h"

#if defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__AVX512VL__)
#define OL_VEC_NATIVE_BYTES 64
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define OL_VEC_NATIVE_BYTES 32
#else
#define OL_VEC_NATIVE_BYTES 16
#endif

// Defining this as 16, 32 or 64 runs a kernel at another target's width, on portable code.
#ifndef OL_VEC_BYTES
#define OL_VEC_BYTES OL_VEC_NATIVE_BYTES
#endif

#if OL_VEC_BYTES == OL_VEC_NATIVE_BYTES
#if OL_VEC_BYTES == 64
#define OL_VEC_AVX512
#define OL_VEC_AVX
#elif OL_VEC_BYTES == 32
#define OL_VEC_AVX2
#define OL_VEC_AVX
#elif defined(__SSE2__) && !defined(__AVX__)
#define OL_VEC_SSE2
#elif defined(__aarch64__)
#define OL_VEC_NEON
#elif defined(__ARM_NEON) && defined(__ARM_FEATURE_FMA) && !defined(__clang__)
#define OL_VEC_NEON32
#endif
#endif

// Sanitizers don't see the lanes of a masked access, so they get plain loads and stores.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define OL_VEC_SANITIZED
#elif defined(__has_feature)
#if __has_feature(address_sanitizer) || __has_feature(thread_sanitizer)
#define OL_VEC_SANITIZED
#endif
#endif

// An operand in a register or in memory. Given that choice clang always spills, so it gets none.
#ifdef __clang__
#define OL_VEC_OPERAND "v"
#else
#define OL_VEC_OPERAND "vm"
#endif

#define OL_VEC_INLINE __attribute__((always_inline)) inline

namespace oarlock::detail::isa {

inline constexpr int kBytes = OL_VEC_BYTES;
static_assert(kBytes == 16 || kBytes == 32 || kBytes == 64, "OL_VEC_BYTES is 16, 32 or 64");

template <class A, class B>
inline constexpr bool is_same = false;
template <class A>
inline constexpr bool is_same<A, A> = true;
template <class T>
inline constexpr bool is_real = is_same<T, float> || is_same<T, double>;

template <int Bytes>
struct Integers;
// clang-format off
template <> struct Integers<1> { using Signed = int8_t; using Unsigned = uint8_t; };
template <> struct Integers<2> { using Signed = int16_t; using Unsigned = uint16_t; };
template <> struct Integers<4> { using Signed = int32_t; using Unsigned = uint32_t; };
template <> struct Integers<8> { using Signed = int64_t; using Unsigned = uint64_t; };
// clang-format on
template <class T>
using Signed = typename Integers<sizeof(T)>::Signed;
template <class T>
using Unsigned = typename Integers<sizeof(T)>::Unsigned;

template <class T, int N>
struct RawOf {
  typedef T Type __attribute__((vector_size(N * sizeof(T))));
  typedef T InMemory __attribute__((vector_size(N * sizeof(T)), aligned(sizeof(T)), may_alias));
};
template <class T, int N = kBytes / sizeof(T)>
using Raw = typename RawOf<T, N>::Type;

// gcc turns a loop that only moves vectors (filling or storing a tile) into a memcpy in 16-byte
// pieces, which forces the tile onto the stack. It leaves alone a value that it can't see through.
template <class R>
OL_VEC_INLINE R opaque(R v) {
#if defined(OL_VEC_AVX) && !defined(__clang__)
  if constexpr (sizeof v == kBytes) __asm__("" : "+v"(v));
#endif
  return v;
}

template <class T, int N>
OL_VEC_INLINE Raw<T, N> load(const void* p) {
  return opaque<Raw<T, N>>(*static_cast<const typename RawOf<T, N>::InMemory*>(p));
}

template <class T, int N>
OL_VEC_INLINE void store(void* p, Raw<T, N> v) {
  *static_cast<typename RawOf<T, N>::InMemory*>(p) = opaque(v);
}

template <int... I>
struct Indices {
  using Doubled = Indices<I..., (int(sizeof...(I)) + I)...>;
};
template <int N>
struct CountTo {
  using Type = typename CountTo<N / 2>::Type::Doubled;
};
template <>
struct CountTo<1> {
  using Type = Indices<0>;
};
template <class T>
using LaneIndices = typename CountTo<kBytes / sizeof(T)>::Type;

template <class T, int... I>
OL_VEC_INLINE Raw<T> broadcast(T x, Indices<I...>) {
  return Raw<T>{(void(I), x)...};
}

template <class T, int... I>
OL_VEC_INLINE Raw<T> iota(Indices<I...>) {
  return Raw<T>{T(I)...};
}

// Lane i of the result is lane Pick::source(i) of a and b laid end to end.
template <class T, class Pick, int... I>
OL_VEC_INLINE Raw<T> shuffle(Raw<T> a, Raw<T> b, Indices<I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::source(I)...);
#else
  constexpr Raw<Signed<T>> sources{Signed<T>(Pick::source(I))...};
  return __builtin_shuffle(a, b, sources);
#endif
}

// Each lane of a mask is all ones or all zeros.
template <class T>
OL_VEC_INLINE Raw<T> select(Raw<Signed<T>> mask, Raw<T> a, Raw<T> b) {
#if defined(OL_VEC_AVX512)
  return mask ? a : b;
#elif defined(OL_VEC_AVX2)
  return mask < 0 ? a : b;  // vblendv reads the sign bit
#else
  return Raw<T>((mask & Raw<Signed<T>>(a)) | (~mask & Raw<Signed<T>>(b)));
#endif
}

OL_VEC_INLINE bool any(Raw<char> mask) {
#if defined(OL_VEC_AVX512)
  return __builtin_ia32_cvtb2mask512(mask) != 0;
#elif defined(OL_VEC_AVX2)
  return __builtin_ia32_pmovmskb256(mask) != 0;
#elif defined(OL_VEC_SSE2)
  return __builtin_ia32_pmovmskb128(mask) != 0;
#else
  uint64_t seen = 0;
  for (int i = 0; i < kBytes / 8; ++i) seen |= Raw<uint64_t>(mask)[i];
  return seen != 0;
#endif
}

// Next to a small array gcc warns of the large pieces below, though `bytes` rules them out.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Warray-bounds"
#pragma GCC diagnostic ignored "-Wstringop-overflow"
#endif

// Copies fewer than 2 * Piece bytes without calling memcpy, which would spill every vector.
template <int Piece, int Smallest>
OL_VEC_INLINE void copy_short(char* to, const char* from, int bytes) {
  if (bytes & Piece) __builtin_memcpy(to, from, Piece);
  if constexpr (Piece > Smallest) {
    copy_short<Piece / 2, Smallest>(to + (bytes & Piece), from + (bytes & Piece), bytes);
  }
}

#pragma GCC diagnostic pop

#ifdef OL_VEC_AVX512
#ifdef __clang__
using MaskedBytes = Raw<char>;
#else
using MaskedBytes = char;
#endif
OL_VEC_INLINE uint64_t low_bits(int n) { return n < 64 ? (uint64_t(1) << n) - 1 : ~uint64_t(0); }
#endif

// The first count lanes, 0 <= count <= N, and zeros after them.
template <class T, int N>
OL_VEC_INLINE Raw<T, N> load_first(const void* p, int count) {
#if defined(OL_VEC_AVX512) && !defined(OL_VEC_SANITIZED)
  const Raw<char> bytes = __builtin_ia32_loaddquqi512_mask(
      static_cast<const MaskedBytes*>(p), Raw<char>{}, low_bits(count * sizeof(T)));
  return *reinterpret_cast<const typename RawOf<T, N>::InMemory*>(&bytes);
#else
#if defined(OL_VEC_AVX2) && !defined(OL_VEC_SANITIZED)
  if constexpr (sizeof(T) >= 4 && N * sizeof(T) == 32) {
    const Raw<int> mask = Raw<int>{0, 4, 8, 12, 16, 20, 24, 28} < count * int(sizeof(T));
    return Raw<T, N>(__builtin_ia32_maskloadd256(static_cast<const Raw<int>*>(p), mask));
  }
#endif
  Raw<T, N> v{};
  if constexpr (N <= 4) {
#pragma GCC unroll 4
    for (int i = 0; i < N; ++i) {
      if (i < count) v[i] = static_cast<const T*>(p)[i];
    }
  } else {
    copy_short<sizeof v, sizeof(T)>(reinterpret_cast<char*>(&v), static_cast<const char*>(p),
                                    count * sizeof(T));
  }
  return v;
#endif
}

// AVX2's masked store is not used: it is microcoded on AMD, and slower there than plain stores.
template <class T, int N>
OL_VEC_INLINE void store_first(void* p, Raw<T, N> v, int count) {
#if defined(OL_VEC_AVX512) && !defined(OL_VEC_SANITIZED)
  Raw<char> bytes{};
  __builtin_memcpy(&bytes, &v, sizeof v);
  __builtin_ia32_storedquqi512_mask(static_cast<MaskedBytes*>(p), bytes,
                                    low_bits(count * sizeof(T)));
#else
  copy_short<sizeof v, sizeof(T)>(static_cast<char*>(p), reinterpret_cast<const char*>(&v),
                                  count * sizeof(T));
#endif
}

template <class To, class From, int... I>
OL_VEC_INLINE Raw<To, sizeof...(I)> cast_lanes(Raw<From, sizeof...(I)> v, Indices<I...>) {
  return Raw<To, sizeof...(I)>{To(v[I])...};
}

// As static_cast on each lane, in the steps for which gcc finds vector instructions.
template <class To, class From, int N>
OL_VEC_INLINE Raw<To, N> convert(Raw<From, N> v) {
  if constexpr (is_real<To> && sizeof(From) < 4) {
    return convert<To, int32_t, N>(convert<int32_t, From, N>(v));
  } else if constexpr (sizeof(To) > sizeof(From)) {
    return cast_lanes<To, From>(v, typename CountTo<N>::Type{});
  } else if constexpr (is_real<From> && sizeof(To) < 4) {
    return convert<To, int32_t, N>(__builtin_convertvector(v, Raw<int32_t, N>));
  } else if constexpr (sizeof(From) > 2 * sizeof(To)) {
    using Step = typename Integers<sizeof(From) / 2>::Signed;
    return convert<To, Step, N>(__builtin_convertvector(v, Raw<Step, N>));
  } else {
    return __builtin_convertvector(v, Raw<To, N>);
  }
}

inline constexpr int kFloats = kBytes / 4;
template <class Format>
using Encoded = Raw<typename Format::Bits, kFloats>;

template <class Format>
OL_VEC_INLINE Raw<float> decode(Encoded<Format> codes) {
  Raw<float> v;
  if constexpr (is_same<Format, Binary16>) {
#if defined(OL_VEC_AVX)
    __asm__("vcvtph2ps %1, %0" : "=v"(v) : OL_VEC_OPERAND(codes));
    return v;
#elif defined(OL_VEC_NEON)
    __asm__("fcvtl %0.4s, %1.4h" : "=w"(v) : "w"(codes));
    return v;
#endif
  }
  if constexpr (sizeof(typename Format::Bits) == 1) {
    v = decode<Binary16>(Format::as_binary16(convert<uint16_t, uint8_t, kFloats>(codes)));
    return v * Format::kScale;
  } else {
    return Format::template decode<Raw<float>>(convert<uint32_t, uint16_t, kFloats>(codes));
  }
}

template <class Format>
OL_VEC_INLINE Encoded<Format> encode(Raw<float> v) {
  Encoded<Format> codes;
  if constexpr (is_same<Format, Binary16>) {
#if defined(OL_VEC_AVX)
    __asm__("vcvtps2ph $0, %1, %0" : "=v"(codes) : "v"(v));  // 0: to nearest even
    return codes;
#elif defined(OL_VEC_NEON)
    __asm__("fcvtn %0.4h, %1.4s" : "=w"(codes) : "w"(v));
    return codes;
#endif
  }
  const Raw<uint32_t> bits = Format::template encode<Raw<float>, Raw<uint32_t>>(v);
  codes = convert<typename Format::Bits, uint32_t, kFloats>(bits);
  return codes;
}

// gcc makes scalar code of these on 32-bit ARM, whose NEON flushes subnormal floats to zero.
#ifdef OL_VEC_NEON32
#define OL_VEC_BINARY(name, symbol, instruction)                             \
  template <class R>                                                         \
  OL_VEC_INLINE auto name(R a, R b) {                                        \
    decltype(a symbol b) result;                                             \
    if constexpr (is_same<R, Raw<float>>) {                                  \
      __asm__(instruction " %q0, %q1, %q2" : "=w"(result) : "w"(a), "w"(b)); \
    } else {                                                                 \
      result = a symbol b;                                                   \
    }                                                                        \
    return result;                                                           \
  }
#else
#define OL_VEC_BINARY(name, symbol, instruction) \
  template <class R>                             \
  OL_VEC_INLINE auto name(R a, R b) {            \
    return a symbol b;                           \
  }
#endif
OL_VEC_BINARY(add, +, "vadd.f32")
OL_VEC_BINARY(subtract, -, "vsub.f32")
OL_VEC_BINARY(multiply, *, "vmul.f32")
OL_VEC_BINARY(equal, ==, "vceq.f32")
OL_VEC_BINARY(less, <, "vclt.f32")
OL_VEC_BINARY(less_equal, <=, "vcle.f32")
#undef OL_VEC_BINARY

// Fused wherever the target has the instruction, whatever -ffp-contract says.
template <class T>
OL_VEC_INLINE Raw<T> fma(Raw<T> a, Raw<T> b, Raw<T> c) {
#if defined(__clang__) && !defined(__arm__)
#pragma clang fp contract(on)
  return a * b + c;
#elif defined(OL_VEC_AVX512)
  constexpr int kCurrentRounding = 4;
  if constexpr (sizeof(T) == 4) {
    return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, kCurrentRounding);
  } else {
    return __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, kCurrentRounding);
  }
#elif defined(OL_VEC_AVX2)
  if constexpr (sizeof(T) == 4) {
    return __builtin_ia32_vfmaddps256(a, b, c);
  } else {
    return __builtin_ia32_vfmaddpd256(a, b, c);
  }
#elif defined(OL_VEC_NEON)
  if constexpr (sizeof(T) == 4) {
    return __builtin_aarch64_fmav4sf(a, b, c);
  } else {
    return __builtin_aarch64_fmav2df(a, b, c);
  }
#elif defined(__FP_FAST_FMA) || defined(__ARM_FEATURE_FMA)
#ifdef OL_VEC_NEON32
  if constexpr (sizeof(T) == 4) {
    __asm__("vfma.f32 %q0, %q1, %q2" : "+w"(c) : "w"(a), "w"(b));
    return c;
  }
#endif
  for (int i = 0; i < int(kBytes / sizeof(T)); ++i) {
    c[i] = sizeof(T) == 4 ? __builtin_fmaf(a[i], b[i], c[i]) : __builtin_fma(a[i], b[i], c[i]);
  }
  return c;
#else
  return a * b + c;
#endif
}

// One instruction, spelt for float and for double, that writes `result`.
#if defined(OL_VEC_NEON)
#define OL_VEC_ASM(single, twice, ...)                                        \
  if constexpr (sizeof(T) == 4) __asm__(single : "=w"(result) : __VA_ARGS__); \
  if constexpr (sizeof(T) == 8) __asm__(twice : "=w"(result) : __VA_ARGS__)
#else
#define OL_VEC_ASM(single, twice, ...)                                        \
  if constexpr (sizeof(T) == 4) __asm__(single : "=v"(result) : __VA_ARGS__); \
  if constexpr (sizeof(T) == 8) __asm__(twice : "=v"(result) : __VA_ARGS__)
#endif

// NaN where either is. x86 passes on only a NaN in `a`; the test of `b` folds if it is a constant.
template <class T, bool Max>
OL_VEC_INLINE Raw<T> extreme(Raw<T> a, Raw<T> b) {
  Raw<T> result;
#if defined(OL_VEC_NEON)
  if constexpr (Max) {
    OL_VEC_ASM("fmax %0.4s, %1.4s, %2.4s", "fmax %0.2d, %1.2d, %2.2d", "w"(a), "w"(b));
  } else {
    OL_VEC_ASM("fmin %0.4s, %1.4s, %2.4s", "fmin %0.2d, %1.2d, %2.2d", "w"(a), "w"(b));
  }
  return result;
#else
#ifdef OL_VEC_NEON32
  if constexpr (sizeof(T) == 4) {
    if constexpr (Max) __asm__("vmax.f32 %q0, %q1, %q2" : "=w"(result) : "w"(a), "w"(b));
    if constexpr (!Max) __asm__("vmin.f32 %q0, %q1, %q2" : "=w"(result) : "w"(a), "w"(b));
    return result;
  }
#endif
  // gcc makes a compare and a blend of the portable form when one side is a constant.
#if defined(OL_VEC_AVX) && !defined(__clang__)
  if constexpr (Max) {
    OL_VEC_ASM("vmaxps %1, %2, %0", "vmaxpd %1, %2, %0", "vm"(a), "v"(b));
  } else {
    OL_VEC_ASM("vminps %1, %2, %0", "vminpd %1, %2, %0", "vm"(a), "v"(b));
  }
#elif defined(OL_VEC_SSE2) && !defined(__clang__)
  if constexpr (sizeof(T) == 4) {
    result = Max ? __builtin_ia32_maxps(b, a) : __builtin_ia32_minps(b, a);
  } else {
    result = Max ? __builtin_ia32_maxpd(b, a) : __builtin_ia32_minpd(b, a);
  }
#else
  result = (Max ? b > a : b < a) ? b : a;
#endif
  return Raw<T>(Raw<Signed<T>>(result) | Raw<Signed<T>>(b != b));
#endif
}

template <class T>
OL_VEC_INLINE Raw<T> sqrt(Raw<T> a) {
  Raw<T> result = a;
#if defined(OL_VEC_AVX)
  OL_VEC_ASM("vsqrtps %1, %0", "vsqrtpd %1, %0", "v"(a));
#elif defined(OL_VEC_SSE2)
  OL_VEC_ASM("sqrtps %1, %0", "sqrtpd %1, %0", "v"(a));
#elif defined(OL_VEC_NEON)
  OL_VEC_ASM("fsqrt %0.4s, %1.4s", "fsqrt %0.2d, %1.2d", "w"(a));
#else
  for (int i = 0; i < int(kBytes / sizeof(T)); ++i) {
    result[i] = sizeof(T) == 4 ? __builtin_sqrtf(a[i]) : __builtin_sqrt(a[i]);
  }
#endif
  return result;
}

// The values are x86's immediates; 8 suppresses the inexact exception.
enum Rounding { kNearestEven = 8, kDown = 9, kUp = 10 };

template <class T, Rounding Mode>
OL_VEC_INLINE Raw<T> round(Raw<T> a) {
  Raw<T> result;
#if defined(OL_VEC_AVX512)
  OL_VEC_ASM("vrndscaleps %2, %1, %0", "vrndscalepd %2, %1, %0", "v"(a), "n"(int(Mode)));
#elif defined(OL_VEC_AVX2)
  OL_VEC_ASM("vroundps %2, %1, %0", "vroundpd %2, %1, %0", "v"(a), "n"(int(Mode)));
#elif defined(OL_VEC_NEON)
  if constexpr (Mode == kDown) {
    OL_VEC_ASM("frintm %0.4s, %1.4s", "frintm %0.2d, %1.2d", "w"(a));
  } else if constexpr (Mode == kUp) {
    OL_VEC_ASM("frintp %0.4s, %1.4s", "frintp %0.2d, %1.2d", "w"(a));
  } else {
    OL_VEC_ASM("frintn %0.4s, %1.4s", "frintn %0.2d, %1.2d", "w"(a));
  }
#else
  // From kWhole up every value is an integer, so adding it rounds the smaller ones.
  using Bits = Raw<Signed<T>>;
  constexpr T kWhole = sizeof(T) == 4 ? 0x1p23 : 0x1p52;
  const Bits sign = Bits(a) & Bits(-Raw<T>{});
  const Raw<T> magnitude = Raw<T>(Bits(a) ^ sign);
  result = select<T>(Bits(magnitude < kWhole), magnitude + kWhole - kWhole, magnitude);
  result = Raw<T>(Bits(result) | sign);
  if constexpr (Mode == kDown) result = select<T>(Bits(result > a), result - T(1), result);
  if constexpr (Mode == kUp) result = select<T>(Bits(result < a), result + T(1), result);
  result = Raw<T>(Bits(result) | sign);
#endif
  return result;
}

#undef OL_VEC_ASM
#undef OL_VEC_OPERAND

}  // namespace oarlock::detail::isa
