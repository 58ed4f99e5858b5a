// Computes a pass of a convolution: by the GEMM micro-kernel, or depthwise.
#pragma once

#include "convolution_strips.h"
#include "gemm.h"

namespace builtin::convolution {

template <class T>
struct Operands {
  const T *x, *zeros, *weight;
  int64_t groups, y_channels, weight_taps;
  gemm::Store<T> store;
  // Makes each pixel a strip of its own, in which no weight is multiplied by padding.
  bool pixel_by_pixel = false;
};

// Each group is a product of pixels by (taps x its input channels) by its output channels, whose b
// is in `weight` as `gemm::prepare` packed it.
template <class T>
void multiply(const gemm::Tile<T>& tile, const Pass& pass, const Operands<T>& operands) {
  const int64_t groups = operands.groups, inputs = pass.x_channels / groups;
  const int64_t outputs = operands.y_channels / groups, depth = operands.weight_taps * inputs;
  const int64_t group_size = gemm::packed_size<T>(depth, outputs);
  // As many groups as make a block go through a strip together, which is then made only once.
  const gemm::Split bundles =
      gemm::Split{groups, 1, 1}.within(gemm::block_elements<T>() / gemm::most(group_size, 1));
  const gemm::Plan plan =
      gemm::make_plan(tile, {bundles.parts, pass.pixels(), outputs, pass.taps() * inputs},
                      ol::knob("depth"), bundles.longest());
  const int64_t each = plan.tasks_per_product();
  gemm::share(bundles.parts * each, plan.threads, [&](int64_t begin, int64_t end) {
    Strips<T> strips(pass, operands.x, operands.zeros, inputs, plan.terms.longest());
    for (int64_t task = begin; task < end; ++task) {
      const Range bundle = bundles[task / each];
      const Range pixels = plan.rows[task % each / plan.columns.parts];
      const Range columns = plan.columns[task % plan.columns.parts];
      for (int64_t block = 0; block < plan.terms.parts && pixels.size(); ++block) {
        const gemm::Store<T> store = gemm::store_for_block(operands.store, block, plan.terms.parts);
        strips.select(plan.terms[block], /*joins=*/groups == 1);
        strips.for_each(
            pixels, operands.pixel_by_pixel ? 1 : tile.rows, [&](gemm::Strip<T>& strip) {
              for (int64_t group = bundle.begin; group < bundle.end; ++group) {
                strip.a_first = group * inputs;
                multiply_strip(tile, strip,
                               operands.weight + group * group_size + columns.begin * depth, depth,
                               columns.size(), store.at(group * outputs + columns.begin));
              }
            });
      }
    }
  });
}

inline constexpr int kDepthwiseRows = 6;

template <class T>
[[gnu::noinline]] void depthwise_strip(const gemm::Strip<T>& strip, const T* weight,
                                       int64_t channels, const gemm::Store<T>& store) {
  using V = ol::Vec<T>;
  const auto tile = [&](auto vectors, int64_t first, auto lanes) __attribute__((always_inline)) {
    constexpr int kVectors = decltype(vectors)();
    V sums[kDepthwiseRows][kVectors];
    for (int64_t s = 0; s < strip.segment_count; ++s) {
      const gemm::Segment<T>& tap = strip.segments[s];
      V factors[kVectors];
      BUILTIN_UNROLL for (int v = 0; v < kVectors; ++v) {
        factors[v] = V::load(weight + tap.k * channels + first + v * V::size, lanes);
      }
      BUILTIN_UNROLL for (int r = 0; r < kDepthwiseRows; ++r) {
        const T* pixel = tap.a[r] + first;
        BUILTIN_UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[r][v] = fma(V::load(pixel + v * V::size, lanes), factors[v], sums[r][v]);
        }
      }
    }
    gemm::store_tile(sums, strip, store, first, channels - first);
  };
  int64_t first = 0;
  for (; first + 2 * V::size <= channels; first += 2 * V::size) {
    tile(ol::AllLanes<2>(), first, ol::AllLanes<V::size>());
  }
  for (; first < channels; first += V::size) tile(ol::AllLanes<1>(), first, channels - first);
  store.finish(strip, channels);
}

// Each channel has a filter of its own, so vectors run along the channels, of x and of the weight
// as it is stored. A short strip stores its last row more than once, which does no harm.
template <class T>
void depthwise(const Pass& pass, const Operands<T>& operands) {
  const int64_t pixels = pass.pixels(), channels = pass.x_channels;
  const double work = 2.0 * pixels * gemm::round_up(channels, ol::Vec<T>::size) * (pass.taps() + 2);
  const int threads = gemm::useful_threads<T>(work);
  gemm::share(gemm::ceil_div(pixels, kDepthwiseRows), threads, [&](int64_t begin, int64_t end) {
    Strips<T> strips(pass, operands.x, operands.zeros, 1, pass.taps());
    strips.select({0, pass.taps()}, /*joins=*/false);
    strips.for_each({begin * kDepthwiseRows, gemm::least(end * kDepthwiseRows, pixels)},
                    operands.pixel_by_pixel ? 1 : kDepthwiseRows, [&](const gemm::Strip<T>& strip) {
                      depthwise_strip(strip, operands.weight, channels, operands.store);
                    });
  });
}

}  // namespace builtin::convolution
