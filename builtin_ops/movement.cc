// Ops that select, join, pad and repeat. They only move data, so they take every dtype.
#include <oarlock/op.h>

#include "detail/axes.h"
#include "detail/movement/regions.h"
#include "detail/movement/strided.h"

namespace {

using namespace builtin;
using Any = ol::In<ol::Any>;
using AnyOut = ol::Out<ol::Any>;
using Ints = ol::In<int64_t>;

// Far above any model's, and low enough that asking for more fails at once.
constexpr int64_t kMaxParts = 1 << 16;

ol::Dims gathered_dims(ol::Shape x, ol::Shape indices, int64_t axis) {
  const int at = axis_index(axis, x.rank());
  ol::Dims dims(x.dims(), x.dims() + at);
  for (int64_t dim : ol::Dims(indices)) dims.push_back(dim);
  for (int i = at + 1; i < x.rank(); ++i) dims.push_back(x.dim(i));
  return dims;
}

void gather_shape(ol::Shape x, ol::Shape indices, int64_t axis, ol::OutShape y) {
  y.set(gathered_dims(x, indices, axis));
}

// Every index is checked, and turned into an offset in bytes, before anything is written.
template <class I>
void gather(Any x, ol::In<I> indices, int64_t axis, AnyOut y) {
  const int at = axis_index(axis, x.rank());
  const int64_t n = x.dim(at), count = indices.size(), bytes = bytes_after(x, at);
  ol::Scratch<int64_t> offsets(count);
  for (int64_t i = 0; i < count; ++i) offsets[i] = checked_index(indices[i], n, at) * bytes;
  const int64_t units = dims_product(x, 0, at) * count;
  ol::parallel_for(units, 1 + kCopyChunkBytes / bytes, [&](int64_t begin, int64_t end) {
    with_unit(bytes, [&](auto unit) {
      for (int64_t row = begin / count, first = begin % count; begin < end; ++row, first = 0) {
        const int64_t length = clamped(end - begin, 0, count - first);
        copy_picked(y.data() + begin * bytes, x.data() + row * n * bytes, offsets.data() + first,
                    length, unit);
        begin += length;
      }
    });
  });
}

void slice_shape(ol::Shape x, Ints starts, Ints ends, Ints axes, Ints steps, ol::OutShape y) {
  y.set(select(x, starts, ends, axes, steps).counts);
}

void slice(Any x, Ints starts, Ints ends, Ints axes, Ints steps, AnyOut y) {
  const Selection chosen = select(x, starts, ends, axes, steps);
  const ol::Dims from = dense_strides(x, x.itemsize()), to = dense_strides(y, y.itemsize());
  CopyNest nest(x.itemsize());
  int64_t offset = 0;
  for (int i = 0; i < x.rank(); ++i) {
    offset += chosen.firsts[i] * from[i];
    nest.add({y.dim(i), to[i], chosen.steps[i] * from[i]});
  }
  copy_strided(y.data(), x.data() + offset, nest);
}

// Copies between a tensor and its parts along an axis. Seen as matrices of bytes, the parts stand
// side by side; move(part, part_offset, whole_offset, rows, width) copies some rows of one.
template <class Whole, class Parts, class Move>
void for_each_part(Whole whole, Parts parts, int axis, Move move) {
  const int64_t rows = dims_product(whole, 0, axis), bytes = bytes_after(whole, axis);
  const int64_t row_bytes = whole.dim(axis) * bytes;
  const auto copy = [&](int64_t row, int64_t count, int64_t first_part, int64_t last_part) {
    for (int64_t i = 0, offset = 0; i < last_part; ++i) {
      const int64_t width = parts[i].dim(axis) * bytes;
      if (i >= first_part && width)
        move(parts[i], row * width, row * row_bytes + offset, count, width);
      offset += width;
    }
  };
  const int64_t enough = 8 * ol::num_threads();
  if (rows >= enough) {
    // Each block of the whole stays in the cache while all the parts visit it.
    const int64_t block = 8 + kCopyChunkBytes / row_bytes;
    ol::parallel_for(rows, 1 + kCopyChunkBytes / row_bytes, [&](int64_t begin, int64_t end) {
      for (; begin < end; begin += block)
        copy(begin, clamped(end - begin, 0, block), 0, parts.size());
    });
  } else if (parts.size() >= enough) {
    ol::parallel_for(parts.size(), 1 + kCopyChunkBytes * parts.size() / (rows * row_bytes),
                     [&](int64_t begin, int64_t end) { copy(0, rows, begin, end); });
  } else {
    copy(0, rows, 0, parts.size());
  }
}

void copy_rows(Byte* to, const Byte* from, CopyLoop rows, int64_t width) {
  CopyNest nest(1);
  nest.add(rows);
  nest.add({width, 1, 1});
  copy_strided(to, from, nest);
}

template <class Part>
ol::Dims joined_dims(const char* name, ol::List<Part> xs, int64_t axis) {
  const int at = axis_index(axis, xs[0].rank());
  ol::Dims dims = xs[0];
  for (int64_t i = 1; i < xs.size(); ++i) {
    bool fits = xs[i].rank() == dims.rank();
    for (int d = 0; fits && d < dims.rank(); ++d) fits = d == at || xs[i].dim(d) == dims[d];
    OL_CHECK(fits, name, "[", i, "] has shape ", ol::Shape(xs[i]), ", expected ", ol::Shape(xs[0]),
             " from ", name, "[0] on every axis but ", at);
    OL_CHECK(!__builtin_add_overflow(dims[at], xs[i].dim(at), &dims[at]), "y is too large");
  }
  return dims;
}

void concat_shape(ol::List<ol::Shape> xs, int64_t axis, ol::OutShape y) {
  y.set(joined_dims("xs", xs, axis));
}

void concat(ol::List<Any> xs, int64_t axis, AnyOut y) {
  const int at = axis_index(axis, y.rank());
  const int64_t row_bytes = y.dim(at) * bytes_after(y, at);
  for_each_part(y, xs, at, [&](Any x, int64_t from, int64_t to, int64_t rows, int64_t width) {
    copy_rows(y.data() + to, x.data() + from, {rows, row_bytes, width}, width);
  });
}

void split_shape(ol::Shape x, Ints sizes, int64_t axis, ol::Optional<int64_t> parts,
                 ol::OutShapes ys) {
  OL_CHECK(bool(sizes) != bool(parts), "expected either sizes or parts");
  const int64_t n = x.dim(axis), count = parts ? *parts : sizes.size();
  OL_CHECK(count >= 1 && count <= kMaxParts, "there are ", count, " parts, expected 1 to ",
           kMaxParts);
  ol::Dims dims = x;
  int64_t left = n;
  for (int64_t i = 0; i < count; ++i) {
    dims[axis] = parts ? clamped(n / count + (n % count != 0), 0, left) : sizes[i];
    OL_CHECK(dims[axis] >= 0, "sizes has ", dims[axis], ", expected no negative size");
    OL_CHECK(i + 1 < count ? dims[axis] <= left : dims[axis] == left, "sizes must add up to ", n,
             ", the size of axis ", axis, " of x ", x);
    left -= dims[axis];
    ys.push_back(dims);
  }
}

void split(Any x, Ints, int64_t axis, ol::Optional<int64_t>, ol::List<AnyOut> ys) {
  const int at = axis_index(axis, x.rank());
  const int64_t row_bytes = x.dim(at) * bytes_after(x, at);
  for_each_part(x, ys, at, [&](AnyOut y, int64_t to, int64_t from, int64_t rows, int64_t width) {
    copy_rows(y.data() + to, x.data() + from, {rows, width, row_bytes}, width);
  });
}

void pad_shape(ol::Shape x, Ints pads, ol::Str mode, ol::Shape, Ints axes, ol::OutShape y) {
  y.set(padding_of(x, pads, mode, axes).dims);
}

// The middle comes from x. Then the borders are filled from the last axis to the first, each from
// the part of y that is done, so that corners come out as in numpy.
void pad(Any x, Ints pads, ol::Str mode, Any value, Ints axes, AnyOut y) {
  const Padding padding = padding_of(x, pads, mode, axes);
  const int64_t itemsize = x.itemsize();
  const ol::Dims from = dense_strides(x, itemsize), to = dense_strides(y, itemsize);
  CopyNest middle(itemsize);
  int64_t source = 0, corner = 0;
  for (int i = 0; i < x.rank(); ++i) {
    middle.add({padding.kept[i], to[i], from[i]});
    source += padding.cropped[i] * from[i], corner += padding.before[i] * to[i];
  }
  if (!middle.empty()) copy_strided(y.data() + corner, x.data() + source, middle);

  static constexpr Byte kZero[sizeof(SixteenBytes)] = {};
  const bool is_constant = mode == "constant", wraps = mode == "wrap";
  for (int axis = x.rank() - 1; axis >= 0; --axis) {
    corner -= padding.before[axis] * to[axis];
    // Fills `count` indices of the axis from `first` on, with those at `origin + i * step`.
    const auto fill = [&](int64_t first, int64_t count, int64_t origin, int64_t step) {
      CopyNest nest(itemsize);
      for (int i = 0; i < axis; ++i) nest.add({padding.kept[i], to[i], is_constant ? 0 : to[i]});
      nest.add({count, to[axis], step * to[axis]});
      nest.add({to[axis] / itemsize, itemsize, is_constant ? 0 : itemsize});
      if (nest.empty()) return;
      const Byte* const constant = value ? value.data() : kZero;
      copy_strided(y.data() + corner + first * to[axis],
                   is_constant ? constant : y.data() + corner + origin * to[axis], nest);
    };
    const int64_t n = padding.kept[axis], length = y.dim(axis);
    const int64_t step = is_constant || mode == "edge" || n == 1 ? 0 : wraps ? 1 : -1;
    // A border that is longer than x goes in pieces, each made from what the last one left.
    const int64_t piece = step == 0 ? length : wraps ? n : n - 1;
    for (int64_t done = padding.before[axis]; done > 0;) {
      const int64_t count = clamped(done, 0, piece), first = done - count;
      fill(first, count, step > 0 ? first + n : step < 0 ? done + count : done, step);
      done = first;
    }
    for (int64_t done = padding.before[axis] + n; done < length; done += piece) {
      fill(done, clamped(length - done, 0, piece), step > 0 ? done - n : done - 1 + step, step);
    }
  }
}

// Dim `axis` of a result of that rank, where shapes are aligned at their ends.
int64_t aligned_dim(const ol::Dims& dims, int axis, int rank) {
  return axis < rank - dims.rank() ? 1 : dims[axis - rank];
}

// Each dim of y is a whole number of copies of that of x.
void repeat_to_fill(Any x, AnyOut y) {
  const ol::Dims dims = x, to = dense_strides(y, y.itemsize());
  CopyNest nest(x.itemsize());
  int64_t from = x.size() * x.itemsize();
  for (int axis = 0; axis < y.rank(); ++axis) {
    const int64_t n = aligned_dim(dims, axis, y.rank());
    from /= n;
    nest.add({y.dim(axis) / n, n * to[axis], 0});
    nest.add({n, to[axis], from});
  }
  copy_strided(y.data(), x.data(), nest);
}

void tile_shape(ol::Shape x, Ints reps, ol::OutShape y) {
  const ol::Dims counts = values_of(reps);
  const int rank = counts.rank() > x.rank() ? counts.rank() : x.rank();
  ol::Dims dims;
  for (int axis = 0; axis < rank; ++axis) {
    int64_t dim = aligned_dim(counts, axis, rank);
    OL_CHECK(dim >= 0, "reps is ", counts, ", expected no negative count");
    OL_CHECK(!__builtin_mul_overflow(dim, aligned_dim(x, axis, rank), &dim), "y is too large");
    dims.push_back(dim);
  }
  y.set(dims);
}

void tile(Any x, Ints, AnyOut y) { repeat_to_fill(x, y); }

void broadcast_to_shape(ol::Shape x, Ints shape, bool multidirectional, ol::OutShape y) {
  const ol::Dims wanted = values_of(shape);
  const int rank = wanted.rank() > x.rank() ? wanted.rank() : x.rank();
  ol::Dims dims;
  for (int axis = 0; axis < rank; ++axis) {
    const int64_t has = aligned_dim(x, axis, rank), wants = aligned_dim(wanted, axis, rank);
    const bool fits = has == wants || has == 1 || (multidirectional && wants == 1);
    OL_CHECK(fits && wants >= 0 && (multidirectional || rank == wanted.rank()), "x has shape ", x,
             ", which does not broadcast to ", wanted);
    dims.push_back(has == 1 ? wants : has);
  }
  y.set(dims);
}

void broadcast_to(Any x, Ints, bool, AnyOut y) { repeat_to_fill(x, y); }

}  // namespace

