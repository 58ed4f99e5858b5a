// Comparisons, boolean logic and choosing, on operands that broadcast.
#include "detail/dtypes.h"
#include "detail/elementwise.h"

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
OL_OP(equal, "(a: T[...a], b: T[...b]) -> (y: bool[broadcast(...a, ...b)])", NUMBERS(equal),
      equal<bool>);

template <class T>
void less(ol::In<T> a, ol::In<T> b, ol::Out<bool> y) {
  map(a, b, y, [](auto u, auto v) { return truth<T>(u < v); });
}
// `a < b`. ONNX: Less.
OL_OP(less, "(a: T[...a], b: T[...b]) -> (y: bool[broadcast(...a, ...b)])", NUMBERS(less));

template <class T>
void less_equal(ol::In<T> a, ol::In<T> b, ol::Out<bool> y) {
  map(a, b, y, [](auto u, auto v) { return truth<T>(u <= v); });
}
// `a <= b`. ONNX: LessOrEqual.
OL_OP(less_equal, "(a: T[...a], b: T[...b]) -> (y: bool[broadcast(...a, ...b)])",
      NUMBERS(less_equal));

template <class T>
void greater(ol::In<T> a, ol::In<T> b, ol::Out<bool> y) {
  less(b, a, y);
}
// `a > b`. ONNX: Greater.
OL_OP(greater, "(a: T[...a], b: T[...b]) -> (y: bool[broadcast(...a, ...b)])", NUMBERS(greater));

template <class T>
void greater_equal(ol::In<T> a, ol::In<T> b, ol::Out<bool> y) {
  less_equal(b, a, y);
}
// `a >= b`. ONNX: GreaterOrEqual.
OL_OP(greater_equal, "(a: T[...a], b: T[...b]) -> (y: bool[broadcast(...a, ...b)])",
      NUMBERS(greater_equal));

void logical_and(ol::In<bool> a, ol::In<bool> b, ol::Out<bool> y) {
  map(a, b, y, [](auto u, auto v) { return u & v; });
}
// Whether both are true. ONNX: And.
OL_OP(logical_and, "(a: bool[...a], b: bool[...b]) -> (y: reuses(a) bool[broadcast(...a, ...b)])",
      logical_and);

void logical_or(ol::In<bool> a, ol::In<bool> b, ol::Out<bool> y) {
  map(a, b, y, [](auto u, auto v) { return u | v; });
}
// Whether either is true. ONNX: Or.
OL_OP(logical_or, "(a: bool[...a], b: bool[...b]) -> (y: reuses(a) bool[broadcast(...a, ...b)])",
      logical_or);

void logical_xor(ol::In<bool> a, ol::In<bool> b, ol::Out<bool> y) {
  map(a, b, y, [](auto u, auto v) { return u ^ v; });
}
// Whether exactly one is true. ONNX: Xor.
OL_OP(logical_xor, "(a: bool[...a], b: bool[...b]) -> (y: reuses(a) bool[broadcast(...a, ...b)])",
      logical_xor);

void logical_not(ol::In<bool> x, ol::Out<bool> y) {
  map(x, y, kLightGrain, [](VecOf<bool> v) { return v ^ 1; });
}
// Whether `x` is false. ONNX: Not.
OL_OP(logical_not, "(x: bool[...]) -> (y: reuses(x) bool[...])", logical_not);

// The integer type T stands for every dtype of its size.
template <class T>
void choose(const Stream* in, void* out, int64_t n, const void*) {
  using V = ol::Vec<T>;
  const Stream condition = in[0], a = in[1], b = in[2];
  ol::for_lanes<T>(n, [&](int64_t i, auto lanes) {
    const auto is_false = V::load(condition.at<bool>(i), lanes) == 0;
    select(is_false, V::load(b.at<T>(i), lanes), V::load(a.at<T>(i), lanes))
        .store(static_cast<T*>(out) + i, lanes);
  });
}

void where(ol::In<bool> condition, ol::In<ol::Any> a, ol::In<ol::Any> b, ol::Out<ol::Any> y) {
  with_itemsize(y.itemsize(), [&](auto item) {
    map_runs<3>({condition, a, b}, y, y.data(), sizeof item, kLightGrain, choose<decltype(item)>);
  });
}
// `a` where the condition holds, and `b` elsewhere. ONNX: Where.
OL_OP(where,
      "(condition: bool[...c], a: T[...a], b: T[...b])"
      " -> (y: reuses(a) T[broadcast(...c, ...a, ...b)])",
      where);

}  // namespace builtin
