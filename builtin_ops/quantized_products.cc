// Matrix multiplication and convolution on 8-bit integers. An integer `q` represents
// `(q - zero_point) * scale`.
#include <oarlock/op.h>

#include "detail/int8/depthwise.h"
#include "detail/int8/product.h"

namespace {

using namespace builtin;
using namespace builtin::integer;
using Ints = ol::List<int64_t>;
using MaybeFloat = ol::Optional<double>;
using F32 = ol::In<float>;
using U8 = ol::In<uint8_t>;
using I8 = ol::In<int8_t>;

// The variants differ in the function that computes a layer.
using Compute = void (*)(const Layer&, const Ending&);

template <class R>
[[gnu::noinline]] Scaled scaled_residual(ol::In<R> residual, F32 scale, U8 zero_point) {
  return {residual.data(), sizeof(R) == 1, one_value("residual_scale", scale, 1.0f),
          one_value("residual_zero_point", zero_point)};
}

template <class Y>
[[gnu::noinline]] Scaled scaled_result(ol::Out<Y> y, F32 scale, U8 zero_point) {
  OL_CHECK(sizeof(Y) == 1 || (!scale && !zero_point),
           "y_scale or y_zero_point is given for a float32 result, expected to='u8' with them");
  return {y.data(), sizeof(Y) == 1, one_value("y_scale", scale, 1.0f),
          one_value("y_zero_point", zero_point)};
}

template <class R, class Y, Compute Multiply>
void quantized_matmul(U8 a, F32 a_scale, U8 a_zero_point, I8 b, F32 b_scale, I8 b_zero_point,
                      F32 bias, ol::In<R> residual, F32 residual_scale, U8 residual_zero_point,
                      F32 y_scale, U8 y_zero_point, ol::Str activation, MaybeFloat alpha,
                      MaybeFloat beta, int64_t, ol::DType, ol::Out<Y> y) {
  const int64_t m = a.rows(), n = b.dim(1);
  Layer layer{a.data(), {}, 1, b.dim(0), 1, n};
  layer.window.axes[2] = {m, m};
  Multiply(layer,
           {one_or_each("a_scale", a_scale, m, " rows"),
            one_or_each("a_zero_point", a_zero_point, m, " rows"),
            one_or_each("b_scale", b_scale, n, " columns"),
            one_or_each("b_zero_point", b_zero_point, n, " columns"), bias.data(),
            scaled_residual(residual, residual_scale, residual_zero_point),
            scaled_result(y, y_scale, y_zero_point), Activation<float>(activation, alpha, beta)});
}

template <class Method>
void pack_b(I8 b, int64_t weight_bits) {
  pack_weight<Method>(b, 1, weight_bits);
}

void conv_shape(ol::Shape x, ol::Shape, ol::Shape, ol::Shape weight, ol::Shape, ol::Shape,
                ol::Shape, ol::Shape residual, ol::Shape, ol::Shape, ol::Shape, ol::Shape,
                Ints strides, Ints pads, Ints dilations, ol::Str auto_pad, int64_t, ol::Str,
                MaybeFloat, MaybeFloat, double, double, int64_t, ol::DType, ol::OutShape y) {
  const Window window = convolution_window(x, weight, {strides, pads, dilations, auto_pad});
  y.set(result_dims(window, x, weight.dim(-1), residual));
}

template <class R, class Y, Compute Convolve>
void quantized_conv(U8 x, F32 x_scale, U8 x_zero_point, I8 weight, F32 weight_scale,
                    I8 weight_zero_point, F32 bias, ol::In<R> residual, F32 residual_scale,
                    U8 residual_zero_point, F32 y_scale, U8 y_zero_point, Ints strides, Ints pads,
                    Ints dilations, ol::Str auto_pad, int64_t groups, ol::Str activation,
                    MaybeFloat alpha, MaybeFloat beta, double scale, double shift, int64_t,
                    ol::DType, ol::Out<Y> y) {
  const Window window = convolution_window(x, weight, {strides, pads, dilations, auto_pad});
  const float one_scale = one_value("x_scale", x_scale);
  const uint8_t one_zero_point = one_value("x_zero_point", x_zero_point);
  const int64_t n = y.dim(-1);
  Convolve({x.data(), window, x.dim(0), x.dim(-1), groups, n},
           {{&one_scale, 0},
            {&one_zero_point, 0},
            one_or_each("weight_scale", weight_scale, n, " outputs"),
            one_or_each("weight_zero_point", weight_zero_point, n, " outputs"),
            bias.data(),
            scaled_residual(residual, residual_scale, residual_zero_point),
            scaled_result(y, y_scale, y_zero_point),
            Activation<float>(activation, alpha, beta, scale, shift)});
}

}  // namespace

