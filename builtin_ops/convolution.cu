// Convolution on CUDA, for float32: a product whose left operand is gathered as it is read.
#include "detail/cuda/gemm.h"
#include "detail/cuda/window.h"

namespace builtin::cuda {

using Ints = ol::List<int64_t>;

// As a Matrix: a row for each output pixel, with a group's input channels under each of its taps.
struct Patches {
  const float* x;
  Window window;
  int64_t outer, channels;
  unsigned depth, inputs;
  bool in_packs;  // every quad is aligned, and under one tap
  static constexpr bool along_depth = true;

  struct Cursor {
    const float* x;  // null past the last row
    Pixel corner;
  };
  __device__ Cursor cursor(int64_t offset, int64_t at) const {
    return {at < outer ? x + offset : nullptr, window_corner(window, at)};
  }

  // Null for padding.
  __device__ const float* find(const Cursor& cursor, int64_t k) const {
    if (!cursor.x || k >= depth) return nullptr;
    const unsigned width = window.axes[2].kernel, height = window.axes[1].kernel;
    const unsigned tap = unsigned(k) / inputs, line = tap / width;
    const int64_t pixel = tap_pixel(window, cursor.corner,
                                    {int(line / height), int(line % height), int(tap % width)});
    return pixel < 0 ? nullptr : cursor.x + pixel * channels + (unsigned(k) - tap * inputs);
  }

  __device__ Quad read(const Cursor& cursor, int64_t k) const {
    Quad quad = {};
    if (in_packs) {
      const float* from = find(cursor, k);
      return from ? Quad::load(from) : quad;
    }
#pragma unroll
    for (int j = 0; j < Quad::size; ++j) {
      if (const float* from = find(cursor, k + j)) quad[j] = *from;
    }
    return quad;
  }
};

struct Groups {
  int64_t inputs, outputs;

  __device__ Origin operator()(int64_t group) const {
    return {group * inputs, group * outputs, 0, group * outputs};
  }
};

void by_tiles(ol::In<float> x, ol::In<float> weight, const Window& window, int64_t groups,
              int64_t pixels, const Store& store) {
  const int64_t depth = weight.rows(), inputs = weight.dim(-2), outputs = store.width / groups;
  OL_CHECK(depth <= INT32_MAX, "weight has shape ", weight, ", expected at most ", INT32_MAX,
           " values for an output channel");
  const Patches patches{x.data(),
                        window,
                        pixels,
                        x.dim(-1),
                        unsigned(depth),
                        unsigned(inputs),
                        inputs % 4 == 0 && aligned(x.data())};
  const Matrix columns(weight.data(), outputs, depth, store.width, false);
  multiply(Products<Patches, Groups>{groups, patches, columns, {inputs, outputs}, store},
           ol::knob("tile"));
}

// A thread takes N channels of one pixel.
template <int N>
struct Depthwise {
  const float *x, *weight;
  Window window;
  Store store;

  __device__ void operator()(int64_t task) const {
    using P = Pack<float, N>;
    const int64_t channels = store.width, row = task * N / channels, channel = task * N % channels;
    const Pixel corner = window_corner(window, row);
    const float* tap = weight + channel;
    Total<float> totals[N];
    for (int d = 0; d < window.axes[0].kernel; ++d) {
      for (int h = 0; h < window.axes[1].kernel; ++h) {
        for (int w = 0; w < window.axes[2].kernel; ++w, tap += channels) {
          const int64_t pixel = tap_pixel(window, corner, {d, h, w});
          const P values = pixel < 0 ? P{} : P::load(x + pixel * channels + channel);
          const P weights = P::load(tap);
#pragma unroll
          for (int j = 0; j < N; ++j) totals[j] += values[j] * weights[j];
        }
      }
    }
    P sums;
#pragma unroll
    for (int j = 0; j < N; ++j) sums[j] = totals[j].value();
    store(row, channel, sums);
  }
};

void by_channel(ol::In<float> x, ol::In<float> weight, const Window& window, int64_t channels,
                int64_t pixels, const Store& store) {
  if (store.takes_packs() && aligned(x.data(), weight.data())) {
    return launch_each(pixels * channels / 4, Depthwise<4>{x.data(), weight.data(), window, store});
  }
  launch_each(pixels * channels, Depthwise<1>{x.data(), weight.data(), window, store});
}

template <auto Method>
void conv(ol::In<float> x, ol::In<float> weight, ol::In<float> bias, ol::In<float> residual,
          Ints strides, Ints pads, Ints dilations, ol::Str auto_pad, int64_t groups,
          ol::Str activation, ol::Optional<double> alpha, ol::Optional<double> beta, double scale,
          double shift, ol::Out<float> y) {
  Method(x, weight, convolution_window(x, weight, {strides, pads, dilations, auto_pad}), groups,
         y.rows(),
         {y.data(), bias.data(), residual.data(), y.dim(-1),
          Activation(activation.c_str(), alpha, beta), float(scale), float(shift)});
}
OL_CUDA(conv, conv<by_tiles>);
TILE_KNOB(conv);

OL_VARIANT_IF(conv, depthwise, "i == 1, o == groups", conv<by_channel>);
OL_VARIANT_KNOB(conv, depthwise, block, 256, 128, 512);

}  // namespace builtin::cuda
