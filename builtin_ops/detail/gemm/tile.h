// The micro-kernel under matmul, convolution and attention: a tile of y = a b that lives in
// registers. It reads a where it lies, through a pointer for each row, and b from packed panels.
#pragma once

#include <oarlock/op.h>
#include <oarlock/vec.h>

#include "../activation.h"
#include "../dims.h"

// gcc keeps an array of vectors in registers only if every loop over it is unrolled early.
#define BUILTIN_UNROLL _Pragma("GCC unroll 16")

namespace builtin::gemm {

inline constexpr int kMaxTileRows = 8, kMaxTileVectors = 4;

#ifdef __aarch64__
inline constexpr int kRegisters = 32;
#else
inline constexpr int kRegisters = ol::Vec<float>::size == 16 ? 32 : 16;
#endif

// A run of `depth` terms of the sum: a[row][i] meets row k + i of b. A matrix product has one, and
// a convolution has one for each tap of its window.
template <class T>
struct Segment {
  const T* a[kMaxTileRows];
  int64_t k, depth;
};

// What the micro-kernel fetches while it multiplies: the next block of b, or the next strips of a.
// Each tile takes a part, and moves on by `term_step` with each term. All are in bytes.
struct Lookahead {
  uintptr_t first = 0;
  int64_t term_step = 0, tile_step = 0, strip_step = 0;

  void pass_strips(int64_t count) { first += count * strip_step; }
};

// The rows of a and y that one tile spans. Tiles have even heights, so with an odd count of rows
// the pointers after the last row must be readable too.
template <class T>
struct Strip {
  int rows = 0;
  int64_t offsets[kMaxTileRows];  // of each row in y and in the addend
  Segment<T>* segments = nullptr;
  int64_t segment_count = 0;
  int64_t a_first = 0, a_step = 1;  // term i of a row is a[row][a_first + i * a_step]
  // It stands for this many strips, each so much further into a and y than the one before it.
  int64_t repeats = 1, a_advance = 0, y_advance = 0;

  // Takes the first of `left` rows, in at most `most_repeats` strips. A tile of two rows would wait
  // for its sums, so the last two strips share their rows.
  void take(int64_t left, int height, int64_t most_repeats) {
    const auto is_awkward = [&](int64_t count) { return height > 4 && count > 0 && count <= 2; };
    repeats = left >= (most_repeats + 1) * height ? most_repeats
                                                  : left / height - is_awkward(left % height);
    rows = repeats > 0 ? height : left > height ? height - 2 : left;
    repeats = most(repeats, 1);
  }
};

// Enough to hide the cost of a call, and few enough for their results to be still in the cache.
inline constexpr int64_t kMostRepeats = 16;

// y = activation(sums + bias + addend). Each may be null, and the addend may be y itself.
template <class T>
struct Store {
  T* y;
  const T* bias = nullptr;
  const T* addend = nullptr;
  const Activation<T>* activation = nullptr;
  bool is_cached = false;  // y is scratch memory that is used over and over

  // The same, seen from a column, and from a row that lies `row_offset` elements into y.
  Store at(int64_t column, int64_t row_offset = 0) const {
    return {y + row_offset + column, bias ? bias + column : nullptr,
            addend ? addend + row_offset + column : nullptr, activation, is_cached};
  }

  // Does all but a costly activation. each(f) calls f(sums, row_offset, column) on some vectors.
  template <class Each, class Lanes>
  OL_VEC_INLINE void put_each(Each each, Lanes lanes) const {
    using V = ol::Vec<T>;
    if (const T* from = bias) {
      each([&](V& sums, int64_t, int64_t column) { sums += V::load(from + column, lanes); });
    }
    if (const T* from = addend) {
      each([&](V& sums, int64_t row, int64_t column) {
        sums += V::load(from + row + column, lanes);
      });
    }
    if constexpr (std::is_floating_point_v<T>) {
      if (activation) {
        activation->apply_cheap([&](auto function) __attribute__((always_inline)) {
          each([&](V& sums, int64_t, int64_t) { function(sums); });
        });
      }
    }
    T* const to = y;
    each([&](V& sums, int64_t row, int64_t column) { sums.store(to + row + column, lanes); });
  }

