// Folds a row of terms into one value. Sums are pairwise, so their error grows as log(n).
#pragma once

#include <oarlock/op.h>
#include <oarlock/vec.h>

#include "../axes.h"
#include "../dtypes.h"

namespace builtin {

struct Sum {
  template <class T>
  static constexpr T identity = 0;
  template <class T>
  static OL_VEC_INLINE ol::Vec<T> join(ol::Vec<T> a, ol::Vec<T> b) {
    return a + b;
  }
  template <class T>
  static OL_VEC_INLINE T finish(ol::Vec<T> v) {
    return reduce_sum(v);
  }
};

struct Max {
  template <class T>
  static constexpr T identity = kLowest<T>;
  template <class T>
  static OL_VEC_INLINE ol::Vec<T> join(ol::Vec<T> a, ol::Vec<T> b) {
    return ol::max(a, b);
  }
  template <class T>
  static OL_VEC_INLINE T finish(ol::Vec<T> v) {
    return reduce_max(v);
  }
};

struct Min {
  template <class T>
  static constexpr T identity = kHighest<T>;
  template <class T>
  static OL_VEC_INLINE ol::Vec<T> join(ol::Vec<T> a, ol::Vec<T> b) {
    return ol::min(a, b);
  }
  template <class T>
  static OL_VEC_INLINE T finish(ol::Vec<T> v) {
    return reduce_min(v);
  }
};

// Folds term(i, lanes), a vector, over 0..n as for_lanes would. The tail's term comes last.
template <class How, class T, class Term>
OL_VEC_INLINE __attribute__((flatten)) T fold(int64_t n, Term term) {
  using V = ol::Vec<T>;
  constexpr int64_t kRound = 4 * V::size, kRoundsInBlock = 32, kLongRow = 16384 / sizeof(T);
  constexpr ol::AllLanes<V::size> all;
  const V identity = How::template identity<T>;

  // Each of four accumulators takes a quarter of a long row: memory gives more to several streams.
  const int64_t rounds = uint64_t(n) / kRound;
  const int64_t gap = n < kLongRow ? V::size : rounds * V::size;
  const int64_t step = n < kLongRow ? kRound : V::size;

  // As in a binary counter, bit k of `blocks` says whether a fold of 2^k blocks is pending.
  typename V::Raw pending[64];
  int depth = 0;
  for (int64_t left = rounds, blocks = 0, i = 0; left > 0; left -= kRoundsInBlock, ++blocks) {
    V a = identity, b = identity, c = identity, d = identity;
    const int64_t end = i + (left < kRoundsInBlock ? left : kRoundsInBlock) * step;
    for (; i != end; i += step) {
      a = How::join(a, term(i, all));
      b = How::join(b, term(i + gap, all));
      c = How::join(c, term(i + 2 * gap, all));
      d = How::join(d, term(i + 3 * gap, all));
    }
    V block = How::join(How::join(a, b), How::join(c, d));
    for (int64_t carry = blocks; carry & 1; carry >>= 1) {
      block = How::join(V(pending[--depth]), block);
    }
    pending[depth++] = block.raw;
  }

  V total = identity;
  int64_t i = rounds * kRound;
  for (; n - i >= V::size; i += V::size) total = How::join(total, term(i, all));
  if (const int64_t lanes = (n - i) & (V::size - 1)) {
    total = How::join(total, select(V::Mask::first(lanes), term(i, lanes), identity));
  }
  while (depth) total = How::join(V(pending[--depth]), total);
  return How::finish(total);
}

// How many tasks of this size make up a grain of elements.
inline int64_t tasks_in(int64_t grain, int64_t task_size) {
  return task_size > 0 ? (grain - 1) / task_size + 1 : grain;
}

// Calls function(outer, column, width) for tiles of at most `widest` of the inner columns.
template <class F>
void for_column_tiles(Around x, int64_t widest, int64_t grain, F function) {
  const int64_t tiles = (x.inner - 1) / widest + 1, width = tiles > 1 ? widest : x.inner;
  ol::parallel_for(x.outer * tiles, tasks_in(grain, x.n * width), [&](int64_t begin, int64_t end) {
    int64_t outer = begin / tiles, column = begin % tiles * width;
    for (int64_t task = begin; task < end; ++task) {
      function(outer, column, x.inner - column < width ? x.inner - column : width);
      if ((column += width) >= x.inner) column = 0, ++outer;
    }
  });
}

}  // namespace builtin
