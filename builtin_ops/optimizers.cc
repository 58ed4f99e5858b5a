// Optimiser steps, which update a parameter in place as PyTorch's optimisers do. Each first
// multiplies the gradient by `grad_scale`, so gradient clipping needs no extra pass over memory.
#include "detail/dtypes.h"
#include "detail/reduction/column_sums.h"

namespace builtin {

constexpr int64_t kGrain = 1 << 14;

// State that decays towards zero would pass through the subnormals, where arithmetic is slow.
template <class T>
OL_VEC_INLINE ol::Vec<T> flushed(ol::Vec<T> x) {
  return select(abs(x) < T(sizeof(T) == 4 ? __FLT_MIN__ : __DBL_MIN__), T(0), x);
}

// What weight decay acts on. An infinity stays as it is, where even `0 * inf` would make it NaN.
template <class T>
OL_VEC_INLINE ol::Vec<T> decaying(ol::Vec<T> x) {
  return select(abs(x) < T(__builtin_inf()), x, T(0));
}

template <class T>
void sgd_step(ol::InOut<T> param, ol::In<T> grad, ol::InOut<T> velocity, double lr, double momentum,
              double weight_decay, bool nesterov, double grad_scale) {
  using V = ol::Vec<T>;
  ol::parallel_for(param.size(), kGrain, [=](int64_t begin, int64_t end) {
    T *const p = &param[begin], *const v = velocity ? &velocity[begin] : nullptr;
    const T* const from = &grad[begin];
    const T rate = T(lr), keep = T(momentum), decay = T(weight_decay), scale = T(grad_scale);
    ol::for_lanes<T>(end - begin, [=](int64_t i, auto lanes) {
      const V value = V::load(p + i, lanes);
      V g = fma(decaying(value), decay, V::load(from + i, lanes) * scale);
      if (v) {
        const V moved = flushed(fma(V::load(v + i, lanes), keep, g));
        moved.store(v + i, lanes);
        g = nesterov ? fma(moved, keep, g) : moved;
      }
      fma(g, -rate, value).store(p + i, lanes);
    });
  });
}
// One step of stochastic gradient descent. With `g = grad + weight_decay * param`, it sets
// `velocity = momentum * velocity + g` and then `param -= lr * velocity`. With `nesterov`, the step
// uses `g + momentum * velocity` in place of `velocity`. If there is no `velocity`, it uses `g`.
// Weight decay skips infinite elements.
OL_OP(sgd_step,
      "(param: mut T[...], grad: T[...], velocity: mut T[...] | None = None, lr: float = 0.01,"
      " momentum: float = 0, weight_decay: float = 0, nesterov: bool = False,"
      " grad_scale: float = 1) -> () where lr >= 0, momentum >= 0, weight_decay >= 0",
      FLOATS(sgd_step));

template <class T>
void adam_step(ol::InOut<T> param, ol::In<T> grad, ol::InOut<T> mean, ol::InOut<T> square,
               int64_t step, double lr, double beta1, double beta2, double eps, double weight_decay,
               bool decoupled, double grad_scale) {
  using V = ol::Vec<T>;
  const T rate = T(lr / (1 - __builtin_pow(beta1, double(step))));
  const T unbias = T(1 / __builtin_sqrt(1 - __builtin_pow(beta2, double(step))));
  ol::parallel_for(param.size(), kGrain / 2, [=](int64_t begin, int64_t end) {
    T *const p = &param[begin], *const m = &mean[begin], *const s = &square[begin];
    const T* const from = &grad[begin];
    const T decay = decoupled ? 0 : T(weight_decay), shrink = decoupled ? T(lr * weight_decay) : 0;
    const T keep1 = T(beta1), take1 = T(1 - beta1), keep2 = T(beta2), take2 = T(1 - beta2);
    const T scale = T(grad_scale), floor = T(eps);
    ol::for_lanes<T>(end - begin, [=](int64_t i, auto lanes) {
      const V value = V::load(p + i, lanes), finite = decaying(value);
      const V g = fma(finite, decay, V::load(from + i, lanes) * scale);
      const V first = flushed(fma(V::load(m + i, lanes), keep1, g * take1));
      const V second = flushed(fma(V::load(s + i, lanes), keep2, g * g * take2));
      first.store(m + i, lanes), second.store(s + i, lanes);
      (value - fma(first / fma(sqrt(second), unbias, floor), rate, finite * shrink))
          .store(p + i, lanes);
    });
  });
}
// One step of Adam. `step` is the number of this step, counted from 1. `mean` and `square` are the
// running means of the gradient and of its square. Weight decay is added to the gradient. With
// `decoupled` it is applied to the parameter instead, as in AdamW. It skips infinite elements.
OL_OP(adam_step,
      "(param: mut T[...], grad: T[...], mean: mut T[...], square: mut T[...], step: int,"
      " lr: float = 0.001, beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-8,"
      " weight_decay: float = 0, decoupled: bool = False, grad_scale: float = 1) -> ()"
      " where step >= 1, lr >= 0, 0 <= beta1 < 1, 0 <= beta2 < 1, eps >= 0, weight_decay >= 0",
      FLOATS(adam_step));

template <class T>
void global_norm(ol::List<ol::In<T>> xs, ol::Out<T> norm) {
  using V = ol::Vec<double>;
  double total = 0;
  for (const ol::In<T> x : xs) {
    double squares;
    column_sums(x.size(), 1, 1, &squares, [=](int64_t begin, int64_t end, double* sum) {
      V sums;
      ol::for_lanes<double>(end - begin, [&](int64_t i, auto lanes) {
        const V v = V::load(&x[begin + i], lanes);
        sums += v * v;
      });
      *sum = reduce_sum(sums);
    });
    total += squares;
  }
  norm[0] = T(__builtin_sqrt(total));
}
// The Euclidean (L2) norm of the elements of all the tensors together. The sum is in float64.
OL_OP(global_norm, "(xs: list[T[?]]) -> (norm: T[]) where len(xs) >= 1", FLOATS(global_norm));

}  // namespace builtin
