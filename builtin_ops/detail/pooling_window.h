// The windows of the pooling ops, by each `convention`, and what each output reads of them.
#pragma once

#include "window.h"

namespace builtin {

// Paddle takes the count of windows from one formula, after `auto_pad` has chosen the pads. Its
// division rounds towards zero, so a window that overhangs by less than a stride still counts.
inline Window paddle_window(ol::Shape x, ol::List<int64_t> kernel, const WindowAttributes& given,
                            bool ceil_mode) {
  Window window =
      given.auto_pad == "none" ? read_window(x, kernel, given) : sliding_window(x, kernel, given);
  for (int i = 0; i < window.rank; ++i) {
    WindowAxis& axis = window.spatial(i);
    OL_CHECK(axis.dilation == 1, "dilations has ", axis.dilation, ", expected 1 for 'paddle'");
    const int64_t padded = axis.in + axis.pad_begin + axis.pad_end;
    axis.out = (padded - axis.kernel + (ceil_mode ? axis.stride - 1 : 0)) / axis.stride + 1;
    OL_CHECK(axis.out >= 0, "the window spans ", axis.kernel, ", but dim ", 1 + i, " of x ", x,
             " is only ", padded, " with its padding");
  }
  return window;
}

// ONNX Runtime chooses the pads of `auto_pad` as if there were no dilation, and lets them go below
// zero. It then counts the windows as for any other pads, rounding towards zero.
inline Window onnxruntime_window(ol::Shape x, ol::List<int64_t> kernel,
                                 const WindowAttributes& given, bool ceil_mode) {
  Window window = sliding_window(x, kernel, given, ceil_mode);
  for (int i = 0; i < window.rank && given.auto_pad != "none"; ++i) {
    WindowAxis& axis = window.spatial(i);
    const int64_t total = (axis.out - 1) * axis.stride + axis.kernel - axis.in;
    axis.pad_begin = (total + (given.auto_pad == "same_lower")) / 2;
    axis.pad_end = total - axis.pad_begin;
    const int64_t room = axis.in + total - axis.extent() + (ceil_mode ? axis.stride - 1 : 0);
    axis.out = room / axis.stride + 1;
    OL_CHECK(axis.out >= 0, "the window spans ", axis.extent(), ", but dim ", 1 + i, " of x ", x,
             " is only ", axis.in + total, " with its padding");
  }
  return window;
}

// A copy in every kernel and shape function would add some 3 KB each to an export.
[[gnu::noinline]] inline Window pooling_window(ol::Shape x, ol::List<int64_t> kernel,
                                               const WindowAttributes& given, bool ceil_mode,
                                               ol::Str convention) {
  if (convention == "onnxruntime") return onnxruntime_window(x, kernel, given, ceil_mode);
  return convention == "paddle" ? paddle_window(x, kernel, given, ceil_mode)
                                : sliding_window(x, kernel, given, ceil_mode);
}

inline Window adaptive_window(ol::Shape x, ol::List<int64_t> sizes) {
  Window window;
  window.rank = spatial_rank(x);
  for (int i = 0; i < window.rank; ++i) {
    WindowAxis& axis = window.spatial(i);
    axis.in = x.dim(1 + i);
    axis.out = per_axis("sizes", sizes, window.rank, i, 1);
    OL_CHECK(axis.in > 0, "x has shape ", x, ", expected no empty spatial dim");
    OL_CHECK(axis.in < INT64_MAX / 2 / axis.out, "x ", x, " and sizes are too large together");
  }
  return window;
}

// What one output reads along one axis, and what an average divides by for it.
struct Span {
  int64_t first, count, divisor;
};

// The Span of output o of a sliding window. The defaults are for a maximum.
struct Sliding {
  bool averages = false, count_include_pad = false, is_paddle = false;

  HOST_DEVICE Span operator()(const WindowAxis& axis, int64_t o) const {
    // An average reads nothing that a negative pad cuts off the end. A maximum does.
    const Range inside = axis.taps_within(o, 0, axis.in + (averages ? least(axis.pad_end, 0) : 0));
    const int64_t start = axis.origin(o), count = inside.size();
    Span span{count ? start + inside.begin * axis.dilation : 0, count, count};
    if (is_paddle) {
      // From a window's start to its end, after each is cut at its own edge. It is negative for a
      // window that lies beyond the other edge.
      const int64_t border = count_include_pad ? axis.pad_begin : 0;
      span.divisor = least(start + axis.kernel, axis.in + border) - most(start, -border);
    } else if (count_include_pad) {
      span.divisor = axis.taps_within(o, -axis.pad_begin, axis.in + axis.pad_end).size();
    }
    return span;
  }
};

struct Adaptive {
  HOST_DEVICE Span operator()(const WindowAxis& axis, int64_t o) const {
    const int64_t first = o * axis.in / axis.out;
    const int64_t count = ceil_div((o + 1) * axis.in, axis.out) - first;
    return {first, count, count};
  }
};

}  // namespace builtin
