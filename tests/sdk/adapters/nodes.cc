// What an ONNX node can make awkward, beyond tests/op_registry/forms.cc.
#include <oarlock/op.h>

// Inputs after a list, whose dtype decides an output's.
template <class T, class U>
void pick(ol::List<ol::In<T>> xs, ol::In<U> at, bool last, ol::Out<T> y, ol::Out<U> count) {
  const ol::In<T> x = xs[last ? xs.size() - 1 : int64_t(at[0])];
  for (int64_t i = 0; i < y.size(); ++i) y[i] = x[i];
  count[0] = U(xs.size());
}
OL_OP(pick, "(xs: list[T[n]], at: U[], last: bool = False) -> (y: T[n], count: U[])",
      pick<float, int32_t>, pick<double, int64_t>);

// A shape from OL_SHAPE and from attributes, with an absent input before a present one.
void pad(ol::In<float> before, ol::In<float> x, ol::List<int64_t> pads, ol::Str, ol::Out<float> y) {
  for (int64_t i = 0; i < y.size(); ++i) {
    y[i] = i >= pads[0] && i - pads[0] < x.size() ? x[i - pads[0]] : before ? before[0] : 0;
  }
}
void pad_shape(ol::Shape, ol::Shape x, ol::List<int64_t> pads, ol::Str side, ol::OutShape y) {
  y.set({{x.size() + pads[0] + (side == "both" ? pads[1] : 0)}});
}
OL_OP(pad, "(before: f32[] | None, x: f32[n], pads: list[int], side: str = 'left') -> (y: f32[?])",
      pad);
OL_SHAPE(pad, pad_shape);

// Gives the number of times that its prepare function has run.
int64_t preparations = 0;
void count_one(ol::In<float>) { *ol::allocate_prepared<int64_t>(1) = ++preparations; }
void counted(ol::In<float>, ol::In<float>, ol::Out<int64_t> y) { y[0] = *ol::prepared<int64_t>(); }
OL_OP(counted, "(x: f32[n], weight: f32[n]) -> (y: i64[])", counted);
OL_PREPARE(counted, default, "(weight)", count_one);

void target(ol::Out<int64_t> bytes) {
#if defined(__AVX512F__)
  bytes[0] = 64;
#elif defined(__AVX2__)
  bytes[0] = 32;
#else
  bytes[0] = 16;
#endif
}
OL_OP(target, "() -> (bytes: i64[])", target);

void two_lists(ol::List<ol::In<float>>, ol::List<ol::In<float>>, ol::Out<float> y) { y[0] = 0; }
OL_OP(two_lists, "(a: list[f32[?]], b: list[f32[?]]) -> (y: f32[])", two_lists);
