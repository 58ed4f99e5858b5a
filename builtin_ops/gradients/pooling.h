// The gradients of the pooling family. They follow `Spans` and `Patch` in pooling.cc.
#pragma once

#include "unbroadcast.h"

namespace {

// Calls body(patch, at, lanes) for each vector of channels of each output, which starts at `at` in
// y. Windows overlap, so a thread takes whole images, and zeroes their part of grad_x first.
template <class T, class Body>
void spread_patches(const Spans& spans, ol::In<T> grad_y, ol::Out<T> grad_x, Body body) {
  const int64_t images = grad_x.dim(0), channels = grad_x.dim(-1);
  const int64_t size = grad_x.size() / images, pixels = grad_y.rows() / images;
  ol::parallel_for(images, 1 + kChunkElements / size, [&](int64_t image, int64_t end) {
    const auto each_vector = [&](Patch patch, int64_t pixel) {
      const int64_t first = patch.offset;
      ol::for_lanes<T>(channels, [&](int64_t c, auto lanes) {
        patch.offset = first + c;
        body(patch, pixel * channels + c, lanes);
      });
    };
    for (; image < end; ++image) {
      set_to_zero(&grad_x[image * size], size);
      if (pixels) walk_patches(spans, channels, image * pixels, (image + 1) * pixels, each_vector);
    }
  });
}

// The first maximum of a window gets its gradient, as `argmax_pool` finds it.
template <class T>
void max_pool_grad(ol::In<T> x, ol::In<T> grad_y, Ints kernel, Ints strides, Ints pads,
                   Ints dilations, ol::Str auto_pad, bool ceil_mode, ol::Str convention,
                   ol::Out<T> grad_x) {
  using V = ol::Vec<T>;
  const Window window =
      pooling_window(x, kernel, {strides, pads, dilations, auto_pad}, ceil_mode, convention);
  check_shape("grad_y", grad_y, window.output_dims(x.dim(0), x.dim(-1)));
  const T* const values = x.data();
  T* const to = grad_x.data();
  spread_patches(
      Spans(window, Sliding()), grad_y, grad_x, [=](const Patch& patch, int64_t pixel, auto lanes) {
        V top = kLowest<T>, owed = V::load(&grad_y[pixel], lanes);
        for_taps(patch, [&](int64_t at) { top = max(top, V::load(values + at, lanes)); });
        for_taps(patch, [&](int64_t at) {
          const V v = V::load(values + at, lanes);
          const auto wins = (v == top) | (v != v);
          (V::load(to + at, lanes) + select(wins, owed, T(0))).store(to + at, lanes);
          owed = select(wins, T(0), owed);
        });
      });
}

template <class T>
void spread_evenly(const Window& window, const Spans& spans, ol::In<T> grad_y, ol::Out<T> grad_x) {
  using V = ol::Vec<T>;
  check_shape("grad_y", grad_y, window.output_dims(grad_x.dim(0), grad_x.dim(-1)));
  T* const to = grad_x.data();
  spread_patches(spans, grad_y, grad_x, [=](const Patch& patch, int64_t pixel, auto lanes) {
    const V share = V::load(&grad_y[pixel], lanes) / T(patch.divisor);
    for_taps(patch, [&](int64_t at) { (V::load(to + at, lanes) + share).store(to + at, lanes); });
  });
}

template <class T>
void average_pool_grad(ol::In<T> grad_y, Ints kernel, Ints strides, Ints pads, Ints dilations,
                       ol::Str auto_pad, bool ceil_mode, bool count_include_pad, ol::Str convention,
                       ol::Out<T> grad_x) {
  const Window window =
      pooling_window(grad_x, kernel, {strides, pads, dilations, auto_pad}, ceil_mode, convention);
  spread_evenly(
      window, Spans(window, Sliding{/*averages=*/true, count_include_pad, convention == "paddle"}),
      grad_y, grad_x);
}

template <class T>
void adaptive_average_pool_grad(ol::In<T> grad_y, Ints sizes, ol::Out<T> grad_x) {
  const Window window = adaptive_window(grad_x, sizes);
  spread_evenly(window, Spans(window, Adaptive()), grad_y, grad_x);
}

}  // namespace

OL_GRAD(
    max_pool,
    "(x, grad_y, kernel, strides, pads, dilations, auto_pad, ceil_mode, convention) -> (grad_x)",
    FLOATS(max_pool_grad));
OL_GRAD(average_pool,
        "(grad_y, kernel, strides, pads, dilations, auto_pad, ceil_mode, count_include_pad,"
        " convention) -> (grad_x)",
        FLOATS(average_pool_grad));
OL_GRAD(adaptive_average_pool, "(grad_y, sizes) -> (grad_x)", FLOATS(adaptive_average_pool_grad));
