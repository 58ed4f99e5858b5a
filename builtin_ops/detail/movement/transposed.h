// The strided copy whose two sides are dense along different loops. Such a pair of loops is a
// matrix to transpose: it goes in blocks that fit the cache, and in tiles that fit the registers.
#pragma once

#include <oarlock/op.h>
#include <oarlock/vec.h>

#include "strided.h"

namespace builtin {

// to[column * to_stride + row] = from[row * from_stride + column], counted in units.
struct Transposition {
  int64_t rows, columns, to_stride, from_stride;
};

// Units of one and two bytes ride in lanes of four.
template <class E>
using TileVec = ol::Vec<std::conditional_t<sizeof(E) == 8, int64_t, int32_t>>;

template <class E, class Rows, class Columns>
[[gnu::always_inline]] inline void transpose_tile(E* to, const E* from, const Transposition& t,
                                                  Rows rows, Columns columns) {
  using V = TileVec<E>;
  V tile[V::size];
#pragma GCC unroll 16
  for (int i = 0; i < V::size; ++i) {
    if (i < rows) tile[i] = V::load(from + i * t.from_stride, columns);
  }
  transpose(tile);
#pragma GCC unroll 16
  for (int i = 0; i < V::size; ++i) {
    if (i < columns) tile[i].store(to + i * t.to_stride, rows);
  }
}

// A few planes into dense pixels, and back, as with RGB images. The compiler finds the shuffles.
template <int kRows, class E>
void interleave(E* __restrict to, const E* __restrict from, const Transposition t) {
  for (int64_t column = 0; column < t.columns; ++column) {
    for (int row = 0; row < kRows; ++row) {
      to[column * kRows + row] = from[row * t.from_stride + column];
    }
  }
}
template <int kColumns, class E>
void deinterleave(E* __restrict to, const E* __restrict from, const Transposition t) {
#ifndef __clang__
#pragma GCC ivdep  // the planes are disjoint, whatever their stride
#endif
  for (int64_t row = 0; row < t.rows; ++row) {
    for (int column = 0; column < kColumns; ++column) {
      to[column * t.to_stride + row] = from[row * kColumns + column];
    }
  }
}

// Any unit, one at a time, with the longer side innermost.
inline void transpose_units(Byte* to, const Byte* from, Transposition t, int64_t unit) {
  const CopyLoop rows = {t.rows, unit, t.from_stride * unit};
  const CopyLoop columns = {t.columns, t.to_stride * unit, unit};
  const bool is_wide = t.rows < 16 && t.rows < t.columns;
  copy_plane(to, from, is_wide ? rows : columns, is_wide ? columns : rows, unit);
}

template <class E>
void transpose_block(Byte* to_bytes, const Byte* from_bytes, const Transposition t, int64_t) {
  constexpr int size = TileVec<E>::size;
  constexpr ol::AllLanes<size> all;
  E* const to = reinterpret_cast<E*>(to_bytes);
  const E* const from = reinterpret_cast<const E*>(from_bytes);

  // The last tile of a side steps back over the one before it, so that every tile is whole.
  const auto inside = [](int64_t at, int64_t count) {
    return at + size < count ? at : count - size;
  };
  if (t.rows >= size && t.columns >= size) {
    for (int64_t j = 0; j < t.columns; j += size) {
      const int64_t column = inside(j, t.columns);
      for (int64_t i = 0; i < t.rows; i += size) {
        const int64_t row = inside(i, t.rows);
        transpose_tile(to + column * t.to_stride + row, from + row * t.from_stride + column, t, all,
                       all);
      }
    }
    return;
  }
  if (t.to_stride == t.rows && t.columns >= size) {
    if (t.rows == 2) return interleave<2>(to, from, t);
    if (t.rows == 3) return interleave<3>(to, from, t);
    if (t.rows == 4) return interleave<4>(to, from, t);
  }
  if (t.from_stride == t.columns && t.rows >= size) {
    if (t.columns == 2) return deinterleave<2>(to, from, t);
    if (t.columns == 3) return deinterleave<3>(to, from, t);
    if (t.columns == 4) return deinterleave<4>(to, from, t);
  }
  // Partial tiles repay their shuffles where they are one instruction a row, and a quarter full.
  if constexpr (sizeof(E) == 4 && size >= 8) {
    if (t.rows >= size && 4 * t.columns > size) {
      for (int64_t i = 0; i < t.rows; i += size) {
        const int64_t row = inside(i, t.rows);
        transpose_tile(to + row, from + row * t.from_stride, t, all, t.columns);
      }
      return;
    }
    if (size >= 16 && t.columns >= size && 4 * t.rows > size) {
      for (int64_t j = 0; j < t.columns; j += size) {
        const int64_t column = inside(j, t.columns);
        transpose_tile(to + column * t.to_stride, from + column, t, t.rows, all);
      }
      return;
    }
  }
  transpose_units(to_bytes, from_bytes, t, sizeof(E));
}

// Matrices too small for tiles. A table says where each unit comes from, for the innermost loops
// and for as many steps of the next one as fit.
inline void copy_by_table(Byte* to, const Byte* from, CopyNest& nest) {
  constexpr int64_t kMaxUnits = 512;
  int64_t table[kMaxUnits], units = 1, steps = 1;
  table[0] = 0;
  CopyLoop last = {1, 0, 0};
  while (nest.depth() && steps == last.count) {
    units *= steps;
    last = nest.take_inner();
    steps = last.count < kMaxUnits / units ? last.count : kMaxUnits / units;
    for (int64_t i = units; i < units * steps; ++i) table[i] = table[i - units] + last.from;
  }
  const int64_t pieces = (last.count + steps - 1) / steps;
  const int64_t grain = 1 + kCopyChunkBytes / (units * steps * nest.unit_bytes());
  ol::parallel_for(nest.count() * pieces, grain, [&](int64_t begin, int64_t end) {
    with_unit(nest.unit_bytes(), [&](auto unit) {
      CopyCursor outer(nest, begin / pieces);
      for (int64_t piece = begin, step = begin % pieces * steps; piece < end; ++piece) {
        const int64_t count = last.count - step < steps ? last.count - step : steps;
        copy_picked(to + (outer.to + step * last.to), from + (outer.from + step * last.from), table,
                    units * count, unit);
        if ((step += count) < last.count) continue;
        step = 0;
        outer.advance();
      }
    });
  });
}

// Splits a side into blocks of about one length, which are whole tiles but for the last.
struct BlockedSide {
  int64_t total, length, count;