  template <class Lanes>
  OL_VEC_INLINE void put(ol::Vec<T> sums, int64_t row_offset, int64_t column, Lanes lanes) const {
    put_each([&](auto function) { function(sums, row_offset, column); }, lanes);
  }

  bool needs_finish() const {
    return std::is_floating_point_v<T> && activation && !activation->is_cheap();
  }

  // A costly activation, on rows of `count` elements that were just stored.
  void finish(int64_t offset, int64_t count, int64_t rows = 1, int64_t stride = 0) const {
    if constexpr (std::is_floating_point_v<T>) {
      if (needs_finish()) activation->apply(y + offset, count, rows, stride);
    }
  }
  void finish(const Strip<T>& strip, int64_t count) const {
    if (!needs_finish()) return;
    if (strip.repeats > 1) {
      const int64_t stride = strip.y_advance / strip.rows;
      return finish(strip.offsets[0], count, strip.repeats * strip.rows, stride);
    }
    for (int r = 0; r < strip.rows; ++r) finish(strip.offsets[r], count);
  }
};

template <class T>
[[gnu::noinline]] void store_ragged(ol::Vec<T>* sums, int vectors, const Strip<T>& strip,
                                    const Store<T>& to, int64_t first, int64_t columns,
                                    int64_t shift) {
  const Store<T> store = to.at(first, shift);
  const int rows = strip.rows;
  ol::for_lanes<T>(columns, [&](int64_t i, auto lanes) {
    store.put_each(
        [&](auto function) {
          for (int r = 0; r < rows; ++r)
            function(sums[r * vectors + i / ol::Vec<T>::size], strip.offsets[r], i);
        },
        lanes);
  });
}

// Stores a tile whose first column is `first`, as far as the strip's rows and `columns` reach. Its
// rows lie `shift` elements beyond the strip's. A tile of full width may have its bias already.
template <class T, int Rows, int Vectors>
OL_VEC_INLINE void store_tile(ol::Vec<T> (&sums)[Rows][Vectors], const Strip<T>& strip,
                              const Store<T>& store, int64_t first, int64_t columns,
                              int64_t shift = 0, bool starts_from_bias = false) {
  using V = ol::Vec<T>;
  const auto each = [&](auto function) __attribute__((always_inline)) {
    BUILTIN_UNROLL for (int r = 0; r < Rows; ++r) {
      if (r == Rows - 1 && strip.rows < Rows) break;
      const int64_t row = strip.offsets[r] + shift;
      BUILTIN_UNROLL for (int v = 0; v < Vectors; ++v)
          function(sums[r][v], row, first + v * V::size);
    }
  };
  if (columns < Vectors * V::size) {
    V spilled[Rows * Vectors];
    BUILTIN_UNROLL for (int r = 0; r < Rows; ++r) {
      BUILTIN_UNROLL for (int v = 0; v < Vectors; ++v) spilled[r * Vectors + v] = sums[r][v];
    }
    return store_ragged(spilled, Vectors, strip, store, first, columns, shift);
  }
  const Store<T> rest{store.y, starts_from_bias ? nullptr : store.bias, store.addend,
                      store.activation};
  rest.put_each(each, ol::AllLanes<V::size>());
}

// Asks for a tile's part of y or of the addend.
template <class T, int Rows, int Width>
OL_VEC_INLINE void prefetch_tile(const Strip<T>& strip, const T* corner) {
  BUILTIN_UNROLL for (int r = 0; r < Rows; ++r) {
    BUILTIN_UNROLL for (int i = Width - 1; i >= 0; i -= 64 / sizeof(T)) {
      __builtin_prefetch(corner + strip.offsets[r] + i);
    }
  }
}

template <class T, int Rows, int Vectors>
OL_VEC_INLINE void start_from(ol::Vec<T> (&sums)[Rows][Vectors], const T* bias) {
  BUILTIN_UNROLL for (int v = 0; v < Vectors; ++v) {
    const ol::Vec<T> first = ol::Vec<T>::load(bias + v * ol::Vec<T>::size);
    BUILTIN_UNROLL for (int r = 0; r < Rows; ++r) sums[r][v] = first;
  }
}

// Adds a segment's terms to the sums. `i` is its first term's place in the rows of a.
template <class T, int Rows, int Vectors>
OL_VEC_INLINE void add_terms(ol::Vec<T> (&sums)[Rows][Vectors], const Segment<T>& segment,
                             int64_t i, int64_t step, const T* panel, uintptr_t& ahead,
                             int64_t ahead_step) {
  using V = ol::Vec<T>;
  constexpr int kWidth = Vectors * V::size;
  const T* a[Rows];
  BUILTIN_UNROLL for (int r = 0; r < Rows; ++r) a[r] = segment.a[r];
  const T* b = panel + segment.k * kWidth;
  for (const T* const end = b + segment.depth * kWidth; b != end; i += step, b += kWidth) {
#ifndef __arm__
    // gcc would make a second loop for a step of 1, which advances each row's pointer by itself.
    __asm__("" : "+r"(i));
#endif
    if constexpr (Rows * Vectors >= 6) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
      ahead += ahead_step;
    }
    V columns[Vectors];
    BUILTIN_UNROLL for (int v = 0; v < Vectors; ++v) columns[v] = V::load(b + v * V::size);
    BUILTIN_UNROLL for (int r = 0; r < Rows; ++r) {
      const V factor = a[r][i];
      BUILTIN_UNROLL for (int v = 0; v < Vectors; ++v) {
        sums[r][v] = fma(factor, columns[v], sums[r][v]);
      }
#if defined(__ARM_NEON) && !defined(__clang__)
      // gcc would load all the factors first, and spill sums to make room.
      if (r % (kRegisters == 32 ? 3 : 1) == 0) __asm__ volatile("");
#endif
    }
  }
}

