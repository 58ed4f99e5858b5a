// Convolutions over 1 to 3 spatial dims, on channels-last tensors. To convert a weight from ONNX or
// PyTorch, move its first two dims to the end and swap them:
// `np.moveaxis(weight, (0, 1), (-1, -2))`.
#include <oarlock/op.h>

#include "detail/convolution/depthwise.h"
#include "detail/convolution/direct.h"
#include "detail/convolution/passes.h"
#include "detail/convolution/pointwise_depthwise.h"
#include "detail/convolution/winograd.h"
#ifdef BUILTIN_ONEDNN
#include "detail/convolution/onednn.h"
#endif

namespace {

using namespace builtin;
using namespace builtin::convolution;
using Ints = ol::List<int64_t>;
using MaybeFloat = ol::Optional<double>;

// The variants differ in the Method that computes a pass.
template <class T>
using Method = void (*)(const Pass&, Operands<T>);

// The tile for a group of this many output channels.
template <class T>
using TileFor = const gemm::Tile<T>& (*)(int64_t);

const gemm::Tile<float>& always_triple(int64_t) { return gemm::triple_tile<float>(); }

template <class T, TileFor<T> Tile = gemm::fitting_tile<T>>
void by_tile(const Pass& pass, Operands<T> operands) {
  operands.weight = ol::prepared<T>();
  const auto method = suits_padded_copy(pass) ? multiply_padded<T> : multiply<T>;
  method(Tile(operands.y_channels / operands.groups), pass, operands);
}

template <class T>
void phase_by_tile(const Pass& pass, Operands<T> operands) {
  operands.weight = ol::prepared<T>();
  multiply(gemm::fitting_tile<T>(operands.y_channels / operands.groups), pass, operands);
}

template <int Side>
void by_winograd(const Pass& pass, Operands<float> operands) {
  winograd::convolve<Side>(pass, operands, ol::prepared<float>());
}

// The operands of a call, with the activation and the pixel of zeros that they point to.
template <class T>
struct OwnedOperands {
  Activation<T> activation;
  ol::Scratch<T> zeros;
  Operands<T> operands;

