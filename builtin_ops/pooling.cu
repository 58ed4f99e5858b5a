// Pooling on CUDA, for float32. A thread takes one output, and its neighbours the next channels.
#include "detail/cuda/arithmetic.h"
#include "detail/cuda/grid.h"
#include "detail/cuda/window.h"
#include "detail/pooling_window.h"

namespace builtin::cuda {

using Ints = ol::List<int64_t>;

// What one output reads along one axis, and what an average divides by for it.
struct Span {
  int64_t first, count, divisor;
};

struct Sliding {
  bool count_include_pad, is_paddle, averages;

  __device__ Span operator()(const WindowAxis& axis, int64_t o) const {
    const int64_t origin = o * axis.stride - axis.pad_begin;
    const auto taps_below = [&](int64_t bound) {
      return bound <= origin ? 0 : least(ceil_div(bound - origin, axis.dilation), axis.kernel);
    };
    const int64_t end = axis.in + (averages && axis.pad_end < 0 ? axis.pad_end : 0);
    const int64_t skipped = taps_below(0), count = taps_below(end) - skipped;
    if (is_paddle) {  // See paddle_divisor in pooling.cc.
      const int64_t border = count_include_pad ? axis.pad_begin : 0;
      return {origin + skipped, count,
              least(origin + axis.kernel, axis.in + border) + least(-origin, border)};
    }
    return {origin + skipped * axis.dilation, count,
            count_include_pad ? taps_below(axis.in + axis.pad_end) : count};
  }
};

struct Adaptive {
  __device__ Span operator()(const WindowAxis& axis, int64_t o) const {
    const int64_t first = o * axis.in / axis.out;
    const int64_t count = ceil_div((o + 1) * axis.in, axis.out) - first;
    return {first, count, count};
  }
};

template <class How, class SpanOf>
struct Pool {
  const float* x;
  float* y;
  Window window;
  int64_t channels;
  SpanOf span_of;

  __device__ void operator()(int64_t i) const {
    const Pixel pixel = output_pixel(window, i / channels);
    const WindowAxis &depth = window.axes[0], &height = window.axes[1], &width = window.axes[2];
    const Span d = span_of(depth, pixel.at[0]), h = span_of(height, pixel.at[1]),
               w = span_of(width, pixel.at[2]);
    // A sum in double precision stays accurate over a window of any size.
    using Total = std::conditional_t<std::is_same_v<How, Sum>, double, float>;
    Total total = How::template identity<float>;
    for (int64_t a = 0; a < d.count; ++a) {
      const int64_t plane = pixel.image * depth.in + d.first + a * depth.dilation;
      for (int64_t b = 0; b < h.count; ++b) {
        const int64_t line =
            (plane * height.in + h.first + b * height.dilation) * width.in + w.first;
        for (int64_t c = 0; c < w.count; ++c) {
          total = How()(total, Total(x[(line + c * width.dilation) * channels + i % channels]));
        }
      }
    }
    if (std::is_same_v<How, Sum>) total /= Total(d.divisor * h.divisor) * Total(w.divisor);
    y[i] = float(total);
  }
};

template <class How, class SpanOf>
void pool(ol::In<float> x, const Window& window, SpanOf span_of, ol::Out<float> y) {
  launch_each(y.size(), Pool<How, SpanOf>{x.data(), y.data(), window, x.dim(-1), span_of});
}

// Flags is empty, or `count_include_pad`.
template <class How, class... Flags>
void sliding_pool(ol::In<float> x, Ints kernel, Ints strides, Ints pads, Ints dilations,
                  ol::Str auto_pad, bool ceil_mode, Flags... flags, ol::Str convention,
                  ol::Out<float> y) {
  const Window window =
      pooling_window(x, kernel, {strides, pads, dilations, auto_pad}, ceil_mode, convention);
  pool<How>(x, window, Sliding{(flags || ...), convention == "paddle", std::is_same_v<How, Sum>},
            y);
}
OL_CUDA(max_pool, sliding_pool<Max>);
BLOCK_KNOB(max_pool);
OL_CUDA(average_pool, sliding_pool<Sum, bool>);
BLOCK_KNOB(average_pool);

template <class How>
void adaptive_pool(ol::In<float> x, Ints, ol::Out<float> y) {
  Window window;
  window.rank = spatial_rank(x);
  for (int i = 0; i < window.rank; ++i) window.spatial(i) = {x.dim(1 + i), y.dim(1 + i)};
  pool<How>(x, window, Adaptive(), y);
}
OL_CUDA(adaptive_average_pool, adaptive_pool<Sum>);
BLOCK_KNOB(adaptive_average_pool);
OL_CUDA(adaptive_max_pool, adaptive_pool<Max>);
BLOCK_KNOB(adaptive_max_pool);

}  // namespace builtin::cuda
