// A pointwise convolution and the depthwise one that reads it, with a ring of lines between them.
#pragma once

#include "depthwise.h"

namespace builtin::convolution {

// What the pointwise one has of its own. Its weight is packed for the fitting tile.
struct Pointwise {
  const float *packed, *bias;
  const Activation<float>* activation;
};

// A task is a band of the lines of one image by a part of the channels. It fills its ring a group
// of lines at a time, as the depthwise windows come to need them.
struct PairPlan {
  gemm::Split bands;
  gemm::PanelSplit channels;
  int64_t group_lines, ring_lines;
  int threads;
};

// The knob `pixels` is the size of a group, and `block_kib` bounds a ring with its part of the
// weight.
inline PairPlan plan_pair(const gemm::Tile<float>& tile, const Pass& pass, int64_t outputs) {
  const auto& [d, h, w] = pass.axes;
  const int64_t inputs = pass.x_channels, pixels = pass.images * h.in * w.in;
  const int threads = gemm::useful_threads<float>(double(pixels) * outputs * (inputs + 24));
  const int64_t wanted = ceil_div(ol::knob("pixels"), most(w.in, 1));
  const int64_t group = most(least(wanted, h.in), 1);
  const int64_t ring = least(round_up(h.kernel - 1, group) + group, h.in);

  // Neighbouring bands both make the lines that they share, which may add a sixth to the work.
  const int64_t shared = most(h.kernel - h.stride, 1), most_panels = outputs / tile.width();
  const int64_t for_each_image = ceil_div(threads, pass.images);
  const bool by_bands = h.in >= 6 * shared * for_each_image || most_panels < 2 * for_each_image;
  const gemm::Split bands = gemm::Split{h.out, 1, 1}.into(by_bands ? for_each_image : 1);
  const int64_t fitting = ceil_div((ring * w.in + inputs) * outputs, gemm::block_elements<float>());
  const int64_t parts = round_up(most(fitting, 1), by_bands ? 1 : for_each_image);
  return {bands, {outputs, tile.width(), parts}, group, ring, threads};
}

// `pass` and `operands` are the depthwise one's, but for x and its channels.
inline void convolve_pair(const Pointwise& first, const Pass& pass,
                          const Operands<float>& operands) {
  const WindowAxis &h = pass.axes[1], &w = pass.axes[2];
  const int64_t inputs = pass.x_channels, outputs = operands.y_channels;
  const gemm::Tile<float>& tile = gemm::fitting_tile<float>(outputs);
  const PairPlan plan = plan_pair(tile, pass, outputs);
  const int64_t parts = plan.channels.parts(), each = plan.bands.parts * parts;

  const auto run = [&](int64_t image, Range band, Range channels) {
    Pass second = pass;
    const int64_t stride = second.x_channels = gemm::odd_lines(channels.size());
    const ol::Scratch<float> ring(plan.ring_lines * w.in * stride);
    Operands<float> own = operands;
    own.x = nullptr, own.weight += channels.begin, own.store = own.store.at(channels.begin);
    const float* const bias = first.bias ? first.bias + channels.begin : nullptr;
    const SlideKernel kernel = slide_kernel(second);
    const float* const b = first.packed + channels.begin * inputs;
    const int64_t top = most(h.origin(band.begin), 0);
    const int64_t bottom = least(h.origin(band.end - 1) + h.kernel, h.in);
    const auto in_ring = [&](int64_t line) {
      return ring.data() + (line - top) % plan.ring_lines * w.in * stride;
    };
    int64_t made = top;
    for (int64_t line = band.begin; line < band.end; ++line) {
      for (; made < least(h.origin(line) + h.kernel, bottom); made += plan.group_lines) {
        const int64_t pixels = least(plan.group_lines, bottom - made) * w.in;
        const gemm::Matrix<float> x{operands.x + (image * h.in + made) * w.in * inputs, inputs};
        const gemm::Store<float> store{in_ring(made), bias, nullptr, first.activation,
                                       /*is_cached=*/true};
        gemm::Lookahead lookahead;
        if (made + plan.group_lines >= bottom && channels.end < outputs) {
          lookahead = look_at_b(tile, pixels, inputs, b + channels.size() * inputs, inputs);
        }
        multiply_block(tile, x, pixels, {0, inputs}, b, inputs, channels.size(), store, stride,
                       lookahead);
      }
      slide_line(kernel, second, own, channels.size(), image * h.out + line, {0, w.out},
                 [&](int64_t index) { return in_ring(index - image * h.in); });
    }
  };
  gemm::share(pass.images * each, plan.threads, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      run(task / each, plan.bands[task % each / parts], plan.channels[task % parts]);
    }
  });
}

}  // namespace builtin::convolution
