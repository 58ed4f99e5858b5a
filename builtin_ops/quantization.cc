// Conversions between floats and 8-bit integers. An integer `q` represents
// `(q - zero_point) * scale`.
#include <oarlock/op.h>
#include <oarlock/vec.h>

#include "detail/activation.h"
#include "detail/axes.h"
#include "detail/int8/rounding.h"

namespace {

using namespace builtin;
using namespace builtin::integer;

// Elements that are worth a thread.
constexpr int64_t kGrain = 1 << 15;

// Which of the scales each element of x[outer, length, inner] has.
struct Scaling {
  int64_t length = 1, inner, block = 0, blocks = 0;
  bool shares_zero_point;

  Scaling(ol::Shape x, ol::Shape scale, ol::Shape zero_point, int64_t axis, int64_t block_size)
      : inner(x.size()), shares_zero_point(!zero_point || zero_point.size() == 1) {
    OL_CHECK(shares_zero_point || same_dims(zero_point, scale), "zero_point has shape ", zero_point,
             ", expected one value or scale's shape, ", scale);
    if (scale.size() == 1) return;
    const int index = axis_index(axis, x.rank());
    length = x.dim(index), inner = dims_product(x, index + 1, x.rank());
    ol::Dims expected({length});
    if ((block = block_size)) {
      expected = ol::Dims(x);
      expected[index] = blocks = length / block + (length % block != 0);
    }
    OL_CHECK(same_dims(scale, expected), "scale has shape ", scale,
             ", expected one value or the shape ", expected, " for axis ", axis, " of x ", x);
  }

  // Calls function(first, count, place, step) on runs of elements whose scales start at that place,
  // and lie 0 or 1 apart.
  template <class F>
  void for_runs(int64_t size, F function) const {
    ol::parallel_for(size, kGrain, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin, count; i < end; i += count) {
        const int64_t row = i / inner, column = i % inner, along = row % length;
        const int64_t place =
            block ? (row / length * blocks + along / block) * inner + column : along;
        count = inner > 1 ? inner - column : length - along;
        if (block && inner == 1) count = least(count, block - along % block);
        count = least(count, end - i);
        function(i, count, place, int64_t(block ? inner > 1 : inner == 1));
      }
    });
  }
};

template <class Q>
void quantize(ol::In<float> x, ol::In<float> scale, ol::In<Q> zero_point, int64_t axis,
              int64_t block_size, ol::Out<Q> y) {
  const Scaling scaling(x, scale, zero_point, axis, block_size);
  scaling.for_runs(x.size(), [&](int64_t first, int64_t count, int64_t place, int64_t step) {
    const auto zero = [&](int64_t i) {
      return zero_point[scaling.shares_zero_point ? 0 : place + i];
    };
    if (!step) return quantize_run(&x[first], count, scale[place], zero(0), &y[first]);
    for (int64_t i = 0; i < count; ++i) {
      y[first + i] = Q(Rounder<Q>(zero(i))(x[first + i] / scale[place + i])[0]);
    }
  });
}

template <class Q>
void dequantize(ol::In<Q> x, ol::In<float> scale, ol::In<Q> zero_point, int64_t axis,
                int64_t block_size, ol::Out<float> y) {
  const Scaling scaling(x, scale, zero_point, axis, block_size);
  const Q shared_zero = zero_point.size() == 1 ? zero_point[0] : 0;
  const auto real = [](Q q, Q zero, float factor) {
    return (sizeof(Q) < 4 ? float(q - zero) : float(int64_t(q) - zero)) * factor;
  };
  scaling.for_runs(x.size(), [&](int64_t first, int64_t count, int64_t place, int64_t step) {
    const Q* const __restrict from = &x[first];
    float* const __restrict to = &y[first];
    const Q* const zeros = scaling.shares_zero_point ? nullptr : &zero_point[place];
    const float* const factors = &scale[place];
    const Q zero = zeros ? *zeros : shared_zero;
    if (step) {
      for (int64_t i = 0; i < count; ++i)
        to[i] = real(from[i], zeros ? zeros[i] : zero, factors[i]);
    } else {
      for (int64_t i = 0; i < count; ++i) to[i] = real(from[i], zero, *factors);
    }
  });
}

struct Span {
  float low, high;

  void spread_over_bytes(float& scale, uint8_t& zero_point) const {
    scale = (high - low) / 255;
    if (scale == 0) scale = 1;
    zero_point = uint8_t(Rounder<uint8_t>()(-low / scale)[0]);
  }
};

// The least and the greatest of some elements and 0. Both are NaN if an element is.
[[gnu::noinline]] Span span_of(const float* x, int64_t n) {
  Floats lows[4], highs[4];
  Floats::Mask is_nan;
  const auto take = [&](int j, Floats v) {
    lows[j].raw = v.raw < lows[j].raw ? v.raw : lows[j].raw;
    highs[j].raw = v.raw > highs[j].raw ? v.raw : highs[j].raw;
    is_nan |= v != v;
  };
  int64_t i = 0;
  for (; i + kChunk <= n; i += kChunk) {
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j) take(j, Floats::load(x + i + j * kLanes));
  }
  for (; i < n; i += kLanes) take(0, Floats::load(x + i, n - i));
  if (any(is_nan)) return {__builtin_nanf(""), __builtin_nanf("")};
  return {reduce_min(min(min(lows[0], lows[1]), min(lows[2], lows[3]))),
          reduce_max(max(max(highs[0], highs[1]), max(highs[2], highs[3])))};
}

