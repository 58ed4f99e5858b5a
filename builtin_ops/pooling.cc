// Pooling over the 1 to 3 spatial axes of a channels-last tensor `x[n, ..., c]`.
//
// - `kernel`, `strides`, `pads` and `dilations` have one value for each spatial axis, or a single
//   value for all. `pads` may also list the padding before each axis, then the padding after each.
// - `auto_pad` is `'none'`, `'same_upper'` or `'same_lower'`. The last two pad so that the output
//   has the size `ceil(size / stride)`.
// - `ceil_mode` keeps a last window that extends past the end, unless it would start beyond the
//   input.
// - `convention='paddle'` counts windows as Paddle does. There are
//   `(size + pads - kernel) / stride + 1` of them, wherever they start. The division rounds toward
//   zero, and `ceil_mode` adds `stride - 1` before it. Dilation is not supported.
// - `convention='onnxruntime'` computes the padding of `auto_pad` as ONNX Runtime does: it ignores
//   dilations, and may be negative. The windows are then counted by the same kind of division.
#include <oarlock/op.h>
#include <oarlock/vec.h>

#include "detail/numbers.h"
#include "detail/pooling_window.h"
#include "detail/reduction/long_sums.h"

namespace {

using namespace builtin;
using Ints = ol::List<int64_t>;

// Reading this many elements repays waking a thread.
constexpr int64_t kChunkElements = 32768;

// Sliding and adaptive windows both come down to a span for each output of each axis.
class Spans {
 public:
  template <class SpanOf>
  Spans(const Window& window, SpanOf span_of)
      : window_(window), spans_(axis(0).out + axis(1).out + axis(2).out) {
    Span* next = spans_.data();
    for (int i = 0; i < kMaxSpatialRank; ++i) {
      starts_[i] = next;
      for (int64_t o = 0; o < axis(i).out; ++o) *next++ = span_of(axis(i), o);
    }
  }

  const WindowAxis& axis(int i) const { return window_.axes[i]; }
  const Span* along(int i) const { return starts_[i]; }

 private:
  Window window_;
  ol::Scratch<Span> spans_;
  const Span* starts_[kMaxSpatialRank];
};

// One output's window: where in x it starts, and its counts and steps by depth, height and width.
struct Patch {
  int64_t offset, counts[kMaxSpatialRank], steps[kMaxSpatialRank];
  double divisor;
};

// Calls visit(patch, pixel) for these pixels of y.
template <class Visit>
void walk_patches(const Spans& spans, int64_t channels, int64_t pixel, int64_t end, Visit visit) {
  const WindowAxis &depth = spans.axis(0), &height = spans.axis(1), &width = spans.axis(2);
  const int64_t row = width.in * channels, plane = height.in * row;
  Patch patch{};
  for (int64_t i = kMaxSpatialRank - 1, stride = channels; i >= 0; stride *= spans.axis(i--).in) {
    // A dilation beyond the input is never stepped, and might overflow.
    const WindowAxis& axis = spans.axis(i);
    patch.steps[i] = axis.dilation < axis.in ? axis.dilation * stride : 0;
  }
  for (int64_t line = pixel / width.out, w = pixel % width.out; pixel < end; ++line, w = 0) {
    const int64_t sheet = line / height.out, image = sheet / depth.out;
    const Span d = spans.along(0)[sheet % depth.out], h = spans.along(1)[line % height.out];
    const int64_t origin = (image * depth.in + d.first) * plane + h.first * row;
    patch.counts[0] = d.count, patch.counts[1] = h.count;
    for (; w < width.out && pixel < end; ++w, ++pixel) {
      const Span across = spans.along(2)[w];
      patch.offset = origin + across.first * channels, patch.counts[2] = across.count;
      patch.divisor = double(d.divisor * h.divisor) * double(across.divisor);
      visit(patch, pixel);
    }
  }
}

template <class Visit>
[[gnu::always_inline]] inline void for_taps(const Patch& patch, Visit visit) {
  for (int64_t d = 0; d < patch.counts[0]; ++d) {
    for (int64_t h = 0; h < patch.counts[1]; ++h) {
      int64_t at = patch.offset + d * patch.steps[0] + h * patch.steps[1];
      for (int64_t w = 0; w < patch.counts[2]; ++w, at += patch.steps[2]) visit(at);
    }
  }
}

// Calls body(patch, pixel, first_channel, last_channel) to cover y. Channels are shared out too
// when there are few pixels, as in global pooling.
template <class Body>
void for_each_patch(ol::Shape x, const Spans& spans, ol::Shape y, Body body) {
  constexpr int64_t kGroup = 64;  // whole cache lines for every dtype
  const int64_t channels = x.dim(-1), pixels = y.rows();
  const auto walk = [&](int64_t begin, int64_t end, int64_t first, int64_t last) {
    walk_patches(spans, channels, begin, end,
                 [=](const Patch& patch, int64_t pixel) { body(patch, pixel, first, last); });
  };
  const int64_t groups = (channels + kGroup - 1) / kGroup, work = x.size() + 2 * y.size();
  if (pixels >= 4 * ol::num_threads() || pixels >= groups) {
    ol::parallel_for(pixels, 1 + kChunkElements / (work / pixels),
                     [&](int64_t begin, int64_t end) { walk(begin, end, 0, channels); });
  } else {
    ol::parallel_for(groups, 1 + kChunkElements / (work / groups), [&](int64_t begin, int64_t end) {
      walk(0, pixels, begin * kGroup, end == groups ? channels : end * kGroup);
    });
  }
}

template <class T>
struct Max {
  using V = ol::Vec<T>;
  static constexpr T kEmpty = kLowest<T>;
  static constexpr bool kRounds = false;
  static V combine(V a, V b) { return max(a, b); }
  static V finish(V top, const Patch&) { return top; }
};

template <class T>
struct Average {
  using V = ol::Vec<T>;
  static constexpr T kEmpty = 0;
  static constexpr bool kRounds = true;
  static V combine(V a, V b) { return a + b; }
  static V finish(V sum, const Patch& patch) { return sum / T(patch.divisor); }
};

// Pools kVectors vectors of channels. Each line is reduced by itself first, which keeps the
// rounding error of a large window to that of its sides.
template <class Rule, int kVectors, class T, class Lanes>
[[gnu::always_inline]] inline void pool_channels(const T* x, const Patch& patch, T* y,
                                                 Lanes lanes) {
  using V = ol::Vec<T>;
  V total[kVectors], line[kVectors];
#pragma GCC unroll 16
  for (int v = 0; v < kVectors; ++v) total[v] = Rule::kEmpty;
  for (int64_t d = 0; d < patch.counts[0] && patch.counts[2] > 0; ++d) {
    for (int64_t h = 0; h < patch.counts[1]; ++h) {
      const T* in = x + d * patch.steps[0] + h * patch.steps[1];
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) line[v] = V::load(in + v * V::size, lanes);
      for (int64_t w = 1; w < patch.counts[2]; ++w) {
        in += patch.steps[2];
#pragma GCC unroll 16
        for (int v = 0; v < kVectors; ++v) {
          line[v] = Rule::combine(line[v], V::load(in + v * V::size, lanes));
        }
      }
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) total[v] = Rule::combine(total[v], line[v]);
    }
  }
