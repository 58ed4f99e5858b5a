// The micro-kernel under matmul, convolution and attention: a tile of y = a b that lives in
// registers. It reads a where it lies, through a pointer for each row, and b from packed panels.
#pragma once

#include <oarlock/op.h>
#include <oarlock/vec.h>

#include "activation.h"

// gcc keeps an array of vectors in registers only if every loop over it is unrolled early.
#define BUILTIN_UNROLL _Pragma("GCC unroll 16")

namespace builtin::gemm {

inline constexpr int kMaxTileRows = 8, kMaxTileVectors = 4;

#ifdef __aarch64__
inline constexpr int kRegisters = 32;
#else
inline constexpr int kRegisters = ol::Vec<float>::size == 16 ? 32 : 16;
#endif

template <class T>
inline constexpr bool kIsFloat = T(0.5) != 0;

inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
inline int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

// A run of `depth` terms of the sum: a[row][i] meets row k + i of b. A matrix product has one, and
// a convolution has one for each tap of its window.
template <class T>
struct Segment {
  const T* a[kMaxTileRows];
  int64_t k, depth;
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
  int64_t a_ahead = 0;  // from a row to its like in the next strip, if that is worth fetching
};

// y = activation(sums + bias + addend). Each may be null, and the addend may be y itself.
template <class T>
struct Store {
  T* y;
  const T* bias = nullptr;
  const T* addend = nullptr;
  const Activation<T>* activation = nullptr;

  // The same, seen from a column, and from a row that lies `row_offset` elements into y.
  Store at(int64_t column, int64_t row_offset = 0) const {
    return {y + row_offset + column, bias ? bias + column : nullptr,
            addend ? addend + row_offset + column : nullptr, activation};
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
    if (activation && activation->is_cheap()) {
      const Activation<T> function = *activation;
      each([&](V& sums, int64_t, int64_t) { sums = function.apply_cheap(sums); });
    }
    T* const to = y;
    each([&](V& sums, int64_t row, int64_t column) { sums.store(to + row + column, lanes); });
  }

  template <class Lanes>
  OL_VEC_INLINE void put(ol::Vec<T> sums, int64_t row_offset, int64_t column, Lanes lanes) const {
    put_each([&](auto function) { function(sums, row_offset, column); }, lanes);
  }

