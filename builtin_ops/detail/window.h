// The window that pooling and convolution slide over the spatial axes of x[n, ..., c]. Both declare
//
//   strides: list[int] = [1], pads: list[int] = [0], dilations: list[int] = [1],
//   auto_pad: str = 'none'
//
// A list has a value for each spatial axis, or one for all. `pads` may also have two for each, in
// ONNX's order: every begin, then every end. `auto_pad` 'same_upper' or 'same_lower' pads so that
// out = ceil(in / stride), with the odd one at the end or at the beginning.
#pragma once

#include "dims.h"

namespace builtin {

inline constexpr int kMaxSpatialRank = 3;

// Kernel sizes, strides, pads and dilations stay below this, so that no product of two overflows.
inline constexpr int64_t kWindowLimit = int64_t{1} << 30;

// Output o reads the inputs origin(o) + k * dilation for k in 0..kernel. Those outside 0..in are
// padding. The defaults are an axis that does nothing.
struct WindowAxis {
  int64_t in = 1, out = 1, kernel = 1, stride = 1, dilation = 1, pad_begin = 0, pad_end = 0;

  HOST_DEVICE int64_t extent() const { return (kernel - 1) * dilation + 1; }
  HOST_DEVICE int64_t origin(int64_t o) const { return o * stride - pad_begin; }

  // The k whose inputs are in low..high. It may be empty, but never has end < begin.
  HOST_DEVICE Range taps_within(int64_t o, int64_t low, int64_t high) const {
    const auto below = [&](int64_t bound) {
      const int64_t distance = bound - origin(o);
      if (distance <= 0) return int64_t{0};
      if (distance >= extent()) return kernel;
      return dilation == 1 ? distance : (distance + dilation - 1) / dilation;
    };
    return {below(low), below(high)};
  }
  // The k that read no padding.
  Range taps(int64_t o) const { return taps_within(o, 0, in); }
};

// Depth, height and width. With fewer spatial axes the leading ones do nothing, so that one loop
// nest serves 1-D to 3-D.
struct Window {
  int rank = 0;
  WindowAxis axes[kMaxSpatialRank];

  // The i-th spatial axis of the tensor.
  WindowAxis& spatial(int i) { return axes[kMaxSpatialRank - rank + i]; }
  const WindowAxis& spatial(int i) const { return axes[kMaxSpatialRank - rank + i]; }

  int64_t taps() const { return axes[0].kernel * axes[1].kernel * axes[2].kernel; }
  // Of one image.
  int64_t pixels_in() const { return axes[0].in * axes[1].in * axes[2].in; }
  int64_t pixels_out() const { return axes[0].out * axes[1].out * axes[2].out; }

  // Whether every output reads the input at its own place alone.
  bool is_pointwise() const {
    for (const WindowAxis& axis : axes) {
      if (axis.kernel > 1 || axis.stride > 1 || axis.in != axis.out) return false;
    }
    return true;
  }