void dynamic_shape(ol::Shape x, bool per_row, ol::OutShape scale, ol::OutShape zero_point) {
  ol::Dims dims;
  if (per_row) dims = ol::Dims(x), dims[-1] = 1;
  scale.set(dims), zero_point.set(dims);
}

void dynamic_quantize(ol::In<float> x, bool per_row, ol::Out<uint8_t> y, ol::Out<float> scale,
                      ol::Out<uint8_t> zero_point) {
  if (per_row) {
    const int64_t n = x.dim(-1);
    return ol::parallel_for(x.rows(), kGrain / 2 / (n + 1) + 1, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        span_of(x.data() + row * n, n).spread_over_bytes(scale[row], zero_point[row]);
        quantize_run(x.data() + row * n, n, scale[row], zero_point[row], y.data() + row * n);
      }
    });
  }
  constexpr int64_t kPart = kGrain / 4;
  const int64_t parts = (x.size() + kPart - 1) / kPart;
  const ol::Scratch<float> ends(2 * parts);
  ol::parallel_for(parts, 2, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const Span span = span_of(&x[i * kPart], least(kPart, x.size() - i * kPart));
      ends[2 * i] = span.low, ends[2 * i + 1] = span.high;
    }
  });
  span_of(ends.data(), ends.size()).spread_over_bytes(scale[0], zero_point[0]);
  ol::parallel_for(x.size(), kGrain / 2, [&](int64_t begin, int64_t end) {
    quantize_run(&x[begin], end - begin, scale[0], zero_point[0], &y[begin]);
  });
}

void quantized_add(ol::In<uint8_t> a, ol::In<float> a_scale, ol::In<uint8_t> a_zero_point,
                   ol::In<uint8_t> b, ol::In<float> b_scale, ol::In<uint8_t> b_zero_point,
                   ol::In<float> y_scale, ol::In<uint8_t> y_zero_point, ol::Str activation,
                   ol::Optional<double> alpha, ol::Optional<double> beta, ol::Out<uint8_t> y) {
  const Activation<float> function(activation, alpha, beta);
  const auto reader = [](ol::In<uint8_t> x, float scale, int zero) {
    return [=, data = x.data()](int64_t i, auto lanes) {
      return ol::convert<float>(Words::load(data + i, lanes) - zero) * scale;
    };
  };
  const auto left =
      reader(a, one_value("a_scale", a_scale), one_value("a_zero_point", a_zero_point));
  const auto right =
      reader(b, one_value("b_scale", b_scale), one_value("b_zero_point", b_zero_point));
  const float scale = one_value("y_scale", y_scale);
  const int zero_point = one_value("y_zero_point", y_zero_point);
  ol::parallel_for(y.size(), kGrain, [&](int64_t begin, int64_t end) {
    constexpr int64_t kPiece = 1024;
    alignas(64) float sums[kPiece];
    for (int64_t first = begin; first < end; first += kPiece) {
      const int64_t count = least(kPiece, end - first);
      ol::for_lanes<float>(count, [=, &sums](int64_t i, auto lanes) {
        (left(first + i, lanes) + right(first + i, lanes)).store(sums + i);
      });
      function.apply(sums, count);
      quantize_run(sums, count, scale, zero_point, &y[first]);
    }
  });
}

}  // namespace

// `round(x / scale) + zero_point`. Ties round to even, and the result saturates to the dtype of
// `zero_point`. NaN gives that dtype's lowest value. ONNX: QuantizeLinear.
//
// `scale` has a single value, or one value for each index along `axis`. With a `block_size`, it has
// the shape of `x`, except that along `axis` it has one value for each block of that many elements.
// `zero_point` has a single value, or the shape of `scale`.
OL_OP(quantize,
      "(x: f32[...], scale: f32[?], zero_point: Q[?], axis: int = -1, block_size: int = 0)"
      " -> (y: Q[...]) along(x, axis) if block_size == 0 where block_size >= 0",
      quantize<uint8_t>, quantize<int8_t>);

// `(x - zero_point) * scale`. `scale` and `zero_point` have the same shapes as in `quantize`.
// ONNX: DequantizeLinear.
OL_OP(dequantize,
      "(x: Q[...], scale: f32[?], zero_point: Q[?] | None = None, axis: int = -1,"
      " block_size: int = 0) -> (y: f32[...]) along(x, axis) if block_size == 0"
      " where block_size >= 0",
      dequantize<uint8_t>, dequantize<int8_t>, dequantize<int32_t>);

// Chooses a scale and a zero point from the data, and then runs `quantize`. They map the range of
// `x`, extended to include 0, onto 0 to 255. Both are scalars. With `per_row`, they have the shape
// of `x` with a last dim of 1. If all the values are zero the scale is 1, and if any is NaN the
// scale is NaN. ONNX: DynamicQuantizeLinear.
OL_OP(dynamic_quantize,
      "(x: f32[...], per_row: bool = False) -> (y: u8[...], scale: f32[?], zero_point: u8[?])"
      " along(x) if not per_row where not per_row or rank(x) >= 1",
      dynamic_quantize);
OL_SHAPE(dynamic_quantize, dynamic_shape);

// `quantize(activation(dequantize(a) + dequantize(b)))`. Each scale and each zero point has a
// single value.
OL_OP(quantized_add,
      "(a: u8[...], a_scale: f32[?], a_zero_point: u8[?], b: u8[...], b_scale: f32[?],"
      " b_zero_point: u8[?], y_scale: f32[?], y_zero_point: u8[?], activation: str = 'none',"
      " alpha: float | None = None, beta: float | None = None) -> (y: u8[...])"
      " where activation in " ACTIVATION_NAMES,
      quantized_add);
