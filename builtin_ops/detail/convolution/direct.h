// Direct convolution: computes a pass by the GEMM micro-kernel, with no transform.
#pragma once

#include "../gemm/gemm.h"
#include "strips.h"

namespace builtin::convolution {

template <class T>
struct Operands {
  const T *x, *zeros, *weight;
  int64_t groups, y_channels, weight_taps;
  gemm::Store<T> store;
  // Makes each pixel a strip of its own, in which no weight is multiplied by padding.
  bool pixel_by_pixel = false;
};

// Calls body(i) for whole vectors that cover n >= size elements. The last steps back to fit.
template <class T, class Body>
OL_VEC_INLINE void for_overlapping_lanes(int64_t n, Body body) {
  constexpr int kLanes = ol::Vec<T>::size;
  for (int64_t i = 0; i < n; i += kLanes) body(least(i, n - kLanes));
}

// Asks for `Lines` lines of the cache from this many bytes after p on, which may be past its array.
template <int Lines>
OL_VEC_INLINE void prefetch_lines(const void* p, int64_t bytes) {
  BUILTIN_UNROLL for (int i = 0; i < Lines; ++i) {
    __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(p) + uintptr_t(bytes) + 64 * i));
  }
}

// Stores a vector of each of some pixels, the last first. So one that lies beyond y needs no
// branch: it takes the offset of an earlier one, which then overwrites it.
template <class T, int Pixels, class Lanes>
OL_VEC_INLINE void put_pixels(const gemm::Store<T>& store, ol::Vec<T> (&sums)[Pixels],
                              const int64_t (&offsets)[Pixels], int64_t column, Lanes lanes) {
  store.put_each(
      [&](auto function) __attribute__((always_inline)) {
        BUILTIN_UNROLL for (int i = Pixels - 1; i >= 0; --i) function(sums[i], offsets[i], column);
      },
      lanes);
}

// Each group is a product of pixels by (taps x its input channels) by its output channels, whose b
// is in `weight` as `gemm::prepare` packed it.
template <class T>
void multiply(const gemm::Tile<T>& tile, const Pass& pass, const Operands<T>& operands) {
  const int64_t groups = operands.groups, inputs = pass.x_channels / groups;
  const int64_t outputs = operands.y_channels / groups, depth = operands.weight_taps * inputs;
  const int64_t group_size = gemm::packed_size<T>(depth, outputs);
  // As many groups as make a block go through a strip together, which is then made only once.
  const gemm::Split bundles =
      gemm::Split{groups, 1, 1}.within(gemm::block_elements<T>() / most(group_size, 1));
  const gemm::Plan plan =
      gemm::make_plan(tile, {bundles.parts, pass.pixels(), outputs, pass.taps() * inputs},
                      ol::knob("depth"), /*is_packed=*/true, bundles.longest());
  const int64_t each = plan.tasks_per_product();
  gemm::share(bundles.parts * each, plan.threads, [&](int64_t begin, int64_t end) {
    Strips<T> strips(pass, operands.x, operands.zeros, inputs, plan.terms.longest());
    for (int64_t task = begin; task < end; ++task) {
      const Range bundle = bundles[task / each];
      const Range pixels = plan.rows[task % each / plan.columns.parts];
      const Range columns = plan.columns[task % plan.columns.parts];
      if (!pixels.size()) continue;
      const auto offset = [&](int64_t row) {
        const int64_t group = bundle.begin + row % bundle.size();
        return pass.y_offset(pixels.begin + row / bundle.size()) + group * outputs + columns.begin;
      };
      const gemm::Region<decltype(offset)> region{pixels.size() * bundle.size(), columns.size(),
                                                  offset};
      sum_blocks(operands.store, region, plan.terms.parts, [&](int64_t block, const auto& store) {
        const Range terms = plan.terms[block];
        const T* const b = operands.weight + columns.begin * depth;
        gemm::Lookahead lookahead;
        if (groups == 1) lookahead = look_at_b(tile, plan, pixels.size(), columns, terms, b, depth);
        const auto multiply_groups = [&](gemm::Strip<T>& strip) {
          for (int64_t group = bundle.begin; group < bundle.end; ++group) {
            strip.a_first = group * inputs;
            multiply_strip(tile, strip, b + group * group_size, depth, columns.size(),
                           store.at(group * outputs + columns.begin), lookahead);
          }
          lookahead.pass_strips(strip.repeats);
        };
        strips.select(terms, /*joins=*/groups == 1);
        strips.for_each(pixels, operands.pixel_by_pixel ? 1 : tile.rows,
                        groups == 1 ? gemm::kMostRepeats : gemm::kMostRepeats / 4, multiply_groups);
      });
    }
  });
}

// A window that meets padding goes tap by tap, which is slow where a tap is a few terms, as in the
// first layer of a network. Unless lines are long, a padded copy of x then costs less.
inline bool suits_padded_copy(const Pass& pass) {
  const auto& [d, h, w] = pass.axes;
  const int64_t across = w.pad_begin + w.pad_end, down = h.pad_begin + h.pad_end;
  return pass.x_channels <= 4 && d.pad_begin + d.pad_end == 0 && w.kernel > 1 && w.out <= 128 &&
         across + down > 0 && across <= w.in && down <= h.in;
}