// Selects elements along `axis`, like `np.take`. In the result, the dims of `indices` replace that
// axis. A negative index counts from the end, and an index out of range is an error. ONNX: Gather.
OL_OP(gather, "(x: T[?], indices: I[?], axis: int = 0) -> (y: T[?])", gather<int64_t>,
      gather<int32_t>);
OL_SHAPE(gather, gather_shape);

// A copy of `x[start:end:step]` along each of `axes`, which default to the first `k` axes. Negative
// bounds count from the end, and all bounds are clamped to the axis. One case differs from numpy:
// with a negative step, a start before the beginning of the axis selects the first element.
// ONNX: Slice.
OL_OP(slice,
      "(x: T[?], starts: host i64[k], ends: host i64[k], axes: host i64[k] | None = None,"
      " steps: host i64[k] | None = None) -> (y: T[?]) along(x, axes)",
      slice);
OL_SHAPE(slice, slice_shape);

// Joins tensors along `axis`. Their other dims must be equal. ONNX: Concat.
OL_OP(concat, "(xs: list[T[?]], axis: int = 0) -> (y: T[?]) along(xs, axis) where len(xs) >= 1",
      concat);
OL_SHAPE(concat, concat_shape);

// Splits an axis of size `n` into at most 65,536 pieces. Give either their `sizes`, which must add
// up to `n`, or their number as `parts`. With `parts`, each piece has the size `ceil(n / parts)`,
// and the last ones get what is left. ONNX: Split.
OL_OP(split,
      "(x: T[?], sizes: host i64[k] | None = None, axis: int = 0, parts: int | None = None)"
      " -> (ys: list[T[?]]) along(x, axis)",
      split);
