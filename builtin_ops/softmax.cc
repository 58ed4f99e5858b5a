// Softmax and its logarithm. Both subtract the largest element first, so that `exp` cannot
// overflow.
#include "detail/dtypes.h"
#include "detail/reduction/fold.h"

namespace builtin {

constexpr int64_t kGrain = 1 << 12;

// The largest element's term is 1, beside which a sum would round small terms away. So the
// logarithm leaves it out, and takes log(1 + rest). `owed` is 1 in the lanes that have yet to do
// so.
template <class T>
OL_VEC_INLINE ol::Vec<T> without_first_one(ol::Vec<T> shifted, ol::Vec<T>& owed) {
  const ol::Vec<T> one = select(shifted == 0, owed, 0);
  owed -= one;
  return exp(shifted) - one;
}

// log(u), less what the rounding of u = 1 + rest has added to it.
template <class T>
OL_VEC_INLINE ol::Vec<T> log_of_one_plus(ol::Vec<T> rest) {
  const ol::Vec<T> u = rest + 1;
  return log(u) - ((u - 1) - rest) / u;
}

template <class T, bool kLog>
void softmax_row(const T* x, T* y, int64_t n) {
  using V = ol::Vec<T>;
  const T top = fold<Max, T>(n, [&](int64_t i, auto lanes) { return V::load(x + i, lanes); });
  // The tail stays in a register: a partial load must wait long for a partial store.
  V tail, owed = 1;
  const T total = fold<Sum, T>(n, [&](int64_t i, auto lanes) {
    if (kLog) return without_first_one(V::load(x + i, lanes, kLowest<T>) - top, owed);
    const V e = exp(V::load(x + i, lanes, top) - top);
    if (lanes == V::size) e.store(y + i);
    return tail = e;
  });
  // Each lane may have left out a 1, and only one of them was to.
  const V factor =
      kLog ? log_of_one_plus(V(total + (V::size - 1 - reduce_sum(owed)))) : V(1 / total);
  ol::for_lanes<T>(n, [&](int64_t i, auto lanes) {
    if (kLog) return (V::load(x + i, lanes) - top - factor).store(y + i, lanes);
    ((lanes == V::size ? V::load(y + i) : tail) * factor).store(y + i, lanes);
  });
}

constexpr int64_t kColumns = 256;

// `width` neighbouring columns of n elements, `stride` apart. Their sums are Kahan's.
template <class T, bool kLog>
void softmax_columns(const T* x, T* y, int64_t n, int64_t stride, int64_t width) {
  using V = ol::Vec<T>;
  struct Column {
    typename V::Raw top, total, lost, owed;
  } columns[kColumns / V::size];
  const auto each = [&](auto visit) {
    for (int64_t row = 0; row < n; ++row) {
      ol::for_lanes<T>(width, [&](int64_t i, auto lanes) {
        visit(columns[uint64_t(i) / V::size], row * stride + i, lanes);
      });
    }
  };
  const int64_t used = (width - 1) / V::size + 1;

  for (int64_t i = 0; i < used; ++i) columns[i] = {V(kLowest<T>).raw, V().raw, V().raw, V(1).raw};
  each([&](Column& column, int64_t at, auto lanes) {
    column.top = max(V(column.top), V::load(x + at, lanes)).raw;
  });
  each([&](Column& column, int64_t at, auto lanes) {
    const V shifted = V::load(x + at, lanes) - V(column.top);
    V owed(column.owed);
    const V e = kLog ? without_first_one(shifted, owed) : exp(shifted);
    if (kLog) column.owed = owed.raw;
    if (!kLog && lanes == V::size) e.store(y + at);
    const auto term = e.raw - column.lost, total = column.total + term;
    column.lost = (total - column.total) - term;
    column.total = total;
  });
  for (int64_t i = 0; i < used; ++i) {
    columns[i].total = kLog ? log_of_one_plus(V(columns[i].total)).raw : 1 / columns[i].total;
  }
  each([&](Column& column, int64_t at, auto lanes) {
    const V factor(column.total), shifted = V::load(x + at, lanes) - V(column.top);
    if (kLog) return (shifted - factor).store(y + at, lanes);
    ((lanes == V::size ? V::load(y + at) : exp(shifted)) * factor).store(y + at, lanes);
  });
}

// Columns too few to fill a vector are copied out one by one, to be rows.
template <class T, bool kLog>
void softmax_narrow(const T* x, T* y, Around split) {
  const int64_t n = split.n, inner = split.inner;
  ol::parallel_for(split.outer, tasks_in(kGrain, n * inner), [=](int64_t begin, int64_t end) {
    const ol::Scratch<T> row(n);
    for (int64_t outer = begin; outer < end; ++outer) {
      for (int64_t first = outer * n * inner, stop = first + inner; first < stop; ++first) {
        for (int64_t i = 0; i < n; ++i) row[i] = x[first + i * inner];
        softmax_row<T, kLog>(row.data(), row.data(), n);
        for (int64_t i = 0; i < n; ++i) y[first + i * inner] = row[i];
      }
    }
  });
}

template <class T, bool kLog = false>
void softmax(ol::In<T> x, int64_t axis, ol::Out<T> y) {
  const Around split = around(x, axis);
  const int64_t n = split.n;
  if (split.inner == 1) {
    return ol::parallel_for(split.outer, tasks_in(kGrain, n + 16), [=](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) softmax_row<T, kLog>(&x[row * n], &y[row * n], n);
    });
  }
  if (split.inner < ol::Vec<T>::size && split.inner < n) {
    return softmax_narrow<T, kLog>(x.data(), y.data(), split);
  }
  // Narrower tiles of long columns stay in the cache from one pass to the next.
  const int64_t widest = n > 256 ? kColumns / 4 : kColumns;
  for_column_tiles(split, widest, kGrain, [&](int64_t outer, int64_t column, int64_t width) {
    const int64_t first = outer * n * split.inner + column;
    softmax_columns<T, kLog>(&x[first], &y[first], n, split.inner, width);
  });
}
// `exp(x) / sum(exp(x))` along an axis. ONNX: Softmax.
OL_OP(softmax,
      "(x: T[...], axis: int = -1) -> (y: reuses(x) T[...]) along(x, axis)"
      " where axis >= -max(rank(x), 1), axis < max(rank(x), 1)",
      FLOATS(softmax));

// `x - log(sum(exp(x)))` along an axis. ONNX: LogSoftmax.
OL_OP(log_softmax,
      "(x: T[...], axis: int = -1) -> (y: reuses(x) T[...]) along(x, axis)"
      " where axis >= -max(rank(x), 1), axis < max(rank(x), 1)",
      softmax<float, true>, softmax<double, true>);

}  // namespace builtin

#ifndef OL_INFERENCE_ONLY
#include "gradients/softmax.h"
#endif
