// The geometry of convolutions, plain and transposed, as passes of a window over the input.
#pragma once

#include "../window.h"
#include "strips.h"

namespace builtin::convolution {

inline int64_t taps_of(ol::Shape weight) { return count_of(batch_of(weight)); }

// The window's taps over the whole of a dense output and weight.
inline Pass whole_pass(const Window& window, ol::Shape x, int64_t y_channels) {
  Pass pass{window, x.dim(0), x.dim(-1), 0, y_channels, {}, 0, {}};
  int64_t taps = 1;
  for (int i = kMaxSpatialRank - 1; i >= 0; --i) {
    pass.y_steps[i] = pass.y_image, pass.y_image *= window.axes[i].out;
    pass.tap_steps[i] = taps, taps *= window.axes[i].kernel;
  }
  return pass;
}

// Under a pointwise window, all pixels make one long line.
inline Pass forward_pass(const Window& window, ol::Shape x, int64_t y_channels) {
  Pass pass = whole_pass(window, x, y_channels);
  if (!window.is_pointwise()) return pass;
  const int64_t pixels = pass.pixels();
  pass.images = 1;
  pass.axes[0] = pass.axes[1] = {};
  pass.axes[2] = {pixels, pixels};
  return pass;
}

// Input i adds to the outputs i * stride - pad_begin + k * dilation. A size that `output_shape` or
// `auto_pad` asks for is reached by padding; one beyond the inputs' reach adds outputs at the end.
inline Window transposed_window(ol::Shape x, ol::Shape weight, const WindowAttributes& given,
                                ol::List<int64_t> output_padding,
                                ol::Optional<ol::List<int64_t>> output_shape) {
  Window window = read_window(x, kernel_shape(x, weight), given);
  for (int i = 0; i < window.rank; ++i) {
    WindowAxis& axis = window.spatial(i);
    window_value("the shape of x", axis.in, 0);
    const int64_t whole = (axis.in - 1) * axis.stride + axis.extent() +
                          per_axis("output_padding", output_padding, window.rank, i, 0);
    if (!output_shape && given.auto_pad == "none") {
      axis.out = whole - axis.pad_begin - axis.pad_end;
      OL_CHECK(axis.out >= 0, "dim ", 1 + i, " of the result is ", whole,
               " before its pads are taken off, which are ", axis.pad_begin, " and ", axis.pad_end);
      continue;
    }
    OL_CHECK(axis.pad_begin + axis.pad_end == 0,
             "pads and output_shape are both given, expected one of them");
    axis.out = output_shape ? per_axis("output_shape", *output_shape, window.rank, i, 0)
                            : axis.in * axis.stride;
    const int64_t total = most(whole - axis.out, 0);
    axis.pad_begin = (total + (given.auto_pad != "same_upper")) / 2;
  }
  return window;
}

// Narrows an axis of a transposed convolution to the outputs phase, phase + stride, ... The taps
// that reach those are evenly spaced. Last first, they are a plain convolution with stride 1.
inline Pass narrowed_to_phase(Pass pass, int i, int64_t phase) {
  const WindowAxis axis = pass.axes[i];
  int64_t divisor = axis.stride;
  for (int64_t rest = axis.dilation; rest;) {
    const int64_t next = divisor % rest;
    divisor = rest, rest = next;
  }
  const int64_t period = axis.stride / divisor;
  const auto distance = [&](int64_t k) { return k * axis.dilation - phase - axis.pad_begin; };
  int64_t last = axis.kernel - 1;
  while (last >= 0 && distance(last) % axis.stride) --last;

  WindowAxis& narrow = pass.axes[i];
  narrow.out = ceil_div(axis.out - phase, axis.stride);
  narrow.kernel = last < 0 ? 0 : last / period + 1;
  narrow.stride = 1;
  narrow.dilation = axis.dilation / divisor;
  narrow.pad_begin = distance(last) / axis.stride;
  pass.y_first += phase * pass.y_steps[i];
  pass.y_steps[i] *= least(axis.stride, axis.out);
  pass.tap_first += last * pass.tap_steps[i];
  pass.tap_steps[i] *= -least(period, axis.kernel);
  return pass;
}

template <class F>
void for_phases(const Pass& pass, F function, int axis = 0) {
  if (axis == kMaxSpatialRank) return function(pass);
  const int64_t phases = least(pass.axes[axis].stride, pass.axes[axis].out);
  for (int64_t phase = 0; phase < phases; ++phase) {
    for_phases(narrowed_to_phase(pass, axis, phase), function, axis + 1);
  }
}

}  // namespace builtin::convolution
