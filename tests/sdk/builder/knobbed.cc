// Ops whose results tell which combination of the macro knobs T and N they were built with.
#include <oarlock/op.h>

static_assert(T != 13, "13 is no tile");

void value(ol::In<double> x, ol::Out<double> y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = x[i] * (100 * T + N);
}
void scaled(ol::In<double> x, ol::Out<double> y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = x[i] * (100 * T + N) * ol::knob("scale");
}
#if T == 7
OL_OP(value, "(x: f64[m]) -> (y: f64[m])", value);
#else
OL_OP(value, "(x: f64[n]) -> (y: f64[n])", value);
#endif
OL_GRAD(value, "(grad_y) -> (grad_x)", value);
#if T != 5
OL_VARIANT(value, scaled, scaled);
OL_VARIANT_KNOB(value, scaled, scale, 1, 10);
#endif

// Gives the T of its prepare function, then that of its kernel.
void note_tile(ol::In<double>) { *ol::allocate_prepared<double>(1) = T; }
void packed(ol::In<double>, ol::In<double>, ol::Out<double> y) {
  y[0] = *ol::prepared<double>(), y[1] = T;
}
OL_OP(packed, "(x: f64[n], weight: f64[k]) -> (y: f64[2])", packed);
OL_PREPARE(packed, default, "(weight)", note_tile);

void tiles_shape(ol::Shape, ol::OutShape y) {
  ol::Dims dims;
  dims.push_back(T);
  y.set(dims);
}
void tiles(ol::In<double>, ol::Out<double> y) {
  for (int i = 0; i < T; ++i) y[i] = N;
}
OL_OP(tiles, "(x: f64[n]) -> (y: f64[?])", tiles);
OL_SHAPE(tiles, tiles_shape);

#ifdef __AVX2__
OL_OP(wide, "(x: f64[n]) -> (y: f64[n])", value);
#endif
