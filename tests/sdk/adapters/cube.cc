// An op whose gradient has a gradient of its own.
#include <oarlock/op.h>

using In = ol::In<double>;
using Out = ol::Out<double>;

void cube(In x, Out y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = x[i] * x[i] * x[i];
}
void cube_grad(In x, In grad_y, Out grad_x) {
  for (int64_t i = 0; i < x.size(); ++i) grad_x[i] = 3 * x[i] * x[i] * grad_y[i];
}
void cube_grad_grad(In x, In grad_y, In upstream, Out by_x, Out by_grad_y) {
  for (int64_t i = 0; i < x.size(); ++i) {
    by_x[i] = 6 * x[i] * grad_y[i] * upstream[i];
    by_grad_y[i] = 3 * x[i] * x[i] * upstream[i];
  }
}
OL_OP(cube, "(x: f64[...]) -> (y: f64[...])", cube);
OL_GRAD(cube, "(x, grad_y) -> (grad_x)", cube_grad);
OL_GRAD(cube_grad, "(x, grad_y, grad_grad_x) -> (grad_x, grad_grad_y)", cube_grad_grad);

// One whose gradient reads its output, so that a second derivative passes through that.
void exponential(In x, Out y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = __builtin_exp(x[i]);
}
void exponential_grad(In y, In grad_y, Out grad_x) {
  for (int64_t i = 0; i < y.size(); ++i) grad_x[i] = y[i] * grad_y[i];
}
void exponential_grad_grad(In y, In grad_y, In upstream, Out by_y, Out by_grad_y) {
  exponential_grad(grad_y, upstream, by_y);
  exponential_grad(y, upstream, by_grad_y);
}
OL_OP(exponential, "(x: f64[...]) -> (y: f64[...])", exponential);
OL_GRAD(exponential, "(y, grad_y) -> (grad_x)", exponential_grad);
OL_GRAD(exponential_grad, "(y, grad_y, grad_grad_x) -> (grad_y, grad_grad_y)",
        exponential_grad_grad);

// A view with a gradient that is not the view's.
void reversal_grad(In grad_y, Out grad_x) {
  for (int64_t i = 0; i < grad_x.size(); ++i) grad_x[i] = -grad_y[i];
}
OL_OP(reversal, "(x: f64[...]) -> (y: view(x) f64[...])");
OL_GRAD(reversal, "(grad_y) -> (grad_x)", reversal_grad);
