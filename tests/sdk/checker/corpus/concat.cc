// Any dtype, a list, and a shape function.
#include <oarlock/op.h>

#include <cstring>

void shape(ol::List<ol::Shape> xs, int64_t axis, ol::OutShape y) {
  ol::Dims dims(xs[0]);
  for (int64_t i = 1; i < xs.size(); ++i) dims[axis] += xs[i].dim(axis);
  y.set(dims);
}

void forward(ol::List<ol::In<ol::Any>> xs, int64_t axis, ol::Out<ol::Any> y) {
  const int64_t first = axis < 0 ? axis + y.rank() : axis;
  int64_t outer = 1;
  for (int64_t i = 0; i < first; ++i) outer *= y.dim(i);
  unsigned char* out = y.data();
  for (int64_t i = 0; i < outer; ++i) {
    for (const auto x : xs) {
      const int64_t bytes = x.size() / outer * x.itemsize();
      std::memcpy(out, x.data() + i * bytes, bytes);
      out += bytes;
    }
  }
}

OL_OP(concat, "(xs: list[T[?]], axis: int = 0) -> (y: T[?]) where len(xs) >= 1", forward);
OL_SHAPE(concat, shape);
