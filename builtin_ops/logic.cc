// Comparisons, boolean logic and `where`. Operands broadcast as in numpy.
#include "detail/dtypes.h"
#include "detail/elementwise/elementwise.h"

namespace builtin {

template <class T>
OL_VEC_INLINE VecOf<T> truth(typename VecOf<T>::Mask mask) {
  return select(mask, VecOf<T>(1), 0);
}

template <class T>
void equal(ol::In<T> a, ol::In<T> b, ol::Out<bool> y) {
  map(a, b, y, [](auto u, auto v) { return truth<T>(u == v); });
}
// `a == b`. ONNX: Equal.
OL_OP(equal, "(a: T[...a], b: T[...b]) -> (y: bool[broadcast(...a, ...b)]) elementwise",
      NUMBERS(equal), equal<bool>);

template <class T>
void less(ol::In<T> a, ol::In<T> b, ol::Out<bool> y) {
  map(a, b, y, [](auto u, auto v) { return truth<T>(u < v); });
}
// `a < b`. ONNX: Less.
OL_OP(less, "(a: T[...a], b: T[...b]) -> (y: bool[broadcast(...a, ...b)]) elementwise",
      NUMBERS(less));

template <class T>
void less_equal(ol::In<T> a, ol::In<T> b, ol::Out<bool> y) {
  map(a, b, y, [](auto u, auto v) { return truth<T>(u <= v); });
}
// `a <= b`. ONNX: LessOrEqual.
OL_OP(less_equal, "(a: T[...a], b: T[...b]) -> (y: bool[broadcast(...a, ...b)]) elementwise",
      NUMBERS(less_equal));

template <class T>
void greater(ol::In<T> a, ol::In<T> b, ol::Out<bool> y) {
  less(b, a, y);
}
// `a > b`. ONNX: Greater.
OL_OP(greater, "(a: T[...a], b: T[...b]) -> (y: bool[broadcast(...a, ...b)]) elementwise",
      NUMBERS(greater));

template <class T>
void greater_equal(ol::In<T> a, ol::In<T> b, ol::Out<bool> y) {
  less_equal(b, a, y);
}
// `a >= b`. ONNX: GreaterOrEqual.
OL_OP(greater_equal, "(a: T[...a], b: T[...b]) -> (y: bool[broadcast(...a, ...b)]) elementwise",
      NUMBERS(greater_equal));

void logical_and(ol::In<bool> a, ol::In<bool> b, ol::Out<bool> y) {
  map(a, b, y, [](auto u, auto v) { return u & v; });
}
// True where both `a` and `b` are true. ONNX: And.
OL_OP(logical_and,
      "(a: bool[...a], b: bool[...b]) -> (y: reuses(a) bool[broadcast(...a, ...b)]) elementwise",
      logical_and);

void logical_or(ol::In<bool> a, ol::In<bool> b, ol::Out<bool> y) {
  map(a, b, y, [](auto u, auto v) { return u | v; });
}
// True where `a` or `b` is true. ONNX: Or.
OL_OP(logical_or,
      "(a: bool[...a], b: bool[...b]) -> (y: reuses(a) bool[broadcast(...a, ...b)]) elementwise",
      logical_or);

void logical_xor(ol::In<bool> a, ol::In<bool> b, ol::Out<bool> y) {
  map(a, b, y, [](auto u, auto v) { return u ^ v; });
}
// True where exactly one of `a` and `b` is true. ONNX: Xor.
OL_OP(logical_xor,
      "(a: bool[...a], b: bool[...b]) -> (y: reuses(a) bool[broadcast(...a, ...b)]) elementwise",
      logical_xor);

void logical_not(ol::In<bool> x, ol::Out<bool> y) {
  map(x, y, kLightGrain, [](VecOf<bool> v) { return v ^ 1; });
}
// True where `x` is false. ONNX: Not.
OL_OP(logical_not, "(x: bool[...]) -> (y: reuses(x) bool[...]) elementwise", logical_not);

// The integer type T stands for every dtype of its size.
template <class T>
void choose(const Tile& tile, const void*) {
  using V = ol::Vec<T>;
  Reader<bool> condition(tile.in[0]);
  Reader<T> a(tile.in[1]), b(tile.in[2]);
  bool spare_truths[VecOf<bool>::size];
  T spare[2][V::size];
  for (int64_t row = 0; row < tile.rows; ++row) {
    condition.next_row(spare_truths), a.next_row(spare[0]), b.next_row(spare[1]);
    store_all<T>(static_cast<T*>(tile.out) + row * tile.n, tile.n, [&](int64_t i, auto lanes) {
      return select(condition.load<V>(i, lanes) == 0, b.load(i, lanes), a.load(i, lanes));
    });
  }
}

// No lane is this wide.
template <>
void choose<SixteenBytes>(const Tile& tile, const void*) {
  char* to = static_cast<char*>(tile.out);
  for (int64_t row = 0; row < tile.rows; ++row) {
    for (int64_t i = 0; i < tile.n; ++i, to += sizeof(SixteenBytes)) {
      const auto chosen = tile.in[tile.in[0].at<uint8_t>(row, i) ? 1 : 2].at<SixteenBytes>(row, i);
      __builtin_memcpy(to, &chosen, sizeof chosen);
    }
  }
}

void where(ol::In<bool> condition, ol::In<ol::Any> a, ol::In<ol::Any> b, ol::Out<ol::Any> y) {
  with_itemsize(y.itemsize(), [&](auto item) {
    for_tiles<3>({condition, a, b}, y, kLightGrain, choose<decltype(item)>);
  });
}
// `a` where `condition` is true, and `b` elsewhere. ONNX: Where.
OL_OP(where,
      "(condition: bool[...c], a: T[...a], b: T[...b])"
      " -> (y: reuses(a) T[broadcast(...c, ...a, ...b)]) elementwise",
      where);

}  // namespace builtin

#ifndef OL_INFERENCE_ONLY
#include "gradients/logic.h"
#endif
