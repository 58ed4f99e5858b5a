// A convolution's input as a matrix: a row for each output pixel, with its taps' channels side by
// side. The gradients are products with it, and with its transpose.
#pragma once

#include "../detail/window.h"
#include "products.h"

namespace builtin {

class Unfolding {
 public:
  // Of `channels` among the `x_channels` of each pixel.
  Unfolding(const Window& window, int64_t x_channels, int64_t channels)
      : window_(window), x_channels_(x_channels), channels_(channels) {}

  int64_t pixels_in_image() const { return window_.pixels_out(); }
  int64_t image_size() const { return window_.pixels_in() * x_channels_; }
  int64_t width() const { return window_.taps() * channels_; }

  // Whether x is this matrix as it stands.
  bool is_identity() const { return window_.is_pointwise() && channels_ == x_channels_; }

  // Calls visit(pixel, column, offset, count) for each run of `count` elements of a row that lie
  // together in x, from `offset` on, in the order of the matrix. Padding is left out.
  template <class Visit>
  void for_runs(Range pixels, const Visit visit) const {
    const WindowAxis across = axis(2);
    const int64_t channels = channels_, x_channels = x_channels_;
    const bool joins = channels == x_channels && across.dilation == 1;
    const ol::Scratch<Line> lines(axis(0).kernel * axis(1).kernel);
    for (int64_t pixel = pixels.begin; pixel < pixels.end;) {
      const Line* const lines_end = list_lines(pixel / across.out, lines.data());
      for (int64_t w = pixel % across.out; w < across.out && pixel < pixels.end; ++w, ++pixel) {
        const auto taps = across.taps(w);
        const int64_t together = joins ? taps.end - taps.begin : 1;
        for (const Line* line = lines.data(); line != lines_end; ++line) {
          for (int64_t k = taps.begin; k < taps.end; k += together) {
            visit(pixel, line->column + k * channels,
                  line->offset + (across.origin(w) + k * across.dilation) * x_channels,
                  together * channels);
          }
        }
      }
    }
  }

  // Fills the rows of these pixels. `rows` has room for a vector more, and x ends at `x_end`.
  template <class T>
  void unfold(const T* x, const T* x_end, Range pixels, T* rows) const {
    using V = ol::Vec<T>;
    const int64_t n = width();
    bool pads = false;
    for (const WindowAxis& a : window_.axes) pads |= a.pad_begin || a.pad_end;
    if (pads) set_to_zero(rows, pixels.size() * n);
    // A run's last vector ends in zeros, on padding or where a later run will write.
    for_runs(pixels, [=](int64_t pixel, int64_t column, int64_t offset, int64_t count) {
      const T* from = x + offset;
      T* to = rows + (pixel - pixels.begin) * n + column;
      for (; count > V::size; count -= V::size, from += V::size, to += V::size) {
        V::load(from).store(to);
      }
      const V last = x_end - from >= V::size ? V::load(from) : V::load(from, count);
      select(V::Mask::first(count), last, T(0)).store(to);
    });
  }

  // The transpose of that: adds the rows to where they came from.
  template <class T>
  void fold(const T* rows, Range pixels, T* x) const {
    const int64_t n = width();
    for_runs(pixels, [=](int64_t pixel, int64_t column, int64_t offset, int64_t count) {
      add_to(x + offset, rows + (pixel - pixels.begin) * n + column, count);
    });
  }

 private:
  // Where a line of x starts, and the first column of the taps that lie on it.
  struct Line {
    int64_t offset, column;
  };

  // Lists those that a line of the output reads, and gives the list's end.
  Line* list_lines(int64_t output_line, Line* lines) const {
    const WindowAxis &depth = axis(0), &height = axis(1), &across = axis(2);
    const int64_t sheet = output_line / height.out, image = sheet / depth.out;
    const int64_t d = sheet % depth.out, h = output_line % height.out;
    const auto deep = depth.taps(d), high = height.taps(h);
    for (int64_t i = deep.begin; i < deep.end; ++i) {
      const int64_t z = image * depth.in + depth.origin(d) + i * depth.dilation;
      for (int64_t j = high.begin; j < high.end; ++j) {
        const int64_t y = z * height.in + height.origin(h) + j * height.dilation;
        *lines++ = {y * across.in * x_channels_,
                    (i * height.kernel + j) * across.kernel * channels_};
      }
    }
    return lines;
  }

  const WindowAxis& axis(int i) const { return window_.axes[i]; }

  Window window_;
  int64_t x_channels_, channels_;
};

}  // namespace builtin