  OwnedOperands(ol::In<T> x, ol::In<T> weight, ol::In<T> bias, ol::In<T> residual, int64_t groups,
                Activation<T> function, ol::Out<T> y)
      : activation(function), zeros(most(x.dim(-1), groups)) {
    for (int64_t i = 0; i < zeros.size(); ++i) zeros[i] = 0;
    operands = {
        x.data(),
        zeros.data(),
        weight.data(),
        groups,
        y.dim(-1),
        taps_of(weight),
        {y.data(), bias.data(), residual.data(), function.is_none() ? nullptr : &activation}};
  }
};

void conv_shape(ol::Shape x, ol::Shape weight, ol::Shape, ol::Shape residual, Ints strides,
                Ints pads, Ints dilations, ol::Str auto_pad, int64_t, ol::Str, MaybeFloat,
                MaybeFloat, double, double, ol::OutShape y) {
  const Window window = convolution_window(x, weight, {strides, pads, dilations, auto_pad});
  y.set(result_dims(window, x, weight.dim(-1), residual));
}

template <class T, Method<T> Compute = by_tile<T>>
void conv(ol::In<T> x, ol::In<T> weight, ol::In<T> bias, ol::In<T> residual, Ints strides,
          Ints pads, Ints dilations, ol::Str auto_pad, int64_t groups, ol::Str activation,
          MaybeFloat alpha, MaybeFloat beta, double scale, double shift, ol::Out<T> y) {
  const OwnedOperands<T> owned(x, weight, bias, residual, groups,
                               Activation<T>(activation, alpha, beta, scale, shift), y);
  const Window window = convolution_window(x, weight, {strides, pads, dilations, auto_pad});
  Compute(forward_pass(window, x, y.dim(-1)), owned.operands);
}

#ifdef BUILTIN_ONEDNN
void conv_by_onednn(ol::In<float> x, ol::In<float> weight, ol::In<float> bias,
                    ol::In<float> residual, Ints strides, Ints pads, Ints dilations,
                    ol::Str auto_pad, int64_t groups, ol::Str activation, MaybeFloat alpha,
                    MaybeFloat beta, double scale, double shift, ol::Out<float> y) {
  const OwnedOperands<float> owned(x, weight, bias, residual, groups,
                                   Activation<float>(activation, alpha, beta, scale, shift), y);
  const Window window = convolution_window(x, weight, {strides, pads, dilations, auto_pad});
  onednn::convolve(window, x, weight, owned.operands);
}
#endif

template <class T, TileFor<T> Tile = gemm::fitting_tile<T>>
void pack_weight(ol::In<T> weight, int64_t groups) {
  const int64_t outputs = weight.dim(-1) / groups;
  const gemm::Matrix<T> all{weight.data(), weight.dim(-1)};
  gemm::prepare<T>(groups, weight.rows(), outputs, Tile(outputs).width(),
                   [&](int64_t group, int64_t column, const gemm::Panels<T>& panels) {
                     gemm::pack(all.at(0, group * outputs + column), panels);
                   });
}

void conv_transpose_shape(ol::Shape x, ol::Shape weight, ol::Shape, ol::Shape residual,
                          Ints strides, Ints pads, Ints dilations, ol::Str auto_pad, int64_t groups,
                          Ints output_padding, ol::Optional<Ints> output_shape, ol::Str, MaybeFloat,
                          MaybeFloat, double, double, ol::OutShape y) {
  window_value("groups", groups, 1);
  window_value("the shape of weight", weight.dim(-2), 0);
  const Window window = transposed_window(x, weight, {strides, pads, dilations, auto_pad},
                                          output_padding, output_shape);
  y.set(result_dims(window, x, weight.dim(-2) * groups, residual));
}

template <class T>
bool all_finite(ol::In<T> x) {
  using V = ol::Vec<T>;
  typename V::Mask odd;
  ol::for_lanes<T>(
      x.size(), [&](int64_t i, auto lanes) { odd |= V::load(x.data() + i, lanes) * T(0) != T(0); });
  return !any(odd);
}

template <class T, Method<T> Compute = phase_by_tile<T>>
void conv_transpose(ol::In<T> x, ol::In<T> weight, ol::In<T> bias, ol::In<T> residual, Ints strides,
                    Ints pads, Ints dilations, ol::Str auto_pad, int64_t groups,
                    Ints output_padding, ol::Optional<Ints> output_shape, ol::Str activation,
                    MaybeFloat alpha, MaybeFloat beta, double scale, double shift, ol::Out<T> y) {
  OwnedOperands<T> owned(x, weight, bias, residual, groups,
                         Activation<T>(activation, alpha, beta, scale, shift), y);
  const Window window = transposed_window(x, weight, {strides, pads, dilations, auto_pad},
                                          output_padding, output_shape);
  if (groups == 1 && weight.size() <= kMostPatchWeights && has_disjoint_patches(window)) {
    return multiply_patches(window, x.dim(0), x.dim(-1), owned.operands);
  }
  // Beyond x there are no zeros here but nothing, and a weight that isn't finite can tell.
  owned.operands.pixel_by_pixel = !all_finite(weight);
  for_phases(whole_pass(window, x, y.dim(-1)),
             [&](const Pass& pass) { Compute(pass, owned.operands); });
}

// Each tap of the weight is a transposed part of b.
template <class T>
void pack_transposed_weight(ol::In<T> weight, int64_t groups) {
  const int64_t taps = taps_of(weight), outputs = weight.dim(-2), inputs = weight.dim(-1) / groups;
  const gemm::Matrix<T> all{weight.data(), weight.dim(-1), true};
  gemm::prepare<T>(groups, taps * inputs, outputs, gemm::fitting_tile<T>(outputs).width(),
                   [&](int64_t group, int64_t column, const gemm::Panels<T>& panels) {
                     for (int64_t tap = 0; tap < taps; ++tap) {
                       gemm::pack(all.at(group * inputs, tap * outputs + column),
                                  {tap * inputs, (tap + 1) * inputs}, panels);
                     }
                   });
}

Window depthwise_window(ol::Shape x, ol::Shape weight, Ints strides, Ints pads, ol::Str auto_pad) {
  constexpr int64_t kDilations[] = {1};
  return convolution_window(x, weight, {strides, pads, {kDilations, kDilations + 1}, auto_pad});
}

void pointwise_depthwise_shape(ol::Shape x, ol::Shape, ol::Shape weight, ol::Shape, ol::Shape,
                               Ints strides, Ints pads, ol::Str auto_pad, ol::Str, MaybeFloat,
                               MaybeFloat, double, double, ol::Str, MaybeFloat, MaybeFloat, double,
                               double, ol::OutShape y) {
  y.set(depthwise_window(x, weight, strides, pads, auto_pad).output_dims(x.dim(0), weight.dim(-1)));
}

void pointwise_depthwise(ol::In<float> x, ol::In<float>, ol::In<float> weight,
                         ol::In<float> first_bias, ol::In<float> bias, Ints strides, Ints pads,
                         ol::Str auto_pad, ol::Str first_activation, MaybeFloat first_alpha,
                         MaybeFloat first_beta, double first_scale, double first_shift,
                         ol::Str activation, MaybeFloat alpha, MaybeFloat beta, double scale,
                         double shift, ol::Out<float> y) {
  const Activation<float> first(first_activation, first_alpha, first_beta, first_scale,
                                first_shift);
  const OwnedOperands<float> owned(x, weight, bias, {}, y.dim(-1),
                                   Activation<float>(activation, alpha, beta, scale, shift), y);
  const Pass pass = whole_pass(depthwise_window(x, weight, strides, pads, auto_pad), x, y.dim(-1));
  convolve_pair({ol::prepared<float>(), first_bias.data(), first.is_none() ? nullptr : &first},
                pass, owned.operands);
}

void pack_first_weight(ol::In<float> weight) { pack_weight(weight, 1); }

}  // namespace