OL_SHAPE(split, split_shape);

// Adds borders, with the modes of `np.pad`. `pads` lists the width before each of `axes`, then the
// width after each. `axes` defaults to all axes. A negative width crops, and cropping happens
// before padding. The mode `'constant'` fills with `value`, which defaults to 0. ONNX: Pad.
OL_OP(pad,
      "(x: T[?], pads: host i64[p], mode: str = 'constant', value: T[] | None = None,"
      " axes: host i64[k] | None = None) -> (y: T[?]) along(x, axes)"
      " where mode in ('constant', 'reflect', 'edge', 'wrap')",
      pad);
OL_SHAPE(pad, pad_shape);

// Repeats the whole of `x`, `reps[i]` times along each axis. As in `np.tile`, `reps` is matched
// with the axes from the end. ONNX: Tile.
OL_OP(tile, "(x: T[?], reps: host i64[r]) -> (y: T[?])", tile);
OL_SHAPE(tile, tile_shape);

// A contiguous copy of `x`, broadcast to `shape`. With `multidirectional`, `shape` is broadcast
// too: where it has a 1, the result keeps the size of `x`. ONNX: Expand.
OL_OP(broadcast_to, "(x: T[?], shape: host i64[r], multidirectional: bool = False) -> (y: T[?])",
      broadcast_to);
OL_SHAPE(broadcast_to, broadcast_to_shape);

#ifndef OL_INFERENCE_ONLY
#include "gradients/movement.h"
#endif
