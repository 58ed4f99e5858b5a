// Lays b out as the micro-kernel reads it: panels of a tile's width, one after another, each with
// its rows together. The last panel is only as many vectors wide as it needs, and ends in zeros.
#pragma once

#include "tile.h"

namespace builtin::gemm {

// A matrix that is stored by rows, or by columns if it is transposed.
template <class T>
struct Matrix {
  const T* data;
  int64_t stride;
  bool transposed = false;

  Matrix at(int64_t row, int64_t column) const {
    return {data + (transposed ? column * stride + row : row * stride + column), stride,
            transposed};
  }
};

// Room for a packed matrix: packed_size(depth, columns) elements.
template <class T>
struct Panels {
  T* data;
  int64_t depth, columns, width;

  // The width of the panel that starts at a column.
  int64_t width_at(int64_t column) const {
    return least(width, round_up(columns - column, ol::Vec<T>::size));
  }
};

template <class T>
int64_t packed_size(int64_t depth, int64_t columns) {
  return depth * round_up(columns, ol::Vec<T>::size);
}

// A few rows at a time cross all the panels, so that b is read in the order in which it is stored.
template <class T>
[[gnu::noinline]] void pack_by_rows(Matrix<T> b, Range rows, Panels<T> panels) {
  using V = ol::Vec<T>;
  constexpr int kRows = 8;
  for (int64_t k = 0; k < rows.size(); k += kRows) {
    const int64_t count = least(kRows, rows.size() - k);
    const int64_t ahead = k + 2 * kRows <= rows.size() ? kRows * b.stride : 0;
    for (int64_t first = 0; first < panels.columns; first += panels.width) {
      const int64_t width = panels.width_at(first), columns = least(width, panels.columns - first);
      const T* from = b.data + k * b.stride + first;
      T* to = panels.data + first * panels.depth + (rows.begin + k) * width;
      int64_t i = 0;
      for (; count == kRows && i + V::size <= columns; i += V::size) {
        BUILTIN_UNROLL for (int row = 0; row < kRows; ++row) {
          __builtin_prefetch(from + row * b.stride + i + ahead, 0, 2);
          V::load(from + row * b.stride + i).store(to + row * width + i);
        }
      }
      for (; i < columns; i += V::size) {
        for (int64_t row = 0; row < count; ++row) {
          V::load(from + row * b.stride + i, columns - i).store(to + row * width + i);
        }
      }
    }
  }
}

template <class T>
[[gnu::noinline]] void pack_by_columns(Matrix<T> b, Range rows, Panels<T> panels) {
  using V = ol::Vec<T>;
  for (int64_t first = 0; first < panels.columns; first += panels.width) {
    const int64_t width = panels.width_at(first);
    for (int64_t i = 0; i < width; i += V::size) {
      const T* from = b.data + (first + i) * b.stride;
      T* to = panels.data + first * panels.depth + rows.begin * width + i;
      const int64_t count = panels.columns - first - i;
      ol::for_lanes<T>(rows.size(), [&](int64_t k, auto lanes) {
        V square[V::size];
        BUILTIN_UNROLL for (int j = 0; j < V::size; ++j) {
          if (j < count) square[j] = V::load(from + j * b.stride + k, lanes);
        }
        transpose(square);
        BUILTIN_UNROLL for (int j = 0; j < V::size; ++j) {
          if (j < lanes) square[j].store(to + (k + j) * width);
        }
      });
    }
  }
}

// Fills some rows of the panels, from the first rows of b.
template <class T>
void pack(Matrix<T> b, Range rows, const Panels<T>& panels) {
  (b.transposed ? pack_by_columns<T> : pack_by_rows<T>)(b, rows, panels);
}

template <class T>
void pack(Matrix<T> b, const Panels<T>& panels) {
  pack(b, {0, panels.depth}, panels);
}

// In an OL_PREPARE function: packs `count` matrices, one after another. fill(matrix, column,
// panels) is to pack a band of one of them, from that column on.
template <class T, class Fill>
void prepare(int64_t count, int64_t depth, int64_t columns, int64_t width, Fill fill) {
  constexpr int64_t kBandColumns = 256, kGrainElements = 1 << 15;
  const int64_t size = packed_size<T>(depth, columns);
  T* const packed = ol::allocate_prepared<T>(count * size);
  if (size == 0) return;
  const int64_t band = round_up(kBandColumns, width), bands = ceil_div(columns, band);
  const int64_t grain = ceil_div(kGrainElements * bands, size);
  ol::parallel_for(count * bands, grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t matrix = i / bands, first = i % bands * band;
      T* const data = packed + matrix * size + first * depth;
      fill(matrix, first, Panels<T>{data, depth, least(band, columns - first), width});
    }
  });
}

}  // namespace builtin::gemm