// `activation(correlation(x, weight) + bias + residual) * scale + shift`, with zero padding. The
// channels are split into `groups`, and each group maps `i` input channels to `o // groups` output
// channels. `residual` has the shape of the result. ONNX: Conv.
OL_OP(conv,
      "(x: T[n, ...s, c], weight: T[...k, i, o], bias: T[o] | None = None,"
      " residual: T[?] | None = None, strides: list[int] = [1], pads: list[int] = [0],"
      " dilations: list[int] = [1], auto_pad: str = 'none', groups: int = 1,"
      " activation: str = 'none', alpha: float | None = None, beta: float | None = None,"
      " scale: float = 1.0, shift: float = 0.0) -> (y: T[?]) channels_last"
      " where groups >= 1, c == i * groups, o % groups == 0, activation in " ACTIVATION_NAMES,
      conv<float>, conv<double>);
OL_SHAPE(conv, conv_shape);
OL_PREPARE(conv, default, "(weight, groups)", pack_weight<float>, pack_weight<double>);
OL_VARIANT_KNOB(conv, default, depth, gemm::kDepth, gemm::kDepth / 2, gemm::kDepth / 4);
OL_VARIANT_KNOB(conv, default, block_kib, gemm::kBlockKib, gemm::kBlockKib / 2,
                gemm::kBlockKib * 2);

OL_VARIANT(conv, triple, conv<float, by_tile<float, always_triple>>);
OL_PREPARE(conv, triple, "(weight, groups)", pack_weight<float, always_triple>);
OL_VARIANT_KNOB(conv, triple, depth, gemm::kDepth, gemm::kDepth / 2, gemm::kDepth / 4);
OL_VARIANT_KNOB(conv, triple, block_kib, gemm::kBlockKib, gemm::kBlockKib / 2, gemm::kBlockKib * 2);

// Fewer channels or pixels would not repay the transforms.
#define WINOGRAD_APPLIES                                                                  \
  "rank(x) == 4 and k[0] == k[1] == 3 and groups == 1 and strides[0] == strides[-1] == 1" \
  " and dilations[0] == dilations[-1] == 1 and min(i, o) >= 16 and min(s[0], s[1]) >= "

OL_VARIANT_IF(conv, winograd2, WINOGRAD_APPLIES "6", conv<float, by_winograd<2>>);
OL_PREPARE(conv, winograd2, "(weight)", winograd::transform_weight<2>);
OL_VARIANT_KNOB(conv, winograd2, patches, 48, 12, 24, 96);

