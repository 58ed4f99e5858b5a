// Elementwise arithmetic. Operands broadcast as in numpy, and integers wrap around on overflow.
#include "detail/dtypes.h"
#include "detail/elementwise/chain.h"
#include "detail/elementwise/elementwise.h"

namespace builtin {

template <class T>
void add_complex(const Tile& tile, const void*) {
  T* y = static_cast<T*>(tile.out);
  for (int64_t row = 0; row < tile.rows; ++row) {
    for (int64_t i = 0; i < tile.n; ++i) {
      const T a = tile.in[0].at<T>(row, i), b = tile.in[1].at<T>(row, i);
      *y++ = {a.real + b.real, a.imag + b.imag};
    }
  }
}

template <class T>
void add(ol::In<T> a, ol::In<T> b, ol::Out<T> y) {
  if constexpr (kIsComplex<T>) {
    for_tiles<2>({a, b}, y, kLightGrain, add_complex<T>);
  } else {
    map(a, b, y, [](auto u, auto v) { return u + v; });
  }
}
// `a + b`. It takes complex numbers too, so that their gradients can be summed. ONNX: Add.
OL_OP(add, "(a: T[...a], b: T[...b]) -> (y: reuses(a) T[broadcast(...a, ...b)]) elementwise",
      NUMBERS(add), COMPLEX_NUMBERS(add));

template <class T>
void subtract(ol::In<T> a, ol::In<T> b, ol::Out<T> y) {
  map(a, b, y, [](auto u, auto v) { return u - v; });
}
// `a - b`. ONNX: Sub.
OL_OP(subtract, "(a: T[...a], b: T[...b]) -> (y: reuses(a) T[broadcast(...a, ...b)]) elementwise",
      NUMBERS(subtract));

template <class T>
void multiply(ol::In<T> a, ol::In<T> b, ol::Out<T> y) {
  map(a, b, y, [](auto u, auto v) { return u * v; });
}
// `a * b`. ONNX: Mul.
OL_OP(multiply, "(a: T[...a], b: T[...b]) -> (y: reuses(a) T[broadcast(...a, ...b)]) elementwise",
      NUMBERS(multiply));

template <class T>
void divide(ol::In<T> a, ol::In<T> b, ol::Out<T> y) {
  if constexpr (std::is_integral_v<T>) {
    for (int64_t i = 0; i < b.size(); ++i) OL_CHECK(b[i] != 0, "integer division by zero");
  }
  map(a, b, y, [](auto u, auto v) { return u / v; });
}
// `a / b`. Integer division keeps the dtype and rounds toward zero. Dividing an integer by zero is
// an error. ONNX: Div.
OL_OP(divide, "(a: T[...a], b: T[...b]) -> (y: reuses(a) T[broadcast(...a, ...b)]) elementwise",
      NUMBERS(divide));

template <class T>
void maximum(ol::In<T> a, ol::In<T> b, ol::Out<T> y) {
  map(a, b, y, [](auto u, auto v) { return max(u, v); });
}
// The larger of `a` and `b`, or NaN if either is NaN. ONNX: Max.
OL_OP(maximum, "(a: T[...a], b: T[...b]) -> (y: reuses(a) T[broadcast(...a, ...b)]) elementwise",
      NUMBERS(maximum));

template <class T>
void minimum(ol::In<T> a, ol::In<T> b, ol::Out<T> y) {
  map(a, b, y, [](auto u, auto v) { return min(u, v); });
}
// The smaller of `a` and `b`, or NaN if either is NaN. ONNX: Min.
OL_OP(minimum, "(a: T[...a], b: T[...b]) -> (y: reuses(a) T[broadcast(...a, ...b)]) elementwise",
      NUMBERS(minimum));

template <class T>
void clip(ol::In<T> x, ol::In<T> min, ol::In<T> max, ol::Out<T> y) {
  const T low = min ? min[0] : kLowest<T>, high = max ? max[0] : kHighest<T>;
  map(x, y, kLightGrain, [=](ol::Vec<T> v) { return clamp(v, low, high); });
}
// Limits `x` to a range: `minimum(maximum(x, min), max)`. The bounds are scalars. ONNX: Clip.
OL_OP(clip,
      "(x: T[...], min: T[] | None = None, max: T[] | None = None) -> (y: reuses(x) T[...]) "
      "elementwise",
      NUMBERS(clip));

void elementwise_shape(ol::Shape x, ol::List<ol::Shape> others, ol::Str formula, ol::OutShape y) {
  chain::parse<float>(formula, 1 + others.size());
  ol::Dims dims = x;
  for (ol::Shape other : others) {
    OL_CHECK(broadcast_into(dims, other), "others has the shape ", other,
             ", expected one that broadcasts with ", dims);
  }
  y.set(dims);
}

template <class T>
void elementwise(ol::In<T> x, ol::List<ol::In<T>> others, ol::Str formula, ol::Out<T> y) {
  const chain::Formula steps = chain::parse<T>(formula, 1 + others.size());
  const auto at = [&](int i) {
    return i < others.size() ? Operand(others[i]) : Operand(x.data(), {});
  };
  for_tiles<chain::kMostOperands>({x, at(0), at(1), at(2), at(3), at(4)}, y, kLightGrain / 2,
                                  chain::evaluate<T>, &steps);
}
// Runs several elementwise ops in one pass over memory. The operands broadcast. `formula` is in
// postfix notation: `'0 1 multiply 2 add relu'` means `relu(x * others[0] + others[1])`. It has at
// most 32 words, and each is one of these:
//
// - the number of an operand, where 0 is `x`
// - `add`, `subtract`, `multiply`, `divide`, `maximum` or `minimum`
// - `abs`, `erf`, `exp`, `negative` or `sqrt`
// - an `activation` of `matmul` that has no `alpha` or `beta`, such as `relu`, `hard_swish`,
//   `sigmoid`, `tanh`, `silu` or `gelu`
OL_OP(elementwise,
      "(x: T[?], others: list[T[?]], formula: str) -> (y: reuses(x) T[?]) where len(others) <= 5",
      FLOATS(elementwise));
OL_SHAPE(elementwise, elementwise_shape);

}  // namespace builtin

#ifndef OL_INFERENCE_ONLY
#include "gradients/arithmetic.h"
#endif
