// Ops with kernels for only some of the dtypes that autocast mixes.
#include <oarlock/op.h>

template <class T>
void scale(ol::In<T> x, ol::In<T> w, ol::Out<T> y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = T(float(x[i]) * float(w[i % w.size()]));
}
void scale_grad(ol::In<float> x, ol::In<float> w, ol::In<float> grad_y, ol::Out<float> grad_x,
                ol::Out<float> grad_w) {
  for (int64_t j = 0; j < w.size(); ++j) grad_w[j] = 0;
  for (int64_t i = 0; i < x.size(); ++i) {
    grad_x[i] = grad_y[i] * w[i % w.size()];
    grad_w[i % w.size()] += grad_y[i] * x[i];
  }
}

OL_OP(fixed, "(x: f32[..., n], w: f32[n]) -> (y: f32[..., n])", scale<float>);
OL_GRAD(fixed, "(x, w, grad_y) -> (grad_x, grad_w)", scale_grad);

OL_OP(single, "(x: T[..., n], w: T[n]) -> (y: T[..., n])", scale<float>);
OL_GRAD(single, "(x, w, grad_y) -> (grad_x, grad_w)", scale_grad);

// Its gradient has fewer kernels than it has.
OL_OP(generic, "(x: T[..., n], w: T[n]) -> (y: T[..., n])", scale<float>, scale<double>,
      scale<ol::bf16>, scale<ol::f16>);
OL_GRAD(generic, "(x, w, grad_y) -> (grad_x, grad_w)", scale_grad);

// Its gradient sees T only as a dtype to give.
template <class T>
void total(ol::In<T> x, ol::Out<float> y) {
  y[0] = 0;
  for (int64_t i = 0; i < x.size(); ++i) y[0] += float(x[i]);
}
void total_grad(ol::In<float> grad_y, ol::Shape, ol::Out<float> grad_x) {
  for (int64_t i = 0; i < grad_x.size(); ++i) grad_x[i] = grad_y[0];
}
OL_OP(total, "(x: T[n]) -> (y: f32[])", total<float>, total<ol::bf16>);
OL_GRAD(total, "(grad_y, shape(x)) -> (grad_x)", total_grad);

OL_OP(narrow, "(x: T[..., n], w: T[n]) -> (y: T[..., n])", scale<ol::bf16>, scale<ol::f16>);

template <class T>
void store(ol::InOut<T> cache, ol::In<T> x) {
  cache[0] = x[0];
}
OL_OP(store, "(cache: mut T[n], x: T[1]) -> ()", store<float>, store<ol::bf16>);
OL_OP(store_f32, "(cache: mut f32[n], x: f32[1]) -> ()", store<float>);
OL_OP(store_bf16, "(cache: mut bf16[n], x: bf16[1]) -> ()", store<ol::bf16>);
