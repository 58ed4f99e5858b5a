// The part of a tensor that a slice takes, and the borders that a pad adds.
#pragma once

#include <oarlock/op.h>

#include "../axes.h"

namespace builtin {

// The bytes of one index along an axis.
template <class Tensor>
int64_t bytes_after(Tensor x, int axis) {
  return dims_product(x, axis + 1, x.rank()) * x.itemsize();
}

inline int64_t checked_index(int64_t index, int64_t n, int64_t axis) {
  OL_CHECK(index >= -n && index < n, "index ", index, " is out of range for axis ", axis,
           ", which has size ", n);
  return index < 0 ? index + n : index;
}

// For each axis of x, the first index taken, how many, and the step between them.
struct Selection {
  ol::Dims firsts, counts, steps;
};

inline Selection select(ol::Shape x, ol::In<int64_t> starts, ol::In<int64_t> ends,
                        ol::In<int64_t> axes, ol::In<int64_t> steps) {
  Selection chosen{{}, x, {}};
  for (int i = 0; i < x.rank(); ++i) chosen.firsts.push_back(0), chosen.steps.push_back(1);
  const ol::Dims named =
      distinct_axes(axes ? values_of(axes) : first_axes(starts.size()), x.rank());
  for (int i = 0; i < named.rank(); ++i) {
    const int64_t axis = named[i], n = x.dim(axis);
    OL_CHECK(!steps || steps[i] != 0, "steps is ", values_of(steps), ", expected no 0");
    if (n == 0) continue;
    const int64_t step = steps ? clamped(steps[i], -n, n) : 1, backward = step < 0;
    const int64_t first = clamped(starts[i] < 0 ? starts[i] + n : starts[i], 0, n - backward);
    const int64_t end = clamped(ends[i] < 0 ? ends[i] + n : ends[i], -backward, n - backward);
    const int64_t distance = backward ? first - end : end - first;
    chosen.firsts[axis] = first;
    chosen.counts[axis] = distance > 0 ? (distance - 1) / (backward ? -step : step) + 1 : 0;
    chosen.steps[axis] = step;
  }
  return chosen;
}

enum class Border { kConstant, kReflect, kEdge, kWrap };

// Which of n elements a border that is not constant repeats at place i, counted from the first.
HOST_DEVICE inline int64_t repeated_at(Border border, int64_t i, int64_t n) {
  if (border == Border::kEdge || n == 1) return i < 0 ? 0 : n - 1;
  const int64_t period = border == Border::kWrap ? n : 2 * n - 2;
  const int64_t phase = (i % period + period) % period;
  return phase < n ? phase : period - phase;
}

// Along each axis of y: a border, the `kept` elements of x that follow `cropped`, and a border.
struct Padding {
  Border border;
  ol::Dims dims, before, kept, cropped;
};

inline Padding padding_of(ol::Shape x, ol::In<int64_t> pads, ol::Str mode, ol::In<int64_t> axes) {
  const ol::Dims named = distinct_axes(axes ? values_of(axes) : first_axes(x.rank()), x.rank());
  OL_CHECK(pads.size() == 2 * named.rank(), "pads has ", pads.size(), " values, expected ",
           2 * named.rank(), ": a begin for each axis, then an end for each");
  const Border border = mode == "constant"  ? Border::kConstant
                        : mode == "reflect" ? Border::kReflect
                        : mode == "edge"    ? Border::kEdge
                                            : Border::kWrap;
  Padding padding{border, x, {}, x, {}};
  for (int i = 0; i < x.rank(); ++i) padding.before.push_back(0), padding.cropped.push_back(0);
  for (int i = 0; i < named.rank(); ++i) {
    const int64_t axis = named[i], n = x.dim(axis), begin = pads[i], end = pads[named.rank() + i];
    int64_t& length = padding.dims[axis];
    const bool overflows =
        __builtin_add_overflow(n, begin, &length) || __builtin_add_overflow(length, end, &length);
    OL_CHECK(!overflows && length >= 0, "pads of ", begin, " and ", end, " leave axis ", axis,
             " of x ", x, " no possible size");
    padding.cropped[axis] = -clamped(begin, -n, 0);
    padding.kept[axis] = clamped(n - padding.cropped[axis] + clamped(end, -n, 0), 0, n);
    padding.before[axis] = clamped(begin, 0, length);
    OL_CHECK(padding.kept[axis] > 0 || length == 0 || mode == "constant", "mode '", mode,
             "' has nothing to repeat on axis ", axis, " of x ", x);
  }
  return padding;
}

}  // namespace builtin