// Columns begin..end of a strip, a tile at a time. Each panel of b has `depth` rows of a tile's
// width, and the next panel follows it.
template <class T, int Rows, int Vectors>
void multiply_tiles(const Strip<T>& strip, const T* panels, int64_t depth, const Store<T>& store,
                    int64_t begin, int64_t end, const Lookahead& lookahead) {
  constexpr int kWidth = Vectors * ol::Vec<T>::size;
  for (int64_t repeat = 0; repeat < strip.repeats; ++repeat) {
    const int64_t a_first = strip.a_first + repeat * strip.a_advance;
    const int64_t shift = repeat * strip.y_advance;
    uintptr_t ahead = lookahead.first + repeat * lookahead.strip_step;
    const T* panel = panels;
    for (int64_t first = begin; first < end; first += kWidth, panel += depth * kWidth) {
      const int64_t next = shift + strip.y_advance + first;
      if (!store.is_cached) prefetch_tile<T, Rows, kWidth>(strip, store.y + next);
      if (store.addend) prefetch_tile<T, Rows, kWidth>(strip, store.addend + next);
      ol::Vec<T> sums[Rows][Vectors];
      if (store.bias && end - first >= kWidth) start_from(sums, store.bias + first);
      uintptr_t fetched = ahead;
      for (int64_t s = 0; s < strip.segment_count; ++s) {
        add_terms(sums, strip.segments[s], a_first, strip.a_step, panel, fetched,
                  lookahead.term_step);
      }
      ahead += lookahead.tile_step;
      store_tile(sums, strip, store, first, end - first, shift, /*starts_from_bias=*/true);
    }
  }
}

// A tile's size, with the kernels for it and for the smaller tiles at the edges. What lies above
// the micro-kernel takes this as data, and so is compiled once for all sizes.
template <class T>
struct Tile {
  using Kernel = decltype(&multiply_tiles<T, 2, 1>);
  int rows, vectors;
  Kernel kernels[kMaxTileRows / 2][kMaxTileVectors];

  int64_t width() const { return vectors * ol::Vec<T>::size; }

