// From floats to bytes, four vectors at a time, and the scales and zero points that say how.
#pragma once

#include <oarlock/op.h>
#include <oarlock/vec.h>

namespace builtin::integer {

using Floats = ol::Vec<float>;
using Words = ol::Vec<int32_t>;

// So many elements are four vectors of floats, and one of bytes.
inline constexpr int kLanes = Floats::size, kChunk = 4 * kLanes;

// A scale or a zero point that a whole tensor shares.
template <class T>
[[gnu::noinline]] T one_value(const char* name, ol::In<T> tensor, T if_absent = 0) {
  OL_CHECK(!tensor || tensor.size() == 1, name, " has shape ", tensor, ", expected one value");
  return tensor ? tensor[0] : if_absent;
}

// A byte for each lane. In 16-byte vectors gcc would move them one by one.
OL_VEC_INLINE Words load_bytes(const uint8_t* bytes) {
#if defined(OL_VEC_NEON) || defined(OL_VEC_SSE2)
  int32_t four;
  __builtin_memcpy(&four, bytes, 4);
  Words words(Words::Raw{four});
#ifdef OL_VEC_NEON
  __asm__("uxtl %0.8h, %0.8b\n\tuxtl %0.4s, %0.4h" : "+w"(words.raw));
#else
  __asm__("punpcklbw %1, %0\n\tpunpcklwd %1, %0" : "+&x"(words.raw) : "x"(Words::Raw{}));
#endif
  return words;
#else
  return Words::load(bytes);
#endif
}

// NaN becomes `low`.
OL_VEC_INLINE Floats saturate(Floats x, Floats low, Floats high) {
#ifdef __SSE2__
  x.raw = x.raw > low.raw ? x.raw : low.raw;
  return Floats(x.raw < high.raw ? x.raw : high.raw);
#else
  return min(select(x > low, x, low), high);
#endif
}

// Rounds to the nearest integer, ties to even, then adds the zero point and saturates to Q.
template <class Q>
struct Rounder {
  int zero_point;
  float low, high;  // before the zero point is added

  explicit Rounder(int zero = 0) : zero_point(zero), low((Q(-1) < 0 ? -128 : 0) - zero) {
    high = low + 255;
  }

  // Clamps to these bounds first.
  Rounder within(float least, float most) const {
    Rounder narrower = *this;
    narrower.low = saturate(least, low, high)[0], narrower.high = saturate(most, low, high)[0];
    return narrower;
  }

  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits of a float.
  OL_VEC_INLINE Words operator()(Floats x) const {
    return ol::bit_cast<int32_t>(saturate(x, low, high) + 0x1.8p23f) + zero_point;
  }

  // Stores kChunk elements. value(i) is the vector that starts at element i.
  template <class F>
  OL_VEC_INLINE void store_chunk(Q* y, F value) const {
#ifdef OL_VEC_AVX2
    // The packs saturate, and NaN converts to the lowest integer, so `low` can wait for the bytes.
    const auto whole = [&](int i) __attribute__((always_inline)) {
      const Floats x = value(i), top = high;
      return __builtin_ia32_cvtps2dq256(top.raw < x.raw ? top.raw : x.raw);
    };
    constexpr int kLowest = Q(-1) < 0 ? -128 : 0;
    const int16_t zero = int16_t(zero_point - kLowest);
    const auto first = __builtin_ia32_packssdw256(whole(0), whole(kLanes)) + zero;
    const auto second = __builtin_ia32_packssdw256(whole(2 * kLanes), whole(3 * kLanes)) + zero;
    // They also work on each half of a vector by itself, which this undoes.
    const Words bytes(__builtin_ia32_permvarsi256(
        Words::Raw(__builtin_ia32_packuswb256(first, second)), Words::Raw{0, 4, 1, 5, 2, 6, 3, 7}));
    const uint8_t least = uint8_t((*this)(low)[0] - kLowest);
    (ol::bit_cast<Q>(max(ol::bit_cast<uint8_t>(bytes), least)) ^ Q(kLowest)).store(y);
#elif defined(OL_VEC_AVX512)
#pragma GCC unroll 4
    for (int i = 0; i < kChunk; i += kLanes) {
      Q bytes __attribute__((vector_size(kLanes)));
      __asm__("vpmovdb %1, %0" : "=v"(bytes) : "v"((*this)(value(i)).raw));
      __builtin_memcpy(y + i, &bytes, kLanes);
    }
#else
#pragma GCC unroll 4
    for (int i = 0; i < kChunk; i += kLanes) (*this)(value(i)).store(y + i);
#endif
  }

  // Stores n elements. value(i, lanes) is as above.
  template <class F>
  OL_VEC_INLINE void store(Q* y, int64_t n, F value) const {
    const Rounder self = *this;  // which no store to y can change
    int64_t i = 0;
    for (; i + kChunk <= n; i += kChunk) {
      self.store_chunk(y + i, [&](int j) { return value(i + j, ol::AllLanes<kLanes>()); });
    }
    for (; i < n; i += kLanes) self(value(i, n - i)).store(y + i, n - i);
  }
};

// ONNX's QuantizeLinear. It divides, since a product with 1 / scale would move some ties.
template <class Q>
[[gnu::noinline]] void quantize_run(const float* x, int64_t n, float scale, int zero_point, Q* y) {
  Rounder<Q>(zero_point).store(y, n, [=](int64_t i, auto lanes) {
    return Floats::load(x + i, lanes) / scale;
  });
}

}  // namespace builtin::integer