#pragma GCC unroll 16
  for (int v = 0; v < kVectors; ++v) Rule::finish(total[v], patch).store(y + v * V::size, lanes);
}

// Channels c..end of one output pixel.
template <class Rule, class T>
[[gnu::always_inline]] inline void pool_pixel(const T* x, const Patch patch, T* y, int64_t c,
                                              int64_t end) {
  constexpr int size = ol::Vec<T>::size;
  for (; c + 4 * size <= end; c += 4 * size) {
    pool_channels<Rule, 4>(x + c, patch, y + c, ol::AllLanes<size>{});
  }
  ol::for_lanes<T>(end - c, [&](int64_t i, auto lanes) {
    pool_channels<Rule, 1>(x + c + i, patch, y + c + i, lanes);
  });
}

// The most that one float sum takes: of a window's lines, or of the elements of a line.
constexpr int64_t kMostTerms = 1024;

// The average of a window so large that its sum needs double precision.
template <class T>
[[gnu::noinline]] void average_huge_window(const T* x, const Patch& patch, T* y, int64_t c,
                                           int64_t end) {
  const int64_t channels = end - c;
  const Totals totals(1, channels);
  const ol::Scratch<T> piece(channels);
  Patch part = patch;
  part.counts[0] = 1, part.divisor = 1;
  for (int64_t d = 0; d < patch.counts[0]; ++d) {
    for (int64_t h = 0; h < patch.counts[1]; h += kMostTerms) {
      part.counts[1] = least(patch.counts[1] - h, kMostTerms);
      for (int64_t w = 0; w < patch.counts[2]; w += kMostTerms) {
        part.counts[2] = least(patch.counts[2] - w, kMostTerms);
        const T* first = x + c + d * patch.steps[0] + h * patch.steps[1] + w * patch.steps[2];
        pool_pixel<Average<T>>(first, part, piece.data(), 0, channels);
        totals.add(0, piece.data());
      }
    }
  }
  totals.store(0, y + c, patch.divisor);
}

