// The pixels of a window's output, in kernels.
#pragma once

#include <oarlock/cuda.h>

#include "../window.h"

namespace builtin::cuda {

// An image of the batch, and a place along each of a Window's axes.
struct Pixel {
  int64_t image, at[kMaxSpatialRank];
};

__device__ inline Pixel output_pixel(const Window& window, int64_t index) {
  Pixel pixel;
#pragma unroll
  for (int i = kMaxSpatialRank - 1; i >= 0; --i) {
    pixel.at[i] = index % window.axes[i].out;
    index /= window.axes[i].out;
  }
  pixel.image = index;
  return pixel;
}

// Where the window of an output pixel starts in the input, perhaps in the padding.
__device__ inline Pixel window_corner(const Window& window, int64_t index) {
  Pixel pixel = output_pixel(window, index);
#pragma unroll
  for (int i = 0; i < kMaxSpatialRank; ++i) pixel.at[i] = window.axes[i].origin(pixel.at[i]);
  return pixel;
}

// The flat index of the input pixel under a tap, or -1 for padding.
__device__ inline int64_t tap_pixel(const Window& window, const Pixel& corner,
                                    const int (&tap)[kMaxSpatialRank]) {
  int64_t index = corner.image;
#pragma unroll
  for (int i = 0; i < kMaxSpatialRank; ++i) {
    const int64_t at = corner.at[i] + tap[i] * window.axes[i].dilation;
    if (at < 0 || at >= window.axes[i].in) return -1;
    index = index * window.axes[i].in + at;
  }
  return index;
}

}  // namespace builtin::cuda
