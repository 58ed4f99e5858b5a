// An activation that learns: x * sigmoid(beta * x), with a beta for each channel.
#include <oarlock/op.h>
#include <oarlock/vec.h>

namespace {

template <class T>
ol::Vec<T> sigmoid(ol::Vec<T> x) {
  return T(1) / (T(1) + exp(-x));
}

template <class T>
void swish(ol::In<T> x, ol::In<T> beta, ol::Out<T> y) {
  using V = ol::Vec<T>;
  const int64_t c = x.dim(-1);
  ol::parallel_for(x.rows(), /*grain=*/1 + 4096 / c, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      ol::for_lanes<T>(c, [&](int64_t i, auto lanes) {
        const V v = V::load(&x[row * c + i], lanes);
        (v * sigmoid(v * V::load(&beta[i], lanes))).store(&y[row * c + i], lanes);
      });
    }
  });
}

// With s = sigmoid(beta x): dy/dx = s + beta x s (1 - s), and dy/dbeta = x^2 s (1 - s). Threads
// share out channels, so that each sum over the rows has one owner.
template <class T>
void swish_grad(ol::In<T> x, ol::In<T> beta, ol::In<T> grad_y, ol::Out<T> grad_x,
                ol::Out<T> grad_beta) {
  using V = ol::Vec<T>;
  const int64_t c = x.dim(-1), rows = x.rows();
  ol::parallel_for(c, /*grain=*/64, [&](int64_t begin, int64_t end) {
    ol::for_lanes<T>(end - begin, [&](int64_t i, auto lanes) {
      const V b = V::load(&beta[begin + i], lanes);
      V total;
      for (int64_t row = 0; row < rows; ++row) {
        const int64_t at = row * c + begin + i;
        const V v = V::load(&x[at], lanes), g = V::load(&grad_y[at], lanes);
        const V s = sigmoid(v * b), bend = v * s * (T(1) - s);
        (g * fma(b, bend, s)).store(&grad_x[at], lanes);
        total += g * v * bend;
      }
      total.store(&grad_beta[begin + i], lanes);
    });
  });
}

}  // namespace

OL_OP(swish, "(x: T[..., c], beta: T[c]) -> (y: T[..., c])", swish<float>, swish<double>);
OL_GRAD(swish, "(x, beta, grad_y) -> (grad_x, grad_beta)", swish_grad<float>, swish_grad<double>);