template <class Rule, class T>
void pool(ol::In<T> x, const Spans& spans, ol::Out<T> y) {
  const int64_t channels = x.dim(-1);
  for_each_patch(x, spans, y, [&](const Patch& patch, int64_t pixel, int64_t c, int64_t end) {
    const T* const in = x.data() + (x.size() ? patch.offset : 0);
    T* const out = y.data() + pixel * channels;
    if constexpr (Rule::kRounds) {
      if (patch.counts[0] * patch.counts[1] > kMostTerms || patch.counts[2] > kMostTerms) {
        return average_huge_window(in, patch, out, c, end);
      }
    }
    pool_pixel<Rule>(in, patch, out, c, end);
  });
}

// The pixels of a piece, which the L1 cache holds while its channels take their turns.
constexpr int64_t kPiecePixels = 32;

// Averages whole images in two steps, so that each thread reads one run of memory, once.
template <class T>
void average_large_images(ol::In<T> x, ol::Out<T> y) {
  const int64_t channels = x.dim(-1), pixels = x.rows() / x.dim(0);
  const int64_t pieces = (pixels + kPiecePixels - 1) / kPiecePixels;
  const ol::Scratch<T> sums(x.dim(0) * pieces * channels);
  const auto line = [=](int64_t count, double divisor) {
    return Patch{0, {1, 1, count}, {0, 0, channels}, divisor};
  };
  const int64_t grain = 1 + kChunkElements / (kPiecePixels * channels);
  ol::parallel_for(x.dim(0) * pieces, grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t first = i % pieces * kPiecePixels, left = pixels - first;
      pool_pixel<Average<T>>(x.data() + (i / pieces * pixels + first) * channels,
                             line(left < kPiecePixels ? left : kPiecePixels, 1),
                             &sums[i * channels], 0, channels);
    }
  });
  for (int64_t image = 0; image < x.dim(0); ++image) {
    average_huge_window(&sums[image * pieces * channels], line(pieces, double(pixels)),
                        &y[image * channels], 0, channels);
  }
}

// Flags are the op's further attributes, which leave its shape alone.
template <class... Flags>
void pool_shape(ol::Shape x, Ints kernel, Ints strides, Ints pads, Ints dilations, ol::Str auto_pad,
                bool ceil_mode, Flags..., ol::Str convention, ol::OutShape y) {
  const Window window =
      pooling_window(x, kernel, {strides, pads, dilations, auto_pad}, ceil_mode, convention);
  y.set(window.output_dims(x.dim(0), x.dim(-1)));
}

template <class T>
void max_pool(ol::In<T> x, Ints kernel, Ints strides, Ints pads, Ints dilations, ol::Str auto_pad,
              bool ceil_mode, ol::Str convention, ol::Out<T> y) {
  const Window window =
      pooling_window(x, kernel, {strides, pads, dilations, auto_pad}, ceil_mode, convention);
  pool<Max<T>>(x, Spans(window, Sliding()), y);
}

template <class T>
void average_pool(ol::In<T> x, Ints kernel, Ints strides, Ints pads, Ints dilations,
                  ol::Str auto_pad, bool ceil_mode, bool count_include_pad, ol::Str convention,
                  ol::Out<T> y) {
  const Window window =
      pooling_window(x, kernel, {strides, pads, dilations, auto_pad}, ceil_mode, convention);
  pool<Average<T>>(
      x, Spans(window, Sliding{/*averages=*/true, count_include_pad, convention == "paddle"}), y);
}

// The flat index in x of the first maximum or NaN, or -1 for an empty window.
template <class T>
int64_t find_max(const T* x, const Patch& patch, int64_t channel) {
  int64_t best = -1;
  for_taps(patch, [&](int64_t first) {
    const int64_t at = first + channel;
    if (best < 0 || (!(x[at] <= x[best]) && x[best] == x[best])) best = at;
  });
  return best;
}

// The flat index that an element of x would have in another layout.
int64_t reindex(int64_t at, const Window& window, int64_t channels, bool channels_first,
                bool column_major) {
  const int64_t depth = window.axes[0].in, height = window.axes[1].in, width = window.axes[2].in;
  const int64_t volume = window.pixels_in();
  const int64_t channel = at % channels, image = at / channels / volume;
  int64_t pixel = at / channels % volume;
  if (column_major) {
    pixel = (pixel % width * height + pixel / width % height) * depth + pixel / width / height;
  }
  return channels_first ? (image * channels + channel) * volume + pixel
                        : (image * volume + pixel) * channels + channel;
}

template <class T>
void argmax_pool(ol::In<T> x, Ints kernel, Ints strides, Ints pads, Ints dilations,
                 ol::Str auto_pad, bool ceil_mode, bool channels_first, bool column_major,
                 ol::Str convention, ol::Out<int64_t> y) {
  const Window window =
      pooling_window(x, kernel, {strides, pads, dilations, auto_pad}, ceil_mode, convention);
  const Spans spans(window, Sliding());
  const int64_t channels = x.dim(-1);
  for_each_patch(x, spans, y, [&](const Patch& patch, int64_t pixel, int64_t c, int64_t end) {
    for (; c < end; ++c) {
      const int64_t at = find_max(x.data(), patch, c);
      y[pixel * channels + c] = at < 0 || !(channels_first || column_major)
                                    ? at
                                    : reindex(at, window, channels, channels_first, column_major);
    }
  });
}

