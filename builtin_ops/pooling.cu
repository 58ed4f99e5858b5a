// Pooling on CUDA, for float32. A thread takes one output, and its neighbours the next channels.
#include "detail/cuda/arithmetic.h"
#include "detail/cuda/grid.h"
#include "detail/cuda/window.h"
#include "detail/pooling_window.h"

namespace builtin::cuda {

using Ints = ol::List<int64_t>;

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
  pool<How>(x, window, Sliding{std::is_same_v<How, Sum>, (flags || ...), convention == "paddle"},
            y);
}
CUDA_FORM(max_pool, sliding_pool<Max>);
CUDA_FORM(average_pool, sliding_pool<Sum, bool>);

template <class How>
void adaptive_pool(ol::In<float> x, Ints sizes, ol::Out<float> y) {
  pool<How>(x, adaptive_window(x, sizes), Adaptive(), y);
}
CUDA_FORM(adaptive_average_pool, adaptive_pool<Sum>);
CUDA_FORM(adaptive_max_pool, adaptive_pool<Max>);

}  // namespace builtin::cuda
