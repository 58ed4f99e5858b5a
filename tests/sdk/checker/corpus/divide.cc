// Broadcasts, and sums its gradients back.
#include <oarlock/op.h>

int64_t source(ol::Shape from, ol::Shape to, int64_t flat) {
  int64_t offset = 0, stride = 1;
  for (int axis = -1; axis >= -from.rank(); --axis) {
    if (from.dim(axis) != 1) offset += flat % to.dim(axis) * stride;
    stride *= from.dim(axis);
    flat /= to.dim(axis);
  }
  return offset;
}

template <class T>
void forward(ol::In<T> a, ol::In<T> b, ol::Out<T> c) {
  for (int64_t i = 0; i < c.size(); ++i) c[i] = a[source(a, c, i)] / b[source(b, c, i)];
}

template <class T>
void backward(ol::In<T> b, ol::In<T> c, ol::In<T> g, ol::Out<T> da, ol::Out<T> db) {
  for (int64_t i = 0; i < da.size(); ++i) da[i] = 0;
  for (int64_t i = 0; i < db.size(); ++i) db[i] = 0;
  for (int64_t i = 0; i < g.size(); ++i) {
    const T share = g[i] / b[source(b, c, i)];
    da[source(da, c, i)] += share;
    db[source(db, c, i)] -= share * c[i];
  }
}

OL_OP(divide, "(a: T[...a], b: T[...b]) -> (c: T[broadcast(...a, ...b)])", forward<float>,
      forward<double>);
OL_GRAD(divide, "(b, c, grad_c) -> (grad_a, grad_b)", backward<float>, backward<double>);
