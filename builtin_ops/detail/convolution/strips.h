// Presents the windows of a channels-last input to the micro-kernel as the rows of a matrix, with
// no copy: a row is an output pixel, and each tap of its window is a pointer into the input.
#pragma once

#include "../gemm/gemm.h"
#include "../window.h"

namespace builtin::convolution {

using gemm::kMaxTileRows;

// A window that slides over x, with where its outputs lie in y and its taps in the weight. A
// convolution is one pass. A transposed one has a pass for each position within its stride.
struct Pass : Window {
  int64_t images, x_channels;
  int64_t y_first, y_image, y_steps[kMaxSpatialRank];  // in elements
  int64_t tap_first, tap_steps[kMaxSpatialRank];

  int64_t pixels() const { return images * pixels_out(); }
  int64_t y_offset(int64_t pixel) const {
    int64_t offset = y_first;
    for (int i = kMaxSpatialRank - 1; i >= 0; pixel /= axes[i--].out) {
      offset += pixel % axes[i].out * y_steps[i];
    }
    return offset + pixel * y_image;
  }
};

// The strips of a pass, for one thread. A tap is `depth` terms of the sum.
template <class T>
class Strips {
 public:
  // `zeros` is a pixel of padding, and `most_terms` bounds what `select` is given.
  Strips(const Pass& pass, const T* x, const T* zeros, int64_t depth, int64_t most_terms)
      : pass_(pass),
        x_(x),
        zeros_(zeros),
        depth_(depth),
        capacity_(least(pass.taps(), most_terms / most(depth, 1) + 2)),
        taps_(2 * capacity_),
        segments_(capacity_) {}

  // Narrows the strips to some of the pass's taps() * depth terms. `joins` allows a segment to span
  // several taps.
  void select(Range terms, bool joins) {
    const auto& [d, h, w] = pass_.axes;
    Tap* const runs = taps_.data() + capacity_;
    tap_count_ = run_count_ = 0;
    for (int64_t term = terms.begin; term < terms.end;) {
      const int64_t index = term / depth_, channel = term % depth_;
      const int64_t i = index / w.kernel / h.kernel, j = index / w.kernel % h.kernel;
      const int64_t l = index % w.kernel;
      const int64_t* steps = pass_.tap_steps;
      Tap& tap = taps_[tap_count_++];
      tap = {{i * d.dilation, j * h.dilation, l * w.dilation},
             0,
             (pass_.tap_first + i * steps[0] + j * steps[1] + l * steps[2]) * depth_ + channel,
             least(depth_ - channel, terms.end - term)};
      tap.x_offset = x_offset(0, tap.reach) + channel;
      term += tap.depth;
      Tap* const last = run_count_ ? &runs[run_count_ - 1] : nullptr;
      if (last && joins && last->x_offset + last->depth == tap.x_offset &&
          last->k + last->depth == tap.k) {
        last->depth += tap.depth;
      } else {
        runs[run_count_++] = tap;
      }
    }
  }

  // Calls function(strip) for these output pixels, `height` at a time. A strip is repeated along
  // its line, up to `most_repeats` times.
  template <class F>
  void for_each(Range pixels, int height, int64_t most_repeats, F function) {
    int64_t rest = pixels.begin;
    for (int axis = kMaxSpatialRank - 1; axis >= 0; --axis) {
      at_[axis] = rest % pass_.axes[axis].out;
      rest /= pass_.axes[axis].out;
    }
    image_ = rest;
    enter_line();
    gemm::Strip<T> strip;
    strip.segments = segments_.data();
    for (int64_t first = pixels.begin; first < pixels.end; first += strip.rows * strip.repeats) {
      strip.take(pixels.end - first, height, most_repeats);
      if (!take_inner_pixels(strip)) take_any_pixels(strip);
      function(strip);
    }
  }

 private:
  // Offsets into x are unsigned, so that those of padding, which are never used, may wrap.
  struct Tap {
    int64_t reach[kMaxSpatialRank];
    uint64_t x_offset;
    int64_t k, depth;
  };

  uint64_t x_offset(int64_t image, const int64_t* position) const {
    uint64_t pixel = image;
    for (int i = 0; i < kMaxSpatialRank; ++i) pixel = pixel * pass_.axes[i].in + position[i];
    return pixel * pass_.x_channels;
  }

  void enter_line() {
    const auto& [d, h, w] = pass_.axes;
    const int64_t origin[] = {d.origin(at_[0]), h.origin(at_[1]), w.origin(0)};
    line_x_ = x_offset(image_, origin);
    line_y_ = pass_.y_first + image_ * pass_.y_image + at_[0] * pass_.y_steps[0] +
              at_[1] * pass_.y_steps[1];
    line_is_inner_ = origin[0] >= 0 && origin[0] + d.extent() <= d.in && origin[1] >= 0 &&
                     origin[1] + h.extent() <= h.in;
  }