// Its transformed weight takes four times the memory, so it is left to layers where that is 9 MiB
// at most.
OL_VARIANT_IF(conv, winograd4, WINOGRAD_APPLIES "10 and i * o <= 65536",
              conv<float, by_winograd<4>>);
OL_PREPARE(conv, winograd4, "(weight)", winograd::transform_weight<4>);
OL_VARIANT_KNOB(conv, winograd4, patches, 24, 12, 48, 96);

OL_VARIANT_IF(conv, depthwise, "i == 1, o == groups", conv<float, depthwise<float>>,
              conv<double, depthwise<double>>);

#ifdef BUILTIN_ONEDNN
OL_VARIANT(conv, onednn, conv_by_onednn);
OL_PREPARE(conv, onednn, "(weight, groups)", onednn::pack_weight);
#endif

// A pointwise (1x1) `conv` followed by a depthwise one. The arguments that start with `first_`
// belong to the pointwise one. The tensor between the two is computed a few lines at a time, so it
// stays in the CPU cache.
OL_OP(pointwise_depthwise_conv,
      "(x: f32[n, h, w, c], first_weight: f32[1, 1, c, o], weight: f32[kh, kw, 1, o],"
      " first_bias: f32[o] | None = None, bias: f32[o] | None = None, strides: list[int] = [1],"
      " pads: list[int] = [0], auto_pad: str = 'none', first_activation: str = 'none',"
      " first_alpha: float | None = None, first_beta: float | None = None,"
      " first_scale: float = 1.0, first_shift: float = 0.0, activation: str = 'none',"
      " alpha: float | None = None, beta: float | None = None, scale: float = 1.0,"
      " shift: float = 0.0) -> (y: f32[?])"
      " where o >= 16, kh <= 9, kw in (3, 5), strides[-1] in (1, 2),"
      " first_activation in " ACTIVATION_NAMES ", activation in " ACTIVATION_NAMES,
      pointwise_depthwise);
OL_SHAPE(pointwise_depthwise_conv, pointwise_depthwise_shape);
OL_PREPARE(pointwise_depthwise_conv, default, "(first_weight)", pack_first_weight);
OL_KNOB(pointwise_depthwise_conv, pixels, 96, 48, 384);
OL_KNOB(pointwise_depthwise_conv, block_kib, gemm::kBlockKib, gemm::kBlockKib / 2,
        gemm::kBlockKib * 2);

// Transposed convolution, which equals the gradient of `conv` with respect to `x` for the same
// weight. Each pixel of `x` adds one window to the result, and `pads` is then cropped from the
// borders. `output_padding` extends the result at the end of each axis. `output_shape` gives the
// result's spatial dims directly, in place of `pads`. ONNX: ConvTranspose.
OL_OP(conv_transpose,
      "(x: T[n, ...s, c], weight: T[...k, o, c], bias: T[o * groups] | None = None,"
      " residual: T[?] | None = None, strides: list[int] = [1], pads: list[int] = [0],"
      " dilations: list[int] = [1], auto_pad: str = 'none', groups: int = 1,"
      " output_padding: list[int] = [0], output_shape: list[int] | None = None,"
      " activation: str = 'none', alpha: float | None = None, beta: float | None = None,"
      " scale: float = 1.0, shift: float = 0.0) -> (y: T[?]) channels_last"
      " where groups >= 1, c % groups == 0, activation in " ACTIVATION_NAMES,
      conv_transpose<float>, conv_transpose<double>);
OL_SHAPE(conv_transpose, conv_transpose_shape);
OL_PREPARE(conv_transpose, default, "(weight, groups)", pack_transposed_weight<float>,
           pack_transposed_weight<double>);
OL_VARIANT_KNOB(conv_transpose, default, depth, gemm::kDepth, gemm::kDepth / 2, gemm::kDepth / 4);
OL_VARIANT_KNOB(conv_transpose, default, block_kib, gemm::kBlockKib, gemm::kBlockKib / 2,
                gemm::kBlockKib * 2);

OL_VARIANT_IF(conv_transpose, depthwise, "o == 1, c == groups",
              conv_transpose<float, depthwise<float>>, conv_transpose<double, depthwise<double>>);

#ifndef OL_INFERENCE_ONLY
#include "gradients/convolution.h"
#endif