  // A costly activation, on elements that were just stored.
  void finish(int64_t offset, int64_t count) const {
    if constexpr (kIsFloat<T>) {
      if (activation && !activation->is_cheap()) activation->apply(y + offset, count);
    }
  }
  void finish(const Strip<T>& strip, int64_t count) const {
    for (int r = 0; activation && r < strip.rows; ++r) finish(strip.offsets[r], count);
  }
};

template <class T>
[[gnu::noinline]] void store_ragged(ol::Vec<T>* sums, int vectors, const Strip<T>& strip,
                                    const Store<T>& to, int64_t first, int64_t columns) {
  const Store<T> store = to;
  const int rows = strip.rows;
  ol::for_lanes<T>(columns, [&](int64_t i, auto lanes) {
    store.put_each(
        [&](auto function) {
          for (int r = 0; r < rows; ++r)
            function(sums[r * vectors + i / ol::Vec<T>::size], strip.offsets[r], first + i);
        },
        lanes);
  });
}

// Stores a tile whose first column is `first`, as far as the strip's rows and `columns` reach.
template <class T, int Rows, int Vectors>
OL_VEC_INLINE void store_tile(ol::Vec<T> (&sums)[Rows][Vectors], const Strip<T>& strip,
                              const Store<T>& store, int64_t first, int64_t columns) {
  using V = ol::Vec<T>;
  const auto each = [&](auto function) __attribute__((always_inline)) {
    BUILTIN_UNROLL for (int r = 0; r < Rows; ++r) {
      if (r == Rows - 1 && strip.rows < Rows) break;
      const int64_t row = strip.offsets[r];
      BUILTIN_UNROLL for (int v = 0; v < Vectors; ++v)
          function(sums[r][v], row, first + v * V::size);
    }
  };
  if (columns < Vectors * V::size) {
    V spilled[Rows * Vectors];
    BUILTIN_UNROLL for (int r = 0; r < Rows; ++r) {
      BUILTIN_UNROLL for (int v = 0; v < Vectors; ++v) spilled[r * Vectors + v] = sums[r][v];
    }
    return store_ragged(spilled, Vectors, strip, store, first, columns);
  }
  store.put_each(each, ol::AllLanes<V::size>());
}

// A shallower tile is done before a prefetch could arrive.
inline constexpr int64_t kPrefetchDepth = 128;

// Asks for the tile's part of y, and for one more line of each of the next strip's rows. That is
// enough to start the hardware's prefetcher on them.
template <class T, int Rows, int Width>
OL_VEC_INLINE void prefetch(const Strip<T>& strip, const T* y, int64_t first) {
  constexpr int kLine = 64 / sizeof(T);
  BUILTIN_UNROLL for (int r = 0; r < Rows; ++r) {
    BUILTIN_UNROLL for (int i = Width - 1; i >= 0; i -= kLine) {
      __builtin_prefetch(y + strip.offsets[r] + first + i);
    }
  }
  if (!strip.a_ahead) return;
  BUILTIN_UNROLL for (int r = 0; r < Rows; ++r) {
    __builtin_prefetch(strip.segments->a[r] + strip.a_ahead + first / Width * kLine, 0, 2);
  }
}

// Columns first..last of a strip, a tile at a time. Each panel of b has `depth` rows of a tile's
// width, and the next panel follows it.
template <class T, int Rows, int Vectors>
void multiply_tiles(const Strip<T>& strip, const T* panel, int64_t depth, const Store<T>& store,
                    int64_t first, int64_t last) {
  using V = ol::Vec<T>;
  constexpr int kWidth = Vectors * V::size;
  const int64_t step = strip.a_step;
  for (; first < last; first += kWidth, panel += depth * kWidth) {
    if (depth >= kPrefetchDepth) prefetch<T, Rows, kWidth>(strip, store.y, first);
    V sums[Rows][Vectors];
    for (int64_t s = 0; s < strip.segment_count; ++s) {
      const Segment<T>& segment = strip.segments[s];
      const T* a[Rows];
      BUILTIN_UNROLL for (int r = 0; r < Rows; ++r) a[r] = segment.a[r];
      const T* b = panel + segment.k * kWidth;
      const T* const end = b + segment.depth * kWidth;
      for (int64_t i = strip.a_first; b != end; i += step, b += kWidth) {
        V columns[Vectors];
        BUILTIN_UNROLL for (int v = 0; v < Vectors; ++v) columns[v] = V::load(b + v * V::size);
        BUILTIN_UNROLL for (int r = 0; r < Rows; ++r) {
          const V factor = a[r][i];
          BUILTIN_UNROLL for (int v = 0; v < Vectors; ++v) {
            sums[r][v] = fma(factor, columns[v], sums[r][v]);
          }
#if defined(__aarch64__) && !defined(__clang__)
          // gcc would load all the factors first, and spill sums to make room.
          if (r % 3 == 2) __asm__ volatile("");
#endif
        }
      }
    }
    store_tile(sums, strip, store, first, last - first);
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
  if constexpr (!kIsFloat<T>)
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

// The first `columns` columns of a strip, from panels of `depth` rows that `pack` laid out.
template <class T>
void multiply_strip(const Tile<T>& tile, const Strip<T>& strip, const T* panels, int64_t depth,
                    int64_t columns, const Store<T>& store) {
  constexpr int kLanes = ol::Vec<T>::size;
  const auto& kernels = tile.kernels[(strip.rows - 1) / 2];
  const int narrow = uint32_t((columns + kLanes - 1) / kLanes) % uint32_t(tile.vectors);
  const int64_t wide =
      narrow ? (columns + kLanes - 1) / kLanes * kLanes - narrow * kLanes : columns;
  if (wide) kernels[tile.vectors - 1](strip, panels, depth, store, 0, wide);
  if (narrow) kernels[narrow - 1](strip, panels + wide * depth, depth, store, wide, columns);
  store.finish(strip, columns);
}

}  // namespace builtin::gemm