  ol::Dims output_dims(int64_t batch, int64_t channels) const {
    ol::Dims dims({batch});
    for (int i = 0; i < rank; ++i) dims.push_back(spatial(i).out);
    dims.push_back(channels);
    return dims;
  }
};

struct WindowAttributes {
  ol::List<int64_t> strides, pads, dilations;
  ol::Str auto_pad;
};

inline int spatial_rank(ol::Shape x) {
  OL_CHECK(x.rank() >= 3 && x.rank() <= 2 + kMaxSpatialRank, "x has shape ", x,
           ", expected a batch, 1 to 3 spatial dims, and channels");
  return x.rank() - 2;
}

inline int64_t window_value(const char* name, int64_t value, int64_t least) {
  OL_CHECK(value >= least && value < kWindowLimit, name, " has ", value, ", expected ", least,
           " to ", kWindowLimit - 1);
  return value;
}

// The value for spatial axis i of a list that has one for each of `rank` axes, or one for all.
inline int64_t per_axis(const char* name, ol::List<int64_t> list, int rank, int i, int64_t least) {
  OL_CHECK(list.size() == 1 || list.size() == rank, name, " has ", list.size(),
           " values, expected 1, or one for each of the ", rank, " spatial dims");
  return window_value(name, list[list.size() == 1 ? 0 : i], least);
}

// Checks the attributes and fills in everything but `out` and the pads of `auto_pad`, which a
// transposed convolution works out in its own way. `kernel` has one size, or one for each axis.
inline Window read_window(ol::Shape x, ol::List<int64_t> kernel, const WindowAttributes& given) {
  Window window;
  const int rank = window.rank = spatial_rank(x);
  const int64_t pads = given.pads.size();
  OL_CHECK(pads == 1 || pads == rank || pads == 2 * rank, "pads has ", pads,
           " values, expected 1, or one or two for each of the ", rank, " spatial dims");
  const bool automatic = given.auto_pad != "none";
  OL_CHECK(!automatic || given.auto_pad == "same_upper" || given.auto_pad == "same_lower",
           "auto_pad is '", given.auto_pad, "', expected 'none', 'same_upper' or 'same_lower'");
  for (int i = 0; i < rank; ++i) {
    WindowAxis& axis = window.spatial(i);
    axis.in = x.dim(1 + i);
    axis.kernel = per_axis("the kernel's shape", kernel, rank, i, 1);
    axis.stride = per_axis("strides", given.strides, rank, i, 1);
    axis.dilation = per_axis("dilations", given.dilations, rank, i, 1);
    axis.pad_begin = window_value("pads", given.pads[i % pads], 0);
    axis.pad_end = window_value("pads", given.pads[(rank + i) % pads], 0);
    OL_CHECK(!automatic || axis.pad_begin + axis.pad_end == 0,
             "pads and auto_pad are both given, expected one of them");
  }
  return window;
}

// The window of a pooling or a convolution. `ceil_mode` keeps a last window that overhangs the
// padding, unless it would start beyond the input.
inline Window sliding_window(ol::Shape x, ol::List<int64_t> kernel, const WindowAttributes& given,
                             bool ceil_mode = false) {
  Window window = read_window(x, kernel, given);
  for (int i = 0; i < window.rank; ++i) {
    WindowAxis& axis = window.spatial(i);
    if (given.auto_pad != "none") {
      axis.out = (axis.in + axis.stride - 1) / axis.stride;
      const int64_t total = most((axis.out - 1) * axis.stride + axis.extent() - axis.in, 0);
      axis.pad_begin = (total + (given.auto_pad == "same_lower")) / 2;
      axis.pad_end = total - axis.pad_begin;
      continue;
    }
    const int64_t padded = axis.in + axis.pad_begin + axis.pad_end;
    const int64_t room = padded - axis.extent() + (ceil_mode ? axis.stride - 1 : 0);
    OL_CHECK(room >= 0, "the window spans ", axis.extent(), ", but dim ", 1 + i, " of x ", x,
             " is only ", padded, " with its padding");
    axis.out = room / axis.stride + 1;
    if (ceil_mode && axis.origin(axis.out - 1) >= axis.in) --axis.out;
  }
  return window;
}

// The spatial dims of weight[..., i, o].
inline ol::List<int64_t> kernel_shape(ol::Shape x, ol::Shape weight) {
  OL_CHECK(weight.rank() == spatial_rank(x) + 2, "weight has shape ", weight,
           ", expected as many dims as x, which has shape ", x);
  return {weight.dims(), weight.dims() + weight.rank() - 2};
}

inline Window convolution_window(ol::Shape x, ol::Shape weight, const WindowAttributes& given) {
  return sliding_window(x, kernel_shape(x, weight), given);
}

// The dims of a convolution's result, which a residual must have too.
inline ol::Dims result_dims(const Window& window, ol::Shape x, int64_t channels,
                            ol::Shape residual) {
  const ol::Dims dims = window.output_dims(x.dim(0), channels);
  check_residual(residual, dims);
  return dims;
}

}  // namespace builtin
