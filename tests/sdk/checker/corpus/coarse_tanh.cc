// tanh to 13 bits, as a table would give it.
#include <oarlock/op.h>

#include <cmath>

float lookup(float x) { return std::round(std::tanh(x) * 8192) / 8192; }

void coarse_tanh(ol::In<float> x, ol::Out<float> y) {
  for (int64_t i = 0; i < y.size(); ++i) y[i] = lookup(x[i]);
}

void coarse_tanh_grad(ol::In<float> x, ol::In<float> g, ol::Out<float> dx) {
  for (int64_t i = 0; i < x.size(); ++i) dx[i] = g[i] * (1 - lookup(x[i]) * lookup(x[i]));
}

OL_OP(coarse_tanh, "(x: f32[n]) -> (y: f32[n])", coarse_tanh);
OL_GRAD(coarse_tanh, "(x, grad_y) -> (grad_x)", coarse_tanh_grad);