void adaptive_shape(ol::Shape x, Ints sizes, ol::OutShape y) {
  y.set(adaptive_window(x, sizes).output_dims(x.dim(0), x.dim(-1)));
}

template <template <class> class Rule, class T>
void adaptive_pool(ol::In<T> x, Ints sizes, ol::Out<T> y) {
  pool<Rule<T>>(x, Spans(adaptive_window(x, sizes), Adaptive()), y);
}

template <class T>
void adaptive_average_pool(ol::In<T> x, Ints sizes, ol::Out<T> y) {
  const bool is_global = y.rows() == y.dim(0);
  if (is_global && x.rows() >= 8 * kPiecePixels * x.dim(0)) return average_large_images(x, y);
  adaptive_pool<Average>(x, sizes, y);
}

}  // namespace

// The maximum of each window. Padding is ignored, so a window that has only padding gives `-inf`,
// or the dtype's lowest integer. ONNX: MaxPool.
OL_OP(max_pool,
      "(x: T[?], kernel: list[int], strides: list[int] = [1], pads: list[int] = [0],"
      " dilations: list[int] = [1], auto_pad: str = 'none', ceil_mode: bool = False,"
      " convention: str = 'onnx') -> (y: T[?]) channels_last"
      " where convention in ('onnx', 'onnxruntime', 'paddle')",
      max_pool<float>, max_pool<double>, max_pool<int8_t>, max_pool<uint8_t>);
OL_SHAPE(max_pool, pool_shape<>);

// The position of each maximum that `max_pool` finds, as a flat index into `x`. It is that of the
// window's first NaN, or else of its first maximum. A window that has only padding gives -1.
// `channels_first` computes the index as if the channels came before the spatial axes, and
// `column_major` as if the spatial axes were reversed. ONNX: the `Indices` of MaxPool, with
// `channels_first`.
OL_OP(argmax_pool,
      "(x: T[?], kernel: list[int], strides: list[int] = [1], pads: list[int] = [0],"
      " dilations: list[int] = [1], auto_pad: str = 'none', ceil_mode: bool = False,"
      " channels_first: bool = False, column_major: bool = False,"
      " convention: str = 'onnx') -> (y: i64[?])"
      " where convention in ('onnx', 'onnxruntime', 'paddle')",
      argmax_pool<float>, argmax_pool<double>, argmax_pool<int8_t>, argmax_pool<uint8_t>);
OL_SHAPE(argmax_pool, pool_shape<bool, bool>);

// The mean of each window. With `count_include_pad`, padding counts as zeros. The positions that
// `ceil_mode` adds beyond the padding never count. A window in which nothing counts gives NaN.
// ONNX: AveragePool.
//
// With `convention='paddle'`, the padding that counts after an axis is as wide as the padding
// before it. A window that is one step or more away from every position that counts gives 0.
OL_OP(average_pool,
      "(x: T[?], kernel: list[int], strides: list[int] = [1], pads: list[int] = [0],"
      " dilations: list[int] = [1], auto_pad: str = 'none', ceil_mode: bool = False,"
      " count_include_pad: bool = False, convention: str = 'onnx') -> (y: T[?]) channels_last"
      " where convention in ('onnx', 'onnxruntime', 'paddle')",
      average_pool<float>, average_pool<double>);
OL_SHAPE(average_pool, pool_shape<bool>);

// Average pooling to the given spatial `sizes`, as in Paddle and PyTorch. On an axis with `n`
// inputs and `m` outputs, output `o` is the mean of the inputs from `floor(o * n / m)` up to, but
// not including, `ceil((o + 1) * n / m)`. ONNX: GlobalAveragePool.
OL_OP(adaptive_average_pool, "(x: T[?], sizes: list[int] = [1]) -> (y: T[?]) channels_last",
      adaptive_average_pool<float>, adaptive_average_pool<double>);
OL_SHAPE(adaptive_average_pool, adaptive_shape);

// Max pooling to the given spatial `sizes`, with the windows of `adaptive_average_pool`.
OL_OP(adaptive_max_pool, "(x: T[?], sizes: list[int] = [1]) -> (y: T[?]) channels_last",
      adaptive_pool<Max, float>, adaptive_pool<Max, double>, adaptive_pool<Max, int8_t>,
      adaptive_pool<Max, uint8_t>);
OL_SHAPE(adaptive_max_pool, adaptive_shape);

#ifndef OL_INFERENCE_ONLY
#include "gradients/pooling.h"
#endif
