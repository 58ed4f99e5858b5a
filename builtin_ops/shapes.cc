// Ops that change or report a shape, or create a tensor. An output marked `view(x)` shares the
// memory of `x`, so nothing is copied.
#include <oarlock/op.h>

#include "detail/axes.h"
#include "detail/movement/strided.h"

namespace {

using namespace builtin;
using Any = ol::In<ol::Any>;
using Ints = ol::In<int64_t>;
using MaybeInt = ol::Optional<int64_t>;

void reshape_shape(ol::Shape x, Ints shape, bool allowzero, ol::OutShape y) {
  const ol::Dims given = values_of(shape);
  ol::Dims dims = given;
  int unknown = -1;
  int64_t known = 1;
  for (int i = 0; i < dims.rank(); ++i) {
    if (dims[i] == 0 && !allowzero) {
      OL_CHECK(i < x.rank(), "shape ", given, " copies dim ", i, " of x, which has shape ", x);
      dims[i] = x.dim(i);
    }
    if (dims[i] == -1 && unknown < 0) {
      unknown = i;
      continue;
    }
    OL_CHECK(dims[i] >= 0, "shape is ", given, ", expected sizes and at most one -1");
    OL_CHECK(!__builtin_mul_overflow(known, dims[i], &known), "shape ", given, " is too large");
  }
  if (unknown >= 0) {
    OL_CHECK(known > 0 && x.size() % known == 0, "x has shape ", x,
             ", which leaves no one size for the -1 in ", given);
    dims[unknown] = x.size() / known;
  }
  y.set(dims);
}

void squeeze_shape(ol::Shape x, Ints axes, ol::OutShape y) {
  const uint64_t named = axes ? axis_bits(values_of(axes), x.rank()) : 0;
  ol::Dims dims;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const bool goes = axes ? named >> axis & 1 : x.dim(axis) == 1;
    OL_CHECK(!goes || x.dim(axis) == 1, "x has shape ", x, ", expected 1 at axis ", axis);
    if (!goes) dims.push_back(x.dim(axis));
  }
  y.set(dims);
}

void expand_dims_shape(ol::Shape x, Ints axes, ol::OutShape y) {
  const int rank = x.rank() + values_of(axes).rank();
  const uint64_t added = axis_bits(values_of(axes), rank);
  ol::Dims dims;
  for (int axis = 0, next = 0; axis < rank; ++axis) {
    dims.push_back(added >> axis & 1 ? 1 : x.dim(next++));
  }
  y.set(dims);
}

// The axes start:stop, as Python slices them.
struct AxisSlice {
  int first, last;

  AxisSlice(ol::Shape x, int64_t start, MaybeInt stop) {
    const int64_t rank = x.rank(), end = stop.value_or(rank);
    first = int(clamped(start < 0 ? start + rank : start, 0, rank));
    last = int(clamped(end < 0 ? end + rank : end, first, rank));
  }
};

void flatten_shape(ol::Shape x, int64_t start, MaybeInt stop, ol::OutShape y) {
  const AxisSlice merged(x, start, stop);
  ol::Dims dims(x.dims(), x.dims() + merged.first);
  dims.push_back(dims_product(x, merged.first, merged.last));
  for (int axis = merged.last; axis < x.rank(); ++axis) dims.push_back(x.dim(axis));
  y.set(dims);
}

void shape_shape(ol::Shape x, int64_t start, MaybeInt stop, ol::OutShape y) {
  const AxisSlice axes(x, start, stop);
  y.set({{int64_t{axes.last - axes.first}}});
}

void shape(ol::Shape x, int64_t start, MaybeInt stop, ol::Out<int64_t> y) {
  const AxisSlice axes(x, start, stop);
  for (int i = 0; i < y.size(); ++i) y[i] = x.dim(axes.first + i);
}

void size(ol::Shape x, ol::Out<int64_t> y) { y[0] = x.size(); }

void full_shape(Ints shape, ol::Shape, ol::OutShape y) {
  const ol::Dims dims = values_of(shape);
  for (int64_t dim : dims) OL_CHECK(dim >= 0, "shape is ", dims, ", expected no negative size");
  y.set(dims);
}

void full(Ints, Any fill_value, ol::Out<ol::Any> y) {
  CopyNest nest(y.itemsize());
  nest.add({y.size(), y.itemsize(), 0});
  copy_strided(y.data(), fill_value.data(), nest);
}

template <class T>
T value_of(Any scalar) {
  return scalar ? *reinterpret_cast<const T*>(scalar.data()) : T(1);
}

