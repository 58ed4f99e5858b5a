// An op that exists on CUDA alone.
#include <oarlock/cuda.h>

using In = ol::In<float>;
using Out = ol::Out<float>;

__global__ void multiply(In a, In b, float scale, Out y) {
  const int64_t i = blockIdx.x * int64_t{blockDim.x} + threadIdx.x;
  if (i < y.size()) y[i] = scale * a[i] * b[i];
}

void square(In x, Out y) { ol::launch(multiply, (y.size() + 63) / 64, 64, 0, x, x, 1.f, y); }
void square_grad(In x, In grad_y, Out grad_x) {
  ol::launch(multiply, (x.size() + 63) / 64, 64, 0, x, grad_y, 2.f, grad_x);
}
OL_OP(square, "(x: f32[...]) -> (y: f32[...])", square);
OL_GRAD(square, "(x, grad_y) -> (grad_x)", square_grad);