  BlockedSide(int64_t side, int64_t wanted) : total(side), length(side), count(1) {
    if (side < 2 * wanted) return;
    length = (side / (side / wanted) + 15) / 16 * 16;
    count = (side + length / 2) / length;
  }
  int64_t length_of(int64_t block) const {
    return block + 1 < count ? length : total - block * length;
  }
};

// Runs a nest that permutes a dense tensor. A block has about `block_rows` x `block_columns` units.
inline void copy_transposed(Byte* to, const Byte* from, CopyNest& nest, int64_t block_rows,
                            int64_t block_columns) {
  // Runs of whole cache lines gain nothing from blocks.
  nest.widen_unit(127);
  const int64_t unit = nest.unit_bytes();
  int dense = nest.depth() - 1;
  while (dense >= 0 && nest[dense].from != unit) --dense;
  if (nest.empty() || dense < 0 || dense == nest.depth() - 1) return copy_strided(to, from, nest);

  const int64_t height = nest[nest.depth() - 1].count, width = nest[dense].count;
  const int64_t lanes = ol::Vec<int32_t>::size;
  if (height * width <= 256 && (height < lanes || width < lanes))
    return copy_by_table(to, from, nest);

  const CopyLoop rows = nest.take_inner(), columns = nest.take(dense);
  const bool is_aligned = (uintptr_t(to) | uintptr_t(from)) % unit == 0;
  const auto kernel = !is_aligned ? transpose_units
                      : unit == 1 ? transpose_block<uint8_t>
                      : unit == 2 ? transpose_block<int16_t>
                      : unit == 4 ? transpose_block<int32_t>
                      : unit == 8 ? transpose_block<int64_t>
                                  : transpose_units;

  // Where one side is short, the other makes up the block's area.
  const int64_t area = block_rows * block_columns;
  const BlockedSide down(rows.count,
                         columns.count < block_columns ? area / columns.count : block_rows);
  const BlockedSide across(columns.count,
                           rows.count < block_rows ? area / rows.count : block_columns);
  const int64_t blocks = down.count * across.count;
  const int64_t grain = 1 + kCopyChunkBytes / (down.length * across.length * unit);
  const int64_t to_stride = columns.to / unit, from_stride = rows.from / unit;

  ol::parallel_for(nest.count() * blocks, grain, [&](int64_t begin, int64_t end) {
    CopyCursor plane(nest, begin / blocks);
    int64_t j = begin % blocks / down.count, i = begin % down.count;
    for (int64_t block = begin; block < end; ++block) {
      const int64_t row = i * down.length, column = j * across.length;
      kernel(to + (plane.to + column * columns.to + row * unit),
             from + (plane.from + row * rows.from + column * unit),
             {down.length_of(i), across.length_of(j), to_stride, from_stride}, unit);
      if (++i < down.count) continue;
      i = 0;
      if (++j < across.count) continue;
      j = 0;
      plane.advance();
    }
  });
}

}  // namespace builtin
