// Folds the middle axis of (outer, n, inner). The order of a sum depends on the shape and the
// target, and never on the number of threads.
#pragma once

#include "fold.h"

namespace builtin {

constexpr int64_t kReduceGrain = 1 << 15;
// The widest tile of columns: a page of each row, and small enough for a stack of partial results.
constexpr int64_t kTileBytes = 4096;

// The two loops that depend on the dtype and the fold. Sizes and strides are in elements.
struct Folder {
  int64_t itemsize;
  // y[i] is the fold of the i-th of `count` rows of n elements.
  void (*rows)(const void* x, int64_t count, int64_t n, void* y);
  // y[i] is the fold of x[i], x[i + stride], ..., for i below `width`.
  void (*columns)(const void* x, int64_t n, int64_t stride, int64_t width, void* y);
  // What folds partial results: itself, unless y has a wider dtype than x.
  const Folder* of_results;
};

template <class How, class T, class From>
void fold_rows(const void* x, int64_t count, int64_t n, void* y) {
  const From* row = static_cast<const From*>(x);
  for (int64_t i = 0; i < count; ++i, row += n) {
    static_cast<T*>(y)[i] =
        fold<How, T>(n, [&](int64_t at, auto lanes) { return ol::Vec<T>::load(row + at, lanes); });
  }
}

template <class How, class T, class From>
void fold_columns(const void* x, int64_t n, int64_t stride, int64_t width, void* y) {
  using V = ol::Vec<T>;
  const From* const from = static_cast<const From*>(x);
  T* const to = static_cast<T*>(y);
  const V identity = How::template identity<T>;
  int64_t i = 0;
  for (; width - i >= 4 * V::size; i += 4 * V::size) {
    V a = identity, b = identity, c = identity, d = identity;
    for (int64_t row = 0; row < n; ++row) {
      const From* const at = from + row * stride + i;
      a = How::join(a, V::load(at));
      b = How::join(b, V::load(at + V::size));
      c = How::join(c, V::load(at + 2 * V::size));
      d = How::join(d, V::load(at + 3 * V::size));
    }
    a.store(to + i), b.store(to + i + V::size);
    c.store(to + i + 2 * V::size), d.store(to + i + 3 * V::size);
  }
  ol::for_lanes<T>(width - i, [&](int64_t j, auto lanes) {
    V total = identity;
    for (int64_t row = 0; row < n; ++row) {
      total = How::join(total, V::load(from + row * stride + i + j, lanes));
    }
    total.store(to + i + j, lanes);
  });
}

template <class How, class T, class From = T>
constexpr Folder kFolder = {sizeof(From), fold_rows<How, Lane<T>, Lane<From>>,
                            fold_columns<How, Lane<T>, Lane<From>>, &kFolder<How, T>};

// Folder::columns for any n, as a tree. Wide rows are taken few at a time, since each of them is a
// stream for the prefetcher to follow.
inline void fold_tree(const Folder& folder, const char* x, int64_t n, int64_t stride, int64_t width,
                      char* y) {
  const int64_t bytes = width * folder.of_results->itemsize, leaf = bytes > 256 ? 8 : 32;
  if (n <= leaf) return folder.columns(x, n, stride, width, y);
  constexpr int64_t kBranches = 4;
  alignas(64) char branches[kBranches * kTileBytes];
  int64_t step = leaf, count = 0;
  while (step * kBranches < n) step *= kBranches;
  for (int64_t row = 0; row < n; row += step, ++count) {
    fold_tree(folder, x + row * stride * folder.itemsize, n - row < step ? n - row : step, stride,
              width, branches + count * bytes);
  }
  folder.of_results->columns(branches, count, width, width, y);
}

// One thread's fold of `width` columns.
inline void fold_tile(const Folder& folder, const char* x, int64_t n, int64_t stride, int64_t width,
                      char* y) {
  if (stride == 1) return folder.rows(x, 1, n, y);
  // Many narrow rows are folded kJoined at a time, as wide ones that fill their vectors.
  constexpr int64_t kJoined = 32;
  const int64_t bytes = width * folder.of_results->itemsize, rest = n % kJoined;
  if (width != stride || bytes * kJoined > kTileBytes || n < 4 * kJoined) {
    return fold_tree(folder, x, n, stride, width, y);
  }
  alignas(64) char joined[2 * kTileBytes];
  fold_tree(folder, x, n / kJoined, kJoined * width, kJoined * width, joined);
  folder.columns(x + (n - rest) * width * folder.itemsize, 1, 0, rest * width,
                 joined + kJoined * bytes);
  folder.of_results->columns(joined, kJoined + rest, width, width, y);
}

// y, which is (outer, inner) and not empty, gets the folds of x.
inline void reduce_axis(const Folder& folder, const void* input, Around split, void* output) {
  const char* const x = static_cast<const char*>(input);
  char* const y = static_cast<char*>(output);
  const int64_t outer = split.outer, n = split.n, inner = split.inner;
  const int64_t itemsize = folder.itemsize, y_itemsize = folder.of_results->itemsize;
  const int64_t widest = kTileBytes / y_itemsize;

  // Where there are few results, threads share the long axis in pieces, which are folded in turn.
  constexpr int64_t kTasks = 32, kShortestPiece = 64;
  const int64_t tiles = (inner - 1) / widest + 1;
  int64_t pieces = 1;
  while (outer * tiles * pieces < kTasks && n / pieces >= 2 * kShortestPiece &&
         n / pieces * inner >= 2 * kReduceGrain) {
    pieces *= 2;
  }
  if (pieces > 1) {
    const ol::Scratch<char> partial(outer * pieces * inner * y_itemsize);
    const int64_t step = (n - 1) / pieces + 1;
    for_column_tiles({outer * pieces, step, inner}, widest, kReduceGrain,
                     [&](int64_t task, int64_t column, int64_t width) {
                       const int64_t first = task % pieces * step;
                       fold_tile(folder,
                                 x + ((task / pieces * n + first) * inner + column) * itemsize,
                                 n - first < step ? n - first : step, inner, width,
                                 &partial[(task * inner + column) * y_itemsize]);
                     });
    return reduce_axis(*folder.of_results, partial.data(), {outer, pieces, inner}, y);
  }
  if (inner == 1) {
    return ol::parallel_for(outer, tasks_in(kReduceGrain, n + 16), [&](int64_t begin, int64_t end) {
      folder.rows(x + begin * n * itemsize, end - begin, n, y + begin * y_itemsize);
    });
  }
  for_column_tiles(split, widest, kReduceGrain, [&](int64_t row, int64_t column, int64_t width) {
    fold_tile(folder, x + (row * n * inner + column) * itemsize, n, inner, width,
              y + (row * inner + column) * y_itemsize);
  });
}

// Each pass folds one run of neighbouring axes: the largest, so that little is left for the next.
inline void reduce_runs(const Folder& folder, const void* x, ol::Dims dims, uint64_t mask, void* y,
                        int64_t results) {
  const int64_t size = count_of(dims);
  Around best{1, 1, size};
  int best_first = 0, best_end = 0;
  int64_t outer = 1;
  for (int first = 0; first < dims.rank(); outer *= dims[first++]) {
    int end = first;
    int64_t n = 1;
    while (end < dims.rank() && (mask >> end & 1 || dims[end] == 1)) n *= dims[end++];
    if (n > best.n) best = {outer, n, size / outer / n}, best_first = first, best_end = end;
  }
  if (size / best.n == results) return reduce_axis(folder, x, best, y);
  const ol::Scratch<char> rest(size / best.n * folder.of_results->itemsize);
  reduce_axis(folder, x, best, rest.data());
  for (int axis = best_first; axis < best_end; ++axis) dims[axis] = 1;
  reduce_runs(*folder.of_results, rest.data(), dims, mask, y, results);
}

}  // namespace builtin
