// The list of activations, with the formula and the gradient of each. The fused ops' schemas and
// kernels on the CPU and on CUDA, the `elementwise` op and the graph passes all come from it.
#pragma once

#include "numbers.h"

#ifndef OL_CUDA
#include <oarlock/vec.h>
#endif

// X(name, cost, defaults of alpha and beta). A heavy one calls exp or the like, and a light one
// doesn't. catalog.py reads these lines too.
// clang-format off
#define ACTIVATIONS(X)                \
  X(relu, kLight, {})                 \
  X(clip, kLight, {0, 6})             \
  X(leaky_relu, kLight, {0.01})       \
  X(hard_sigmoid, kLight, {0.2, 0.5}) \
  X(hard_swish, kLight, {})           \
  X(sigmoid, kHeavy, {})              \
  X(tanh, kHeavy, {})                 \
  X(silu, kHeavy, {})                 \
  X(gelu, kHeavy, {})                 \
  X(gelu_tanh, kHeavy, {})
// clang-format on

// For a schema's condition: "('none', 'relu', ...)".
#define ACTIVATION_NAMES "('none'" ACTIVATIONS(QUOTED_ACTIVATION) ")"
#define QUOTED_ACTIVATION(name, ...) ", '" #name "'"

namespace builtin::activations {

// A formula works on a Value: a vector on the CPU, and one number on CUDA.
#ifdef OL_CUDA
template <class T>
using Value = T;
KERNEL_INLINE float select(bool condition, float a, float b) { return condition ? a : b; }
KERNEL_INLINE float max(float x, float low) { return x > low || x != x ? x : low; }
KERNEL_INLINE float min(float x, float high) { return x < high || x != x ? x : high; }
KERNEL_INLINE float clamp(float x, float low, float high) { return min(max(x, low), high); }
KERNEL_INLINE float abs(float x) { return fabsf(x); }
KERNEL_INLINE float fma(float a, float b, float c) { return fmaf(a, b, c); }
KERNEL_INLINE float exp(float x) { return expf(x); }
KERNEL_INLINE float log(float x) { return logf(x); }
KERNEL_INLINE float erf(float x) { return erff(x); }
KERNEL_INLINE float tanh(float x) { return tanhf(x); }
#else
template <class T>
using Value = ol::Vec<T>;
using ol::tanh;
#endif

// NAME(x) is an activation, and NAME_grad(x, g) is g times its derivative at x. At a kink, the
// derivative is that of the flat side, if there is one.
template <class T>
struct Formulas {
  using V = Value<T>;
  T alpha = 0, beta = 0;

  KERNEL_INLINE V relu(V x) const { return max(x, T(0)); }
  KERNEL_INLINE V relu_grad(V x, V g) const { return select(x <= T(0), T(0), g); }

  KERNEL_INLINE V clip(V x) const { return clamp(x, alpha, beta); }
  KERNEL_INLINE V clip_grad(V x, V g) const { return select((x <= alpha) | (x >= beta), T(0), g); }

  KERNEL_INLINE V leaky_relu(V x) const { return select(x < T(0), x * alpha, x); }
  KERNEL_INLINE V leaky_relu_grad(V x, V g) const { return select(x > T(0), g, g * alpha); }

  KERNEL_INLINE V hard_sigmoid(V x) const { return clamp(fma(x, alpha, beta), T(0), T(1)); }
  KERNEL_INLINE V hard_sigmoid_grad(V x, V g) const {
    return Formulas{0, 1}.clip_grad(fma(x, alpha, beta), g * alpha);
  }

  KERNEL_INLINE V hard_swish(V x) const { return x * Formulas{T(1) / 6, T(0.5)}.hard_sigmoid(x); }
  KERNEL_INLINE V hard_swish_grad(V x, V g) const {
    return select(x <= T(-3), T(0), select(x >= T(3), g, g * fma(x, T(1) / 3, T(0.5))));
  }