// A kernel for each dtype of the residual and of the result.
#define KERNELS(op, compute)                                                           \
  op<float, float, compute>, op<uint8_t, float, compute>, op<float, uint8_t, compute>, \
      op<uint8_t, uint8_t, compute>

// `activation(a @ b + bias + residual)`, on the values that the quantised `a`, `b` and `residual`
// represent. The integer sums are exact. ONNX: QLinearMatMul, and MatMulInteger with the scaling
// that follows it.
//
// - A scale that is left out is 1, and a zero point that is left out is 0.
// - The scale and zero point of `a` have a single value, or one for each row. Those of `b` have a
//   single value, or one for each column.
// - With `to='u8'`, the result is quantised with `y_scale` and `y_zero_point`.
// - `weight_bits=7` promises that every element of `b` is between -64 and 64. The op checks this,
//   and runs faster on x86 CPUs without VNNI.
OL_OP(quantized_matmul,
      "(a: u8[..., k], a_scale: f32[?], a_zero_point: u8[?], b: i8[k, n], b_scale: f32[?],"
      " b_zero_point: i8[?] | None = None, bias: f32[n] | None = None,"
      " residual: R[..., n] | None = None, residual_scale: f32[?] | None = None,"
      " residual_zero_point: u8[?] | None = None, y_scale: f32[?] | None = None,"
      " y_zero_point: u8[?] | None = None, activation: str = 'none', alpha: float | None = None,"
      " beta: float | None = None, weight_bits: int = 8, to: dtype[Y] = f32) -> (y: Y[..., n])"
      " where k <= 32768, weight_bits in (7, 8), activation in " ACTIVATION_NAMES,
      KERNELS(quantized_matmul, multiply<AnyWeights>));
OL_PREPARE(quantized_matmul, default, "(b, weight_bits)", pack_b<AnyWeights>);
OL_KNOB(quantized_matmul, rows, 64, 24, kMostRows);

// `conv` on 8-bit integers. Scales, zero points, `to` and `weight_bits` work as in
// `quantized_matmul`, except that `x` has a single scale and a single zero point. `x` is padded
// with its zero point. Each output may sum at most 32,768 terms. ONNX: QLinearConv, and ConvInteger
// with the scaling that follows it.
OL_OP(quantized_conv,
      "(x: u8[n, ...s, c], x_scale: f32[?], x_zero_point: u8[?], weight: i8[...k, i, o],"
      " weight_scale: f32[?], weight_zero_point: i8[?] | None = None, bias: f32[o] | None = None,"
      " residual: R[?] | None = None, residual_scale: f32[?] | None = None,"
      " residual_zero_point: u8[?] | None = None, y_scale: f32[?] | None = None,"
      " y_zero_point: u8[?] | None = None, strides: list[int] = [1], pads: list[int] = [0],"
      " dilations: list[int] = [1], auto_pad: str = 'none', groups: int = 1,"
      " activation: str = 'none', alpha: float | None = None, beta: float | None = None,"
      " scale: float = 1.0, shift: float = 0.0, weight_bits: int = 8, to: dtype[Y] = f32)"
      " -> (y: Y[?]) where groups >= 1, c == i * groups, o % groups == 0, weight_bits in (7, 8),"
      " activation in " ACTIVATION_NAMES,
      KERNELS(quantized_conv, multiply<AnyWeights>));
OL_SHAPE(quantized_conv, conv_shape);
OL_PREPARE(quantized_conv, default, "(weight, groups, weight_bits)", pack_weight<AnyWeights>);
OL_VARIANT_KNOB(quantized_conv, default, rows, 64, 24, kMostRows);

#if defined(__AVX2__) && !defined(__AVX512VNNI__)
OL_VARIANT_IF(quantized_matmul, seven_bit, "weight_bits == 7",
              KERNELS(quantized_matmul, multiply<BySevenBits>));
OL_PREPARE(quantized_matmul, seven_bit, "(b, weight_bits)", pack_b<BySevenBits>);

OL_VARIANT_IF(quantized_conv, seven_bit, "weight_bits == 7",
              KERNELS(quantized_conv, multiply<BySevenBits>));
OL_PREPARE(quantized_conv, seven_bit, "(weight, groups, weight_bits)", pack_weight<BySevenBits>);
OL_VARIANT_KNOB(quantized_conv, seven_bit, rows, 64, 24, kMostRows);
#endif

OL_VARIANT_IF(quantized_conv, depthwise, "i == 1, o == groups", KERNELS(quantized_conv, depthwise));
OL_PREPARE(quantized_conv, depthwise, "(weight, weight_zero_point, weight_bits)", widen_weight);