  template <int Rows, int Vectors>
  static constexpr Tile make() {
    static_assert(Rows % 2 == 0 && Rows <= kMaxTileRows && Vectors <= kMaxTileVectors);
    static_assert((Rows + 1) * Vectors + 1 <= kRegisters, "sums, a row of b and a factor of a");
    Tile tile{Rows, Vectors, {}};
    tile.add<Rows, Vectors, Vectors>();
    return tile;
  }

 private:
  template <int Rows, int Vectors, int MostVectors>
  constexpr void add() {
    kernels[Rows / 2 - 1][Vectors - 1] = multiply_tiles<T, Rows, Vectors>;
    if constexpr (Vectors > 1) {
      add<Rows, Vectors - 1, MostVectors>();
    } else if constexpr (Rows > 2) {
      add<Rows - 2, MostVectors, MostVectors>();
    }
  }
};

template <class T, int Rows, int Vectors>
inline constexpr Tile<T> kTile = Tile<T>::template make<Rows, Vectors>();

// float32 fills the registers: 6x8 on SSE2, 6x16 on AVX2 and NEON, and 6x64 on AVX-512. The other
// dtypes get smaller tiles, which take less time to build.
template <class T>
constexpr const Tile<T>& default_tile() {
  if constexpr (!std::is_floating_point_v<T>)
    return kTile<T, 4, 1>;
  else if constexpr (sizeof(T) == 4)
    return kTile<T, 6, kRegisters / 8>;
  else
    return kTile<T, 6, 2>;
}

// Three vectors wide: 4x12 on SSE2, 4x24 on AVX2, 8x12 on NEON and 8x48 on AVX-512.
template <class T>
constexpr const Tile<T>& triple_tile() {
  return kTile<T, kRegisters / 4, 3>;
}

// Of those two, the one whose last panel is fuller, or that has more rows for a single panel.
template <class T>
const Tile<T>& fitting_tile(int64_t columns) {
  if constexpr (std::is_floating_point_v<T> && sizeof(T) == 4) {
    const int64_t vectors = ceil_div(columns, ol::Vec<T>::size);
    const bool is_taller = vectors <= 3 && triple_tile<T>().rows > default_tile<T>().rows;
    const bool is_fuller = vectors % 3 == 0 && vectors % default_tile<T>().vectors == 1;
    if (is_taller || is_fuller) return triple_tile<T>();
  }
  return default_tile<T>();
}

// The strip after next, where the rows of a are one run of memory. Otherwise a line that is there.
template <class T>
Lookahead look_down_a(const Strip<T>& strip, int64_t tiles, const T* panels) {
  constexpr int64_t kBytes = sizeof(T);
  const Segment<T>& segment = *strip.segments;
  if (strip.segment_count != 1 || strip.a_advance != strip.rows * segment.depth) {
    return {uintptr_t(panels)};
  }
  const int64_t step = ceil_div(strip.rows * kBytes, most(tiles, 1));
  return {uintptr_t(segment.a[0]) + uintptr_t(2 * strip.a_advance * kBytes), step,
          step * segment.depth, strip.a_advance * kBytes};
}

// The first `columns` columns of a strip, from panels of `depth` rows that `pack` laid out.
template <class T>
void multiply_strip(const Tile<T>& tile, const Strip<T>& strip, const T* panels, int64_t depth,
                    int64_t columns, const Store<T>& store, Lookahead lookahead = {}) {
  constexpr int kLanes = ol::Vec<T>::size;
  const auto& kernels = tile.kernels[(strip.rows - 1) / 2];
  const uint32_t vectors = (columns + kLanes - 1) / kLanes;
  const int64_t tiles = vectors / tile.vectors, narrow = vectors % tile.vectors;
  const int64_t wide = narrow ? tiles * tile.width() : columns;
  if (!lookahead.first) lookahead = look_down_a(strip, tiles, panels);
  if (wide) kernels[tile.vectors - 1](strip, panels, depth, store, 0, wide, lookahead);
  lookahead.first += tiles * lookahead.tile_step;
  if (narrow) {
    kernels[narrow - 1](strip, panels + wide * depth, depth, store, wide, columns, lookahead);
  }
  store.finish(strip, columns);
}

}  // namespace builtin::gemm