template <class T>
void multiply_padded(const gemm::Tile<T>& tile, const Pass& pass, const Operands<T>& operands) {
  const WindowAxis &h = pass.axes[1], &w = pass.axes[2];
  Pass padded = pass;
  for (WindowAxis& axis : padded.axes) {
    axis.in += axis.pad_begin + axis.pad_end;
    axis.pad_begin = axis.pad_end = 0;
  }
  const int64_t height = padded.axes[1].in, lines = pass.images * pass.axes[0].in * height;
  const int64_t length = w.in * pass.x_channels, stride = padded.axes[2].in * pass.x_channels;
  const ol::Scratch<T> copy(lines * stride);
  gemm::share(lines, gemm::useful_threads<T>(4.0 * copy.size()), [&](int64_t begin, int64_t end) {
    for (int64_t line = begin; line < end; ++line) {
      T* const to = copy.data() + line * stride;
      __builtin_memset(to, 0, stride * sizeof(T));
      const int64_t row = line % height - h.pad_begin;
      if (row < 0 || row >= h.in || length == 0) continue;
      __builtin_memcpy(to + w.pad_begin * pass.x_channels,
                       operands.x + (line / height * h.in + row) * length, length * sizeof(T));
    }
  });
  Operands<T> of_copy = operands;
  of_copy.x = copy.data();
  multiply(tile, padded, of_copy);
}

// Whether each input pixel of a transposed convolution has a patch of the output to itself.
inline bool has_disjoint_patches(const Window& window) {
  for (const WindowAxis& axis : window.axes) {
    const bool is_whole = axis.pad_begin == 0 && axis.out == axis.in * axis.stride;
    if (axis.kernel != axis.stride || axis.extent() != axis.kernel || !is_whole) return false;
  }
  return true;
}

// The most elements of a weight for `multiply_patches`, which packs it at each call and doesn't
// block it. With more channels, a product for each tap is as fast.
inline constexpr int64_t kMostPatchWeights = 1 << 14;

// Such a convolution is a product of pixels by channels by (taps x output channels), and each row
// of the patches goes to a line of y. Rows that fill a vector are products of their own, which
// store there. Shorter ones share a product, and are copied.
template <class T>
void multiply_patches(const Window& window, int64_t images, int64_t channels,
                      const Operands<T>& operands) {
  constexpr int64_t kPartElements = 4096;
  const WindowAxis &d = window.axes[0], &h = window.axes[1], &w = window.axes[2];
  const int64_t rows = d.kernel * h.kernel, length = w.kernel * operands.y_channels;
  const bool is_copied = length < ol::Vec<T>::size;
  const int64_t products = is_copied ? 1 : rows, columns = rows / products * length;
  const int64_t stride = round_up(columns, ol::Vec<T>::size), size = channels * stride;
  const gemm::Tile<T>& tile = gemm::fitting_tile<T>(columns);
  const ol::Scratch<T> panels(products * size), bias(stride);
  for (int64_t i = 0; i < products; ++i) {
    gemm::pack<T>({operands.weight + i * columns * channels, channels, true},
                  {panels.data() + i * size, channels, columns, tile.width()});
  }
  gemm::Store<T> store = operands.store;
  for (int64_t i = 0; i < stride; ++i)
    bias[i] = store.bias ? store.bias[i % operands.y_channels] : 0;
  store.bias = is_copied ? nullptr : bias.data();

  const gemm::Split parts =
      gemm::Split{w.in, tile.rows, 1}.within(kPartElements / (is_copied ? stride : channels + 1));
  const int64_t lines = images * d.in * h.in;
  const int threads =
      gemm::useful_threads<T>(double(lines) * w.in * products * (size + 8 * stride));
  gemm::share(lines * parts.parts, threads, [&](int64_t begin, int64_t end) {
    const ol::Scratch<T> patches(is_copied ? parts.longest() * stride : 0);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t line = task / parts.parts;
      const Range part = parts[task % parts.parts];
      const gemm::Matrix<T> x{operands.x + (line * w.in + part.begin) * channels, channels};
      if (is_copied) {
        gemm::multiply_block<T>(tile, x, part.size(), {0, channels}, panels.data(), channels,
                                stride, {patches.data(), bias.data()}, stride);
      }
      for (int64_t row = 0; row < rows; ++row) {
        const int64_t sheet = line / h.in * d.kernel + row / h.kernel;
        const int64_t y_line = sheet * h.out + line % h.in * h.kernel + row % h.kernel;
        const gemm::Store<T> to = store.at(0, (y_line * w.in + part.begin) * length);
        if (!is_copied) {
          gemm::multiply_block<T>(tile, x, part.size(), {0, channels}, panels.data() + row * size,
                                  channels, length, to, length);
          continue;
        }
        for (int64_t j = 0; j < length; ++j) {
          const T* const from = patches.data() + row * length + j;
          for (int64_t i = 0; i < part.size(); ++i) to.y[i * length + j] = from[i * stride];
        }
        gemm::complete(to, 1, part.size() * length, 0);
      }
    }
  });
}

}  // namespace builtin::convolution