// ceil((stop - start) / step). The distance between two integers always fits an unsigned one.
int64_t integer_steps(int64_t start, int64_t stop, int64_t step) {
  OL_CHECK(step != 0, "step is 0");
  if (step > 0 ? stop <= start : stop >= start) return 0;
  const uint64_t distance = step > 0 ? uint64_t(stop) - start : uint64_t(start) - stop;
  const uint64_t steps = (distance - 1) / (step > 0 ? step : -uint64_t(step)) + 1;
  OL_CHECK(steps <= INT64_MAX, "the range from ", start, " to ", stop, " is too long");
  return steps;
}

int64_t real_steps(double start, double stop, double step) {
  OL_CHECK(step != 0, "step is 0");
  const double steps = __builtin_ceil((stop - start) / step);
  OL_CHECK(steps < 0x1p62, "the range from ", start, " to ", stop, " by ", step,
           " has no length that a tensor can have");
  return steps > 0 ? int64_t(steps) : 0;
}

void arange_shape(Any start, Any stop, Any step, ol::OutShape y) {
  const auto count = [&](auto zero, auto steps) {
    using T = decltype(zero);
    if (!start.dtype().is<T>()) return;
    y.set({{steps(value_of<T>(start), value_of<T>(stop), value_of<T>(step))}});
  };
  count(float{}, real_steps);
  count(double{}, real_steps);
  count(int16_t{}, integer_steps);
  count(int32_t{}, integer_steps);
  count(int64_t{}, integer_steps);
}

// Wide is double, or for integers an unsigned type, in which i * step may wrap.
template <class T, class Wide>
void arange(ol::In<T> start, ol::In<T>, ol::In<T> step, ol::Out<T> y) {
  ol::parallel_for(y.size(), kCopyChunkBytes / sizeof(T), [&](int64_t begin, int64_t end) {
    const Wide first = start[0], delta = step ? step[0] : 1;
    for (int64_t i = begin; i < end; ++i) y[i] = T(first + Wide(i) * delta);
  });
}

}  // namespace

// Gives `x` a new shape. One entry of `shape` may be -1, and that size is inferred. With
// `allowzero=False`, a 0 copies the size that `x` has at that position. ONNX: Reshape.
OL_OP(reshape, "(x: T[?], shape: host i64[r], allowzero: bool = True) -> (y: view(x) T[?])");
OL_SHAPE(reshape, reshape_shape);

// Removes the given `axes`, which must have size 1. Without `axes`, removes every axis of size 1.
// ONNX: Squeeze.
OL_OP(squeeze, "(x: T[?], axes: host i64[k] | None = None) -> (y: view(x) T[?])");
OL_SHAPE(squeeze, squeeze_shape);

// Inserts axes of size 1. `axes` are their positions in the result. ONNX: Unsqueeze.
OL_OP(expand_dims, "(x: T[?], axes: host i64[k]) -> (y: view(x) T[?])");
OL_SHAPE(expand_dims, expand_dims_shape);

// Merges the axes `start:stop` into one. The range is read as a Python slice, and an empty one
// inserts an axis of size 1. ONNX: Flatten, as `flatten(flatten(x, 0, axis), 1)`.
OL_OP(flatten, "(x: T[?], start: int = 0, stop: int | None = None) -> (y: view(x) T[?])");
OL_SHAPE(flatten, flatten_shape);

// `x.shape[start:stop]`. ONNX: Shape.
OL_OP(shape, "(x: T[?], start: int = 0, stop: int | None = None) -> (y: i64[?])", shape);
OL_SHAPE(shape, shape_shape);

// The number of elements. ONNX: Size.
OL_OP(size, "(x: T[?]) -> (y: i64[])", size);

// A tensor of this `shape`, filled with `fill_value`, whose dtype it has. ONNX: ConstantOfShape.
OL_OP(full, "(shape: host i64[r], fill_value: T[]) -> (y: T[?])", full);
OL_SHAPE(full, full_shape);

// `start + i * step`, for each `i` from 0 up to, but not including, `ceil((stop - start) / step)`.
// `step` defaults to 1. Floats are computed in float64 and rounded once. ONNX: Range.
OL_OP(arange, "(start: host T[], stop: host T[], step: host T[] | None = None) -> (y: T[?])",
      arange<float, double>, arange<double, double>, arange<int16_t, uint64_t>,
      arange<int32_t, uint64_t>, arange<int64_t, uint64_t>);
OL_SHAPE(arange, arange_shape);
