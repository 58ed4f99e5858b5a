// Products in which one side has only a few rows or columns. Each element of the other side is used
// so seldom that packing it would cost more than the product: these read it once, where it lies.
#pragma once

#include "gemm.h"

namespace builtin::gemm {

// The most rows that the thin side may have.
inline constexpr int kThin = 4;

// A row of b from this length on is best read in order. With no more terms than an outer product
// has, the time goes into writing y, and then the same holds for its rows.
inline constexpr int64_t kLongRow = 256, kOuterTerms = 2;

// y[r, :] = the sum of a[r, k] b[k, :] over the first `depth` values of k.
template <class T, int Rows>
void combine_rows(Matrix<T> a, int64_t depth, const T* b, int64_t b_stride, int64_t columns,
                  const Store<T>& to, int64_t y_stride) {
  using V = ol::Vec<T>;
  constexpr int kVectors = Rows <= 2 || kRegisters == 32 ? 4 : 3, kWidth = kVectors * V::size;
  const int64_t row_step = a.transposed ? 1 : a.stride, step = a.transposed ? a.stride : 1;
  const Store<T> store = to;
  const auto run = [&](auto vectors, int64_t j, auto lanes) __attribute__((always_inline)) {
    constexpr int kCount = decltype(vectors)();
    V sums[Rows][kCount];
    for (int64_t k = 0; k < depth; ++k) {
      V row[kCount];
      BUILTIN_UNROLL for (int v = 0; v < kCount; ++v) {
        row[v] = V::load(b + k * b_stride + j + v * V::size, lanes);
      }
      BUILTIN_UNROLL for (int r = 0; r < Rows; ++r) {
        const V factor = a.data[r * row_step + k * step];
        BUILTIN_UNROLL for (int v = 0; v < kCount; ++v) sums[r][v] =
            fma(row[v], factor, sums[r][v]);
      }
    }
    const auto each = [&](auto function) __attribute__((always_inline)) {
      BUILTIN_UNROLL for (int r = 0; r < Rows; ++r) {
        BUILTIN_UNROLL for (int v = 0; v < kCount; ++v) {
          function(sums[r][v], r * y_stride, j + v * V::size);
        }
      }
    };
    store.put_each(each, lanes);
  };
  int64_t j = 0;
  for (; j + kWidth <= columns; j += kWidth) {
    run(ol::AllLanes<kVectors>(), j, ol::AllLanes<V::size>());
  }
  ol::for_lanes<T>(columns - j,
                   [&](int64_t i, auto lanes) { run(ol::AllLanes<1>(), j + i, lanes); });
  for (int r = 0; r < Rows; ++r) store.finish(r * y_stride, columns);
}

// y[rows, columns] = a b, for a b that is stored by rows. It goes along a few of them at a time,
// which the hardware can prefetch, or straight down where they are short.
template <class T>
void combine(Matrix<T> a, int64_t rows, int64_t depth, Matrix<T> b, int64_t columns,
             const Store<T>& whole, int64_t y_stride) {
  static constexpr decltype(&combine_rows<T, 1>) kKernels[kThin] = {
      combine_rows<T, 1>, combine_rows<T, 2>, combine_rows<T, 3>, combine_rows<T, 4>};
  const int64_t terms = b.stride < kLongRow ? 32 : 8;
  const int64_t height = depth <= kOuterTerms && columns >= kLongRow ? 1 : kThin;
  const int64_t blocks = depth <= terms ? 1 : ceil_div(depth, terms);
  const auto region = strided_region(rows, columns, y_stride);
  sum_blocks(whole, region, blocks, [&](int64_t block, const Store<T>& store) {
    const int64_t k = block * terms;
    for (int64_t row = 0; row < rows; row += height) {
      kKernels[least(height, rows - row) - 1](a.at(row, k), least(terms, depth - k),
                                              b.at(k, 0).data, b.stride, columns,
                                              store.at(0, row * y_stride), y_stride);
    }
  });
}

// y[Rows, columns] = a b, for a dense b whose rows fit in a vector. As far as `y_end` allows, it
// stores whole vectors, whose surplus the rows that follow overwrite.
template <class T, int Rows>
OL_VEC_INLINE void short_rows(Matrix<T> a, int64_t depth, const T* b, int64_t columns, T* y,
                              const T* y_end) {
  using V = ol::Vec<T>;
  const int64_t row_step = a.transposed ? 1 : a.stride, step = a.transposed ? a.stride : 1;
  V sums[Rows];
  for (int64_t k = 0; k < depth; ++k) {
    const V row = V::load(b + k * columns, columns);
    BUILTIN_UNROLL for (int r = 0; r < Rows; ++r) {
      sums[r] = fma(row, a.data[r * row_step + k * step], sums[r]);
    }
  }
  const bool has_room = y_end - y >= (Rows - 1) * columns + V::size;
  BUILTIN_UNROLL for (int r = 0; r < Rows; ++r) {
    has_room ? sums[r].store(y + r * columns) : sums[r].store(y + r * columns, columns);
  }
}

// The dot products of `count` vectors at `many` with each of `Few` at `few`, `Many` at a time.
// All have `depth` elements and lie `stride` apart.
template <class T, int Few, int Many>
void dot_rows(const T* many, int64_t count, const T* few, int64_t depth, int64_t stride, T* y,
              int64_t many_step, int64_t few_step) {
  using V = ol::Vec<T>;
  for (int64_t first = 0; first < count; first += Many) {
    const T* rows[Many];
    rows[0] = many + first * stride;
    BUILTIN_UNROLL for (int i = 1; i < Many; ++i) {
      rows[i] = rows[i - 1] + (first + i < count ? stride : 0);
    }
    V sums[Few][Many];
    const auto add = [&](int64_t k, auto lanes) __attribute__((always_inline)) {
      V others[Few];
      BUILTIN_UNROLL for (int j = 0; j < Few; ++j) others[j] = V::load(few + j * stride + k, lanes);
      BUILTIN_UNROLL for (int i = 0; i < Many; ++i) {
        const V row = V::load(rows[i] + k, lanes);
        BUILTIN_UNROLL for (int j = 0; j < Few; ++j) sums[j][i] = fma(row, others[j], sums[j][i]);
      }
    };
    int64_t k = 0;
    for (; k + V::size <= depth; k += V::size) add(k, ol::AllLanes<V::size>());
    if (k < depth) add(k, depth - k);
    if constexpr (Few == 1 && Many == V::size) {
      // One transpose sums all of them across their lanes.
      if (many_step == 1 && first + Many <= count) {
        V total;
        transpose(sums[0]);
        BUILTIN_UNROLL for (int i = 0; i < Many; ++i) total += sums[0][i];
        total.store(y + first);
        continue;
      }
    }
    BUILTIN_UNROLL for (int i = 0; i < Many; ++i) {
      BUILTIN_UNROLL for (int j = 0; j < Few; ++j) {
        if (first + i < count) y[(first + i) * many_step + j * few_step] = reduce_sum(sums[j][i]);
      }
    }
  }
}

// y[i, j] = a[i, :] . b[j, :] for dense a and b, one of which has at most kThin rows.
template <class T>
void dots(const T* a, int64_t rows, const T* b, int64_t columns, int64_t depth,
          const Store<T>& store, int64_t y_stride) {
  static constexpr decltype(&dot_rows<T, 1, 1>) kKernels[kThin] = {
      dot_rows<T, 1, 8>, dot_rows<T, 2, 4>, dot_rows<T, 3, 3>, dot_rows<T, 4, kRegisters / 8>};
  const auto multiply = [&](Range terms) {
    const T *const u = a + terms.begin, *const v = b + terms.begin;
    if (rows == 1 && columns == 1) {
      dot_rows<T, 1, 1>(u, 1, v, terms.size(), depth, store.y, 0, 0);
    } else if (rows <= columns) {
      kKernels[rows - 1](v, columns, u, terms.size(), depth, store.y, 1, y_stride);
    } else {
      kKernels[columns - 1](u, rows, v, terms.size(), depth, store.y, y_stride, 1);
    }
  };
  // Each lane has a chain of its own.
  if (constexpr int kLanes = ol::Vec<T>::size; depth > longest_block(depth) * kLanes) {
    const Split chains = Split{depth, kLanes, 1}.within(longest_block(depth) * kLanes);
    sum_chains<T>(store.y, nullptr, strided_region(rows, columns, y_stride), chains.parts,
                  [&](int64_t i) { multiply(chains[i]); });
  } else {
    multiply({0, depth});
  }
  complete(store, rows, columns, y_stride);
}

}  // namespace builtin::gemm