  void advance(int64_t pixels) {
    if ((at_[2] += pixels) < pass_.axes[2].out) return;
    at_[2] = 0;
    if (++at_[1] == pass_.axes[1].out) {
      at_[1] = 0;
      if (++at_[0] == pass_.axes[0].out) at_[0] = 0, ++image_;
    }
    enter_line();
  }

  // For windows that miss the padding. Taps that are neighbours in x and in the weight make one
  // segment, which matters where there are few channels.
  void take_runs(gemm::Strip<T>& strip, const uint64_t (&windows)[kMaxTileRows]) const {
    strip.segment_count = run_count_;
    for (int64_t i = 0; i < run_count_; ++i) {
      const Tap run = taps_[capacity_ + i];
      gemm::Segment<T>& segment = strip.segments[i];
      for (int r = 0; r < kMaxTileRows; ++r) segment.a[r] = x_ + (windows[r] + run.x_offset);
      segment.k = run.k, segment.depth = run.depth;
    }
  }

  bool is_inner(int64_t pixel) const {
    const WindowAxis& w = pass_.axes[2];
    return line_is_inner_ && w.origin(pixel) >= 0 && w.origin(pixel) + w.extent() <= w.in;
  }

  // The usual case: such pixels, all in one line.
  bool take_inner_pixels(gemm::Strip<T>& strip) {
    const WindowAxis& w = pass_.axes[2];
    const int64_t first = at_[2], last = first + strip.rows - 1;
    if (last >= w.out || !is_inner(first) || !is_inner(last)) return false;
    if (strip.repeats > 1) {
      const int64_t inner_end = least(w.out, (w.in + w.pad_begin - w.extent()) / w.stride + 1);
      strip.repeats = least(strip.repeats, (inner_end - first) / strip.rows);
    }
    strip.a_advance = strip.repeats > 1 ? strip.rows * w.stride * pass_.x_channels : 0;
    strip.y_advance = strip.rows * pass_.y_steps[2];
    uint64_t windows[kMaxTileRows];
    for (int r = 0; r < kMaxTileRows; ++r) {
      const int64_t pixel = least(first + r, last);
      windows[r] = line_x_ + pixel * w.stride * pass_.x_channels;
      strip.offsets[r] = line_y_ + pixel * pass_.y_steps[2];
    }
    take_runs(strip, windows);
    advance(strip.rows * strip.repeats);
    return true;
  }

  // A tap points at zeros where it meets padding, and is left out if it does for every pixel.
  void take_any_pixels(gemm::Strip<T>& strip) {
    const auto [d, h, w] = pass_.axes;
    const int rows = strip.rows;
    strip.repeats = 1;
    uint64_t origins[kMaxTileRows][kMaxSpatialRank], windows[kMaxTileRows];
    bool all_inner = true;
    for (int r = 0; r < rows; ++r, advance(1)) {
      all_inner &= is_inner(at_[2]);
      origins[r][0] = d.origin(at_[0]), origins[r][1] = h.origin(at_[1]);
      origins[r][2] = w.origin(at_[2]);
      windows[r] = line_x_ + uint64_t(at_[2] * w.stride) * pass_.x_channels;
      strip.offsets[r] = line_y_ + at_[2] * pass_.y_steps[2];
    }
    for (int r = rows; r < kMaxTileRows; ++r) {
      strip.offsets[r] = strip.offsets[rows - 1], windows[r] = windows[rows - 1];
    }
    if (all_inner) return take_runs(strip, windows);
    gemm::Segment<T>* segment = strip.segments;
    for (int64_t i = 0; i < tap_count_; ++i) {
      const Tap tap = taps_[i];
      bool any_inside = false;
      const T* pointer = zeros_;
      BUILTIN_UNROLL for (int r = 0; r < kMaxTileRows; ++r) {
        if (r < rows) {
          const bool inside = (origins[r][0] + tap.reach[0] < uint64_t(d.in)) &
                              (origins[r][1] + tap.reach[1] < uint64_t(h.in)) &
                              (origins[r][2] + tap.reach[2] < uint64_t(w.in));
          pointer = inside ? x_ + (windows[r] + tap.x_offset) : zeros_;
          any_inside |= inside;
        }
        segment->a[r] = pointer;
      }
      segment->k = tap.k, segment->depth = tap.depth;
      segment += any_inside;
    }
    strip.segment_count = segment - strip.segments;
  }

  const Pass& pass_;
  const T *x_, *zeros_;
  int64_t depth_, capacity_;
  ol::Scratch<Tap> taps_;  // one by one, and then joined into runs
  ol::Scratch<gemm::Segment<T>> segments_;
  int64_t tap_count_ = 0, run_count_ = 0;

  // The next pixel, and what it shares with the others of its line.
  int64_t image_ = 0, at_[kMaxSpatialRank] = {};
  uint64_t line_x_ = 0;
  int64_t line_y_ = 0;
  bool line_is_inner_ = false;
};

}  // namespace builtin::convolution
