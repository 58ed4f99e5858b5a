// The micro-kernels of the 8-bit products: tiles of exact 32-bit sums of u8 times i8.
//
// A word is 32 bits of a row of a, and holds a few terms of the sum. A kernel broadcasts it, and
// multiplies it by a step of b's panel, which has those terms of each of the panel's columns.
#pragma once

#include <oarlock/op.h>
#include <oarlock/vec.h>

#include "../gemm/gemm.h"
#include "rounding.h"

namespace builtin::integer {

using Bytes = ol::Vec<int8_t>;
using Halves = ol::Vec<int16_t>;

inline constexpr int kPanelVectors = 2, kPanelWidth = kPanelVectors * kLanes;

// Each term is at most 255 * 255 once the zero points are taken off, so a sum fits 32 bits.
inline constexpr int64_t kMostTerms = 1 << 15;

// A method says what a word holds: `kTerms` of type Term, each `kShift` less than its byte of a.

// For a CPU that has the dot product of four bytes as an instruction. ARM's takes signed ones.
template <class A>
struct ByBytes {
  using Term = A;
  static constexpr int kTerms = 4, kShift = A(-1) < 0 ? 128 : 0, kRows = 8;
  static constexpr bool kPairsWords = false;

  static int place(int column, int term) { return column * kTerms + term; }
  static OL_VEC_INLINE Bytes load(const int8_t* b) { return Bytes::load(b); }
  static OL_VEC_INLINE Words add(int32_t word, Bytes b, Words sums) {
#ifdef OL_VEC_SDOT
    // This form reads the word from one lane, which saves the broadcast.
    if constexpr (kShift != 0) {
      const float lane = __builtin_bit_cast(float, word);
      __asm__("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums.raw) : "w"(b.raw), "w"(lane));
      return sums;
    }
#endif
    return widening_dot(ol::bit_cast<A>(Words(word)), b, sums);
  }
};

// For any other: a is widened beforehand, and b as it is loaded.
struct ByHalves {
  using Term = int16_t;
  static constexpr int kTerms = 2, kShift = 0, kRows = gemm::kRegisters == 32 ? 8 : 6;
  static constexpr bool kPairsWords = false;

  static OL_VEC_INLINE Halves load(const int8_t* b) {
#ifdef OL_VEC_SSE2
    // gcc would widen them by way of the stack.
    int64_t eight;
    __builtin_memcpy(&eight, b, 8);
    Halves doubled = ol::bit_cast<int16_t>(ol::Vec<int64_t>(ol::Vec<int64_t>::Raw{eight}));
    __asm__("punpcklbw %0, %0" : "+x"(doubled.raw));
    return doubled >> 8;
#else
    return Halves::load(b);
#endif
  }
#ifdef OL_VEC_NEON
  // NEON multiplies half a vector by one lane, so each half has one term of four columns.
  static int place(int column, int term) { return column / 4 * 8 + term * 4 + column % 4; }
  static OL_VEC_INLINE Words add(int32_t word, Halves b, Words sums) {
    __asm__("smlal %0.4s, %1.4h, %2.h[0]" : "+w"(sums.raw) : "w"(b.raw), "x"(Words(word).raw));
    __asm__("smlal2 %0.4s, %1.8h, %2.h[1]" : "+w"(sums.raw) : "w"(b.raw), "x"(Words(word).raw));
    return sums;
  }
#else
  static int place(int column, int term) { return column * kTerms + term; }
  static OL_VEC_INLINE Words add(int32_t word, Halves b, Words sums) {
    return widening_dot(ol::bit_cast<int16_t>(Words(word)), b, sums);
  }
#endif
};

// For weights in -64..64 on x86. vpmaddubsw adds two products of bytes in 16 bits, which hold
// 255 * 128 at most. Most weights are far below 64, so the results for two words usually fit there
// together, and share the instruction that widens them. `pack` finds the pairs of words for which
// that is certain, whatever a holds.
struct BySevenBits : ByBytes<uint8_t> {
  static constexpr int kRows = gemm::kRegisters == 32 ? 8 : 4;
  static constexpr bool kPairsWords = true;

  static OL_VEC_INLINE Halves multiply(Words word, Bytes b) {
    Halves products;
#ifdef OL_VEC_AVX
    __asm__("vpmaddubsw %2, %1, %0" : "=v"(products.raw) : "v"(word.raw), "v"(b.raw));
#else
    const Halves a = ol::bit_cast<int16_t>(word), both = ol::bit_cast<int16_t>(b);
    products = (a & 255) * (both << 8 >> 8) + (a >> 8 & 255) * (both >> 8);
#endif
    return products;
  }

