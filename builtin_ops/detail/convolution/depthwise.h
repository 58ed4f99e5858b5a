// Depthwise convolutions. Each channel has a filter of its own, so vectors run along the channels,
// of x and of the weight as it is stored.
#pragma once

#include "direct.h"

namespace builtin::convolution {

inline constexpr int kDepthwiseRows = 6;

// Any window. A short strip stores its last row more than once, which does no harm.
template <class T>
[[gnu::noinline]] void depthwise_strip(const gemm::Strip<T>& strip, const T* weight,
                                       int64_t channels, const gemm::Store<T>& store) {
  using V = ol::Vec<T>;
  ol::for_lanes<T>(channels, [&](int64_t first, auto lanes) {
    V sums[kDepthwiseRows][1];
    for (int64_t s = 0; s < strip.segment_count; ++s) {
      const gemm::Segment<T>& tap = strip.segments[s];
      const V factor = V::load(weight + tap.k * channels + first, lanes);
      BUILTIN_UNROLL for (int r = 0; r < kDepthwiseRows; ++r) {
        sums[r][0] = fma(V::load(tap.a[r] + first, lanes), factor, sums[r][0]);
      }
    }
    gemm::store_tile(sums, strip, store, first, lanes);
  });
  store.finish(strip, channels);
}

// The usual windows slide: a tile is this many neighbours in a line, and each vector of x that is
// loaded serves all whose windows hold it.
inline constexpr int kSlidePixels = 8, kMostSlideRows = 9, kMostSlideSpan = 2 * kSlidePixels + 3;

// The part of one line of x that a tile reads, and the first tap of the filter's row that meets it.
struct SlideRow {
  const float* pixels[kMostSlideSpan];
  const float* taps;
};

// Tiles that follow one another in a line.
struct Slide {
  SlideRow rows[kMostSlideRows];
  int row_count;
  const SlideRow* first_fresh_row;  // the rows from here on are not in the cache yet
  bool fetches_y;
  int64_t offsets[kSlidePixels];
  int64_t channels, tap_step, repeats, x_advance, y_advance;
};

template <int Taps, int Stride>
void slide_tiles(const Slide& slide, const gemm::Store<float>& whole) {
  using V = ol::Vec<float>;
  constexpr int kSpan = (kSlidePixels - 1) * Stride + Taps;
  static_assert(kSpan <= kMostSlideSpan);
  const SlideRow* const end = slide.rows + slide.row_count;
  for (int64_t repeat = 0; repeat < slide.repeats; ++repeat) {
    const gemm::Store<float> store = whole.at(0, repeat * slide.y_advance);
    const int64_t shift = repeat * slide.x_advance;
    for_overlapping_lanes<float>(slide.channels, [&](int64_t c) __attribute__((always_inline)) {
      // The next tile's part of a line is one run of memory, of which each vector takes its part.
      constexpr int kLines = kSlidePixels * sizeof(V) / 64;
      if (slide.fetches_y)
        prefetch_lines<kLines>(store.y + slide.offsets[0],
                               (slide.y_advance + c * kSlidePixels) * sizeof(float));
      const int64_t ahead = (shift + slide.channels + c * kSlidePixels * Stride) * sizeof(float);
      V sums[kSlidePixels];
      for (const SlideRow* row = slide.rows; row != end; ++row) {
        if (row >= slide.first_fresh_row)
          prefetch_lines<kLines * Stride>(row->pixels[kSpan - 1], ahead);
        V taps[Taps];
        BUILTIN_UNROLL for (int k = 0; k < Taps; ++k) {
          taps[k] = V::load(row->taps + k * slide.tap_step + c);
        }
        _Pragma("GCC unroll 32") for (int j = 0; j < kSpan; ++j) {
          const V x = V::load(row->pixels[j] + (shift + c));
          BUILTIN_UNROLL for (int k = 0; k < Taps; ++k) {
            if (j < k || (j - k) % Stride || (j - k) / Stride >= kSlidePixels) continue;
            sums[(j - k) / Stride] = fma(x, taps[k], sums[(j - k) / Stride]);
          }
        }
      }
      put_pixels(store, sums, slide.offsets, c, ol::AllLanes<V::size>());
    });
  }
}

using SlideKernel = void (*)(const Slide&, const gemm::Store<float>&);

// Null if no kernel slides this window.
inline SlideKernel slide_kernel(const Pass& pass) {
  constexpr struct {
    int taps, stride;
    SlideKernel kernel;
  } kKernels[] = {{3, 1, slide_tiles<3, 1>},
                  {3, 2, slide_tiles<3, 2>},
                  {5, 1, slide_tiles<5, 1>},
                  {5, 2, slide_tiles<5, 2>},
                  {7, 1, slide_tiles<7, 1>}};
  const auto& [d, h, w] = pass.axes;
  const bool fits = pass.x_channels >= ol::Vec<float>::size && w.dilation == 1 &&
                    d.kernel * h.kernel <= kMostSlideRows;
  for (const auto& entry : kKernels) {
    if (fits && entry.taps == w.kernel && entry.stride == w.stride) return entry.kernel;
  }
  return nullptr;
}

// Whether an image of this many elements is unlikely to be in the L2 cache.
inline bool is_large(int64_t elements) { return elements > 1024 * gemm::kBlockKib; }

// Some pixels of one line of the output. Lines are counted through all the images, and
// x_line(index) says where one of x lies. Its pixels have `channels` of their `pass.x_channels`.
// `operands.x` is null if those lines are in the cache.
template <class LineOf>
void slide_line(SlideKernel kernel, const Pass& pass, const Operands<float>& operands,
                int64_t channels, int64_t line, Range pixels, LineOf x_line) {
  const auto& [d, h, w] = pass.axes;
  const int64_t sheet = line / h.out, down = line % h.out;
  const int64_t image = sheet / d.out, deep = sheet % d.out;
  Slide slide;
  slide.channels = channels, slide.tap_step = pass.tap_steps[2] * operands.y_channels;
  slide.x_advance = kSlidePixels * w.stride * pass.x_channels;
  slide.y_advance = kSlidePixels * pass.y_steps[2];
  slide.row_count = 0;
  const float* x_lines[kMostSlideRows];
  const auto sheets = d.taps(deep), rows = h.taps(down);
  for (int64_t i = sheets.begin; i < sheets.end; ++i) {
    const int64_t x_sheet = image * d.in + d.origin(deep) + i * d.dilation;
    for (int64_t j = rows.begin; j < rows.end; ++j, ++slide.row_count) {
      const int64_t tap = pass.tap_first + i * pass.tap_steps[0] + j * pass.tap_steps[1];
      x_lines[slide.row_count] = x_line(x_sheet * h.in + h.origin(down) + j * h.dilation);
      slide.rows[slide.row_count].taps = operands.weight + tap * operands.y_channels;
    }
  }
  const bool fetches_x = operands.x && is_large(h.in * w.in * channels);
  slide.first_fresh_row = slide.rows + most(slide.row_count - fetches_x * h.stride, 0);
  slide.fetches_y = channels == pass.y_steps[2] && is_large(h.in * w.in * channels);
  const int64_t y_line =
      pass.y_first + image * pass.y_image + deep * pass.y_steps[0] + down * pass.y_steps[1];
  const int64_t span = (kSlidePixels - 1) * w.stride + w.kernel;
  for (int64_t first = pixels.begin; first < pixels.end; first += slide.repeats * kSlidePixels) {
    const int64_t origin = w.origin(first), room = w.in - origin - span, left = pixels.end - first;
    const int64_t inside = origin < 0 || room < 0 ? 0 : room / (kSlidePixels * w.stride) + 1;
    slide.repeats = most(least(inside, left / kSlidePixels), 1);
    for (int r = 0; r < slide.row_count; ++r) {
      for (int64_t j = 0; j < span; ++j) {
        const bool is_inside = uint64_t(origin + j) < uint64_t(w.in);
        slide.rows[r].pixels[j] =
            is_inside ? x_lines[r] + (origin + j) * pass.x_channels : operands.zeros;
      }
    }
    for (int i = 0; i < kSlidePixels; ++i) {
      slide.offsets[i] = y_line + (first + least(i, left - 1)) * pass.y_steps[2];
    }
    kernel(slide, operands.store);
  }
  operands.store.finish(y_line + pixels.begin * pass.y_steps[2], channels, pixels.size(),
                        pass.y_steps[2]);
}

inline void slide_lines(SlideKernel kernel, const Pass& pass, const Operands<float>& operands,
                        int threads) {
  constexpr int64_t kMostPixels = 512;  // so that a single long line is shared too
  const gemm::Split parts = gemm::Split{pass.axes[2].out, kSlidePixels, 1}.within(kMostPixels);
  const int64_t lines = pass.images * pass.axes[0].out * pass.axes[1].out;
  gemm::share(lines * parts.parts, threads, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      slide_line(
          kernel, pass, operands, pass.x_channels, i / parts.parts, parts[i % parts.parts],
          [&](int64_t line) { return operands.x + line * pass.axes[2].in * pass.x_channels; });
    }
  });
}