  KERNEL_INLINE V sigmoid(V x) const { return T(1) / (T(1) + exp(-x)); }
  KERNEL_INLINE V sigmoid_grad(V x, V g) const { return g * Logistic(x).slope; }

  KERNEL_INLINE V tanh(V x) const { return activations::tanh(x); }
  KERNEL_INLINE V tanh_grad(V x, V g) const { return g * T(4) * Logistic(x + x).slope; }

  KERNEL_INLINE V silu(V x) const { return x / (T(1) + exp(-x)); }
  KERNEL_INLINE V silu_grad(V x, V g) const { return g * gated_slope(x, x); }

  // x Phi(x), whose derivative is Phi(x) + x phi(x), of the normal distribution.
  KERNEL_INLINE V gelu(V x) const {
    const V half = x * T(0.5);
    return fma(erf(x * T(kSqrtHalf)), half, half);
  }
  KERNEL_INLINE V gelu_grad(V x, V g) const {
    const V density = exp(x * x * T(-0.5)) * T(kSqrt2OverPi / 2);
    return g * fma(x, density, fma(erf(x * T(kSqrtHalf)), T(0.5), T(0.5)));
  }

  // x (1 + tanh(u / 2)) / 2 = x sigmoid(u), with u = 2 sqrt(2 / pi) (x + 0.044715 x^3).
  KERNEL_INLINE V gelu_tanh(V x) const {
    return x / (T(1) + exp(x * fma(x * x, T(-kCubic), T(-kLinear))));
  }
  KERNEL_INLINE V gelu_tanh_grad(V x, V g) const {
    return g * gated_slope(x * fma(x * x, T(kCubic), T(kLinear)),
                           x * fma(x * x, T(3 * kCubic), T(kLinear)));
  }

 private:
  static constexpr double kSqrtHalf = 0.7071067811865476, kSqrt2OverPi = 0.7978845608028654;
  static constexpr double kLinear = 2 * kSqrt2OverPi, kCubic = kLinear * 0.044715;

  // s and s (1 - s) for s = sigmoid(x), from an exponential that cannot overflow.
  struct Logistic {
    V value, slope;

    KERNEL_INLINE explicit Logistic(V x) {
      const V e = exp(-abs(x)), larger = T(1) / (T(1) + e), smaller = e * larger;
      value = select(x < T(0), smaller, larger), slope = smaller * larger;
    }
  };

  // (x sigmoid(u))' = s + x u' s (1 - s). Where the slope has underflowed, x u' may have
  // overflowed.
  static KERNEL_INLINE V gated_slope(V u, V x_du) {
    const Logistic s(u);
    return select(s.slope == T(0), s.value, fma(x_du, s.slope, s.value));
  }
};

#define ENUMERATOR(name, ...) name,
enum class Kind { ACTIVATIONS(ENUMERATOR) none };
#undef ENUMERATOR

enum Cost { kLight, kHeavy };

struct Defaults {
  constexpr Defaults() = default;
  constexpr Defaults(double a, double b = 0) : has_parameters(true), alpha(a), beta(b) {}
  bool has_parameters = false;
  double alpha = 0, beta = 0;
};

struct Row {
  const char* name;
  Kind kind;
  Defaults defaults;
};

#define ROW(name, cost, ...) {#name, Kind::name, __VA_ARGS__},
inline constexpr Row kRows[] = {ACTIVATIONS(ROW){"none", Kind::none, {}}};
#undef ROW

// What an op's attributes `activation`, `alpha` and `beta` choose.
template <class T>
struct Choice {
  Kind kind = Kind::none;
  Formulas<T> formulas;
};

template <class T>
Choice<T> choose(const char* name, ol::Optional<double> alpha, ol::Optional<double> beta) {
  for (const Row& row : kRows) {
    if (__builtin_strcmp(name, row.name)) continue;
    return {row.kind, {T(alpha.value_or(row.defaults.alpha)), T(beta.value_or(row.defaults.beta))}};
  }
  OL_CHECK(false, "there is no activation '", name, "'");
  return {};
}

}  // namespace builtin::activations