  static OL_VEC_INLINE Words widen(Halves products, Words sums) {
#ifdef OL_VEC_AVX2
    // The ones stay in memory, since the tile takes every register.
    static constexpr Halves::Raw kOnes = Halves::Raw{} + 1;
    __asm__("vpmaddwd %2, %1, %1\n\tvpaddd %1, %0, %0"
            : "+x"(sums.raw), "+x"(products.raw)
            : "m"(kOnes));
    return sums;
#else
    return widening_dot(products, Halves(1), sums);
#endif
  }

  static OL_VEC_INLINE Words add(Words word, Bytes b, Words sums) {
    return widen(multiply(word, b), sums);
  }
};

// The method for all weights. Defining BUILTIN_DOT_TERM runs another CPU's on portable code.
#if defined(BUILTIN_DOT_TERM)
using AnyWeights = ByBytes<BUILTIN_DOT_TERM>;
#elif defined(OL_VEC_VNNI)
using AnyWeights = ByBytes<uint8_t>;
#elif defined(OL_VEC_SDOT)
using AnyWeights = ByBytes<int8_t>;
#else
using AnyWeights = ByHalves;
#endif

// A panel is its steps. Where words are paired, the steps of the pairs come first, and an order
// follows them all: the count of words in pairs, and then the word of each step.
template <class Method>
struct PanelLayout {
  static constexpr int kStep = Method::kTerms * kPanelWidth;
  int64_t words, order_offset, bytes;