template <class T>
void depthwise(const Pass& pass, Operands<T> operands) {
  const int64_t pixels = pass.pixels(), channels = pass.x_channels;
  const double work = 2.0 * pixels * round_up(channels, ol::Vec<T>::size) * (pass.taps() + 2);
  const int threads = gemm::useful_threads<T>(work);
  if constexpr (sizeof(T) == 4) {
    const SlideKernel kernel = operands.pixel_by_pixel ? nullptr : slide_kernel(pass);
    if (kernel) return slide_lines(kernel, pass, operands, threads);
  }
  const gemm::Split blocks =
      gemm::Split{pass.taps(), 1, 1}.within(gemm::longest_block(pass.taps()));
  gemm::share(ceil_div(pixels, kDepthwiseRows), threads, [&](int64_t begin, int64_t end) {
    const Range own{begin * kDepthwiseRows, least(end * kDepthwiseRows, pixels)};
    const auto offset = [&](int64_t row) { return pass.y_offset(own.begin + row); };
    const gemm::Region<decltype(offset)> region{own.size(), channels, offset};
    Strips<T> strips(pass, operands.x, operands.zeros, 1, blocks.longest());
    sum_blocks(operands.store, region, blocks.parts, [&](int64_t block, const auto& store) {
      strips.select(blocks[block], /*joins=*/false);
      strips.for_each(own, operands.pixel_by_pixel ? 1 : kDepthwiseRows, /*most_repeats=*/1,
                      [&](const gemm::Strip<T>& strip) {
                        depthwise_strip(strip, operands.weight, channels, store);
                      });
    });
  });
}

}  // namespace builtin::convolution
