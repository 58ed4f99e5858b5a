// Reductions over any axes.
#include "detail/axes.h"
#include "detail/dtypes.h"
#include "detail/reduction/reduce.h"

namespace builtin {

using Axes = ol::Optional<ol::List<int64_t>>;

void reduced_shape(ol::Shape x, Axes axes, bool keepdims, ol::OutShape y) {
  const uint64_t mask = mask_of(x, axes);
  ol::Dims dims;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const bool is_reduced = mask >> axis & 1;
    if (!is_reduced || keepdims) dims.push_back(is_reduced ? 1 : x.dim(axis));
  }
  y.set(dims);
}

template <class How, class T, class Y = T>
void reduce(ol::In<T> x, Axes axes, bool, ol::Out<Y> y) {
  if (x.size())
    return reduce_runs(kFolder<How, Y, T>, x.data(), x, mask_of(x, axes), y.data(), y.size());
  for (int64_t i = 0; i < y.size(); ++i) y[i] = How::template identity<Y>;
}

template <class T>
constexpr auto sum = reduce<Sum, T>;
template <class T>
constexpr auto widening_sum = reduce<Sum, T, int64_t>;
// The sum over `axes`. `None` means all axes, and an empty list means none. Floats use pairwise
// summation. Integers and bools are summed as int64.
OL_OP(sum,
      "(x: T[?], axes: list[int] | None = None, keepdims: bool = False) -> (y: wide(T)[?]) "
      "along(x, axes)",
      FLOATS(sum), widening_sum<int8_t>, widening_sum<int16_t>, widening_sum<int32_t>, sum<int64_t>,
      widening_sum<uint8_t>, widening_sum<bool>);
OL_SHAPE(sum, reduced_shape);

// Like `sum`, but integers keep their dtype and wrap around on overflow. ONNX: ReduceSum.
OL_OP(
    wrapping_sum,
    "(x: T[?], axes: list[int] | None = None, keepdims: bool = False) -> (y: T[?]) along(x, axes)",
    NUMBERS(sum));
OL_SHAPE(wrapping_sum, reduced_shape);

template <class T>
void mean(ol::In<T> x, Axes axes, bool keepdims, bool zero_if_empty, ol::Out<T> y) {
  sum<T>(x, axes, keepdims, y);
  if (zero_if_empty && !x.size()) return;
  const T count = T(x.size() / y.size());
  for (int64_t i = 0; i < y.size(); ++i) y[i] /= count;
}
void mean_shape(ol::Shape x, Axes axes, bool keepdims, bool, ol::OutShape y) {
  reduced_shape(x, axes, keepdims, y);
}
// The mean over `axes`. The mean of no elements is NaN, or 0 with `zero_if_empty`.
// ONNX: ReduceMean, GlobalAveragePool.
OL_OP(mean,
      "(x: T[?], axes: list[int] | None = None, keepdims: bool = False,"
      " zero_if_empty: bool = False) -> (y: T[?]) along(x, axes)",
      FLOATS(mean));
OL_SHAPE(mean, mean_shape);

template <class T>
constexpr auto largest = reduce<Max, T>;
// The largest element over `axes`, or NaN if any element is NaN. With no elements, the result is
// `-inf` or the dtype's lowest value. ONNX: ReduceMax, GlobalMaxPool.
OL_OP(
    max,
    "(x: T[?], axes: list[int] | None = None, keepdims: bool = False) -> (y: T[?]) along(x, axes)",
    NUMBERS(largest), largest<bool>);
OL_SHAPE(max, reduced_shape);

template <class T>
constexpr auto smallest = reduce<Min, T>;
// The smallest element over `axes`, or NaN if any element is NaN. With no elements, the result is
// `inf` or the dtype's highest value. ONNX: ReduceMin.
OL_OP(
    min,
    "(x: T[?], axes: list[int] | None = None, keepdims: bool = False) -> (y: T[?]) along(x, axes)",
    NUMBERS(smallest), smallest<bool>);
OL_SHAPE(min, reduced_shape);

using Axis = ol::Optional<int64_t>;

void index_shape(ol::Shape x, Axis axis, bool keepdims, bool, ol::OutShape y) {
  OL_CHECK(axis ? x.dim(*axis) : x.size(), "x has shape ", x, ", with no element to point to");
  reduced_shape(x, axis ? Axes({&*axis, &*axis + 1}) : Axes(), keepdims, y);
}

// Where the extreme of n elements, `stride` apart, first or last stands. Only a NaN extreme can
// have a NaN among its elements.
template <class T>
int64_t find(const T* x, int64_t n, int64_t stride, T extreme, bool last) {
  using V = ol::Vec<T>;
  int64_t begin = 0, end = n;
  while (stride == 1 && end - begin > V::size) {
    const V v = V::load(x + (last ? end - V::size : begin));
    if (any((v == extreme) | (v != v))) break;
    last ? end -= V::size : begin += V::size;
  }
  int64_t i = last ? end - 1 : begin;
  while (--end > begin && x[i * stride] != extreme && x[i * stride] == x[i * stride]) {
    i += last ? -1 : 1;
  }
  return i;
}

template <class T>
[[gnu::noinline]] void locate(const Folder& folder, ol::In<T> x, Axis axis, bool last,
                              ol::Out<int64_t> y) {
  const Around split = axis ? around(x, *axis) : Around{1, x.size(), 1};
  const ol::Scratch<T> extremes(y.size());
  reduce_axis(folder, x.data(), split, extremes.data());
  ol::parallel_for(y.size(), tasks_in(kReduceGrain, split.n + 16), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t column = i % split.inner;
      y[i] = find(&x[(i - column) * split.n + column], split.n, split.inner, extremes[i], last);
    }
  });
}

template <class T>
void argmax(ol::In<T> x, Axis axis, bool, bool select_last_index, ol::Out<int64_t> y) {
  locate(kFolder<Max, T>, x, axis, select_last_index, y);
}
// The index of the largest element along `axis`. If `axis` is `None`, it is an index into the
// flattened `x`. A tie gives the first index, or with `select_last_index` the last. NaN counts as
// the largest. ONNX: ArgMax.
OL_OP(
    argmax,
    "(x: T[?], axis: int | None = None, keepdims: bool = False, select_last_index: bool = False)"
    " -> (index: i64[?]) along(x, axis) if axis is not None where axis >= -rank(x), axis < rank(x)",
    NUMBERS(argmax));
OL_SHAPE(argmax, index_shape);

template <class T>
void argmin(ol::In<T> x, Axis axis, bool, bool select_last_index, ol::Out<int64_t> y) {
  locate(kFolder<Min, T>, x, axis, select_last_index, y);
}
// Like `argmax`, for the smallest element. NaN counts as the smallest. ONNX: ArgMin.
OL_OP(
    argmin,
    "(x: T[?], axis: int | None = None, keepdims: bool = False, select_last_index: bool = False)"
    " -> (index: i64[?]) along(x, axis) if axis is not None where axis >= -rank(x), axis < rank(x)",
    NUMBERS(argmin));
OL_SHAPE(argmin, index_shape);

}  // namespace builtin

#ifndef OL_INFERENCE_ONLY
#include "gradients/reduction.h"
#endif