  explicit PanelLayout(int64_t terms)
      : words(ceil_div(terms, Method::kTerms)),
        order_offset(words * kStep),
        bytes(order_offset + (Method::kPairsWords ? round_up(2 * (words + 1), 64) : 0)) {}
};

// Whether in each 16-bit lane the four weights of two steps that have one sign add up to 128 at
// most.
inline bool fit_together(const int8_t* first, const int8_t* second) {
  Halves::Mask is_over;
  for (int i = 0; i < kPanelVectors * Bytes::size; i += Bytes::size) {
    Halves sum, magnitude;
    for (int j = 0; j < 2; ++j) {
      const Halves both = ol::bit_cast<int16_t>(Bytes::load((j ? second : first) + i));
      const Halves even = both << 8 >> 8, odd = both >> 8;
      sum += even + odd, magnitude += abs(even) + abs(odd);
    }
    is_over |= magnitude + abs(sum) > 2 * 128;
  }
  return !any(is_over);
}

// Gives each word the first partner that fits, among the last few that still lack one.
inline void pair_words(const int8_t* steps, int64_t words, uint16_t* order) {
  constexpr int kStep = PanelLayout<BySevenBits>::kStep, kMostWaiting = 8;
  uint16_t waiting[kMostWaiting], *paired = order + 1, *single = order + 1 + words;
  int count = 0;
  for (int64_t word = 0; word < words; ++word) {
    int i = count - 1;
    while (i >= 0 && !fit_together(steps + waiting[i] * kStep, steps + word * kStep)) --i;
    const bool has_partner = i >= 0;
    if (has_partner) *paired++ = waiting[i], *paired++ = uint16_t(word);
    if (!has_partner && count == kMostWaiting) *--single = waiting[i = 0];
    if (i >= 0) {
      for (--count; i < count; ++i) waiting[i] = waiting[i + 1];
    }
    if (!has_partner) waiting[count++] = uint16_t(word);
  }
  while (count) *--single = waiting[--count];
  order[0] = uint16_t(paired - order - 1);
}

// Makes a panel of b[terms, columns], whose rows lie `stride` apart. `spare` has room for one.
template <class Method>
void pack(const int8_t* b, int64_t stride, int64_t terms, int columns, int8_t* spare,
          int8_t* panel) {
  const PanelLayout<Method> layout(terms);
  int8_t* const steps = Method::kPairsWords ? spare : panel;
  for (int64_t word = 0; word < layout.words; ++word) {
    int8_t rows[Method::kTerms][kPanelWidth] = {};
    for (int t = 0; t < least(Method::kTerms, terms - word * Method::kTerms); ++t) {
      const int8_t* const from = b + (word * Method::kTerms + t) * stride;
      if (columns == kPanelWidth) __builtin_memcpy(rows[t], from, kPanelWidth);
      if (columns < kPanelWidth) __builtin_memcpy(rows[t], from, columns);
    }
    int8_t* const step = steps + word * layout.kStep;
    for (int j = 0; j < kPanelWidth; ++j) {
      for (int t = 0; t < Method::kTerms; ++t) step[Method::place(j, t)] = rows[t][j];
    }
  }
  if constexpr (Method::kPairsWords) {
    uint16_t* const order = reinterpret_cast<uint16_t*>(panel + layout.order_offset);
    pair_words(steps, layout.words, order);
    for (int64_t i = 0; i < layout.words; ++i) {
      __builtin_memcpy(panel + i * layout.kStep, steps + order[1 + i] * layout.kStep, layout.kStep);
    }
  }
}

// Some strips of a times a panel.
struct TileWork {
  const uint8_t* a;
  int64_t a_stride, words;  // the stride is in bytes
  const int8_t* panel;
  const int32_t* start;  // what each column's sum starts from
  int32_t* sums;         // whose rows lie kChunk apart
  gemm::Lookahead lookahead;
};

OL_VEC_INLINE int32_t word_of(const uint8_t* row, int64_t word) {
  int32_t bits;
  __builtin_memcpy(&bits, row + 4 * word, 4);
  return bits;
}

// Takes `strips` strips of Rows rows, and moves `work` on past them.
template <class Method, int Rows>
void multiply_strips(TileWork& work, int64_t strips) {
  constexpr int kStep = PanelLayout<Method>::kStep, kPart = kStep / kPanelVectors;
  const int8_t* const end = work.panel + work.words * kStep;
  const int64_t ahead_step = work.lookahead.term_step;
  for (; strips > 0; --strips) {
    Words sums[Rows][kPanelVectors];
    const uint8_t* a[Rows];
    BUILTIN_UNROLL for (int r = 0; r < Rows; ++r) {
      a[r] = work.a + r * work.a_stride;
      BUILTIN_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        sums[r][v] = Words::load(work.start + v * kLanes);
      }
    }
    uintptr_t ahead = work.lookahead.first;
    const int8_t* b = work.panel;
    [[maybe_unused]] const uint16_t* order = reinterpret_cast<const uint16_t*>(end);
    if constexpr (Method::kPairsWords) {
      for (const int8_t* const last = b + *order++ * kStep; b != last; b += 2 * kStep, order += 2) {
        __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
        ahead += 2 * ahead_step;
        const int64_t first = order[0], second = order[1];
        const Bytes b00 = Method::load(b), b01 = Method::load(b + kPart);
        const Bytes b10 = Method::load(b + kStep), b11 = Method::load(b + kStep + kPart);
        BUILTIN_UNROLL for (int r = 0; r < Rows; ++r) {
          const Words x0 = word_of(a[r], first), x1 = word_of(a[r], second);
          sums[r][0] =
              Method::widen(Method::multiply(x0, b00) + Method::multiply(x1, b10), sums[r][0]);
          sums[r][1] =
              Method::widen(Method::multiply(x0, b01) + Method::multiply(x1, b11), sums[r][1]);
        }
      }
    }
    for (int64_t i = 0; b != end; b += kStep, ++i) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
      ahead += ahead_step;
      const int64_t word = Method::kPairsWords ? order[i] : i;
      const auto left = Method::load(b), right = Method::load(b + kPart);
      BUILTIN_UNROLL for (int r = 0; r < Rows; ++r) {
        const int32_t x = word_of(a[r], word);
        sums[r][0] = Method::add(x, left, sums[r][0]);
        sums[r][1] = Method::add(x, right, sums[r][1]);
      }
    }
    int32_t* const to = work.sums;
    BUILTIN_UNROLL for (int r = 0; r < Rows; ++r) {
      sums[r][0].store(to + r * kChunk), sums[r][1].store(to + r * kChunk + kLanes);
    }
    work.a += Rows * work.a_stride, work.sums += Rows * kChunk;
    work.lookahead.first = ahead;
  }
}

// Any count of rows: in whole strips, and then in lower ones.
template <class Method, int Rows = Method::kRows>
void multiply_panel(TileWork& work, int64_t rows) {
  if (rows >= Rows) multiply_strips<Method, Rows>(work, rows / Rows);
  if constexpr (Rows > 1) multiply_panel<Method, Rows == 6 ? 4 : Rows / 2>(work, rows % Rows);
}

}  // namespace builtin::integer
