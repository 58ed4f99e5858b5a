// The derivatives of the activations in detail/activation.h. At a kink, a flat side is preferred.
#pragma once

#include "../detail/activation.h"
#include "../detail/elementwise/elementwise.h"

namespace builtin {

// grad_x = chain(at, grad_y) on vectors, where `at` is an input or an output of the forward op.
template <class T, class F>
void chain_rule(const T* at, const T* grad_y, T* grad_x, int64_t n, int64_t grain, F chain) {
  ol::parallel_for(n, grain, [=](int64_t begin, int64_t end) {
    using V = ol::Vec<T>;
    const T *const from = at + begin, *const upstream = grad_y + begin;
    T* const to = grad_x + begin;
    ol::for_lanes<T>(end - begin, [=](int64_t i, auto lanes) {
      V(chain(V::load(from + i, lanes), V::load(upstream + i, lanes))).store(to + i, lanes);
    });
  });
}

template <class T, class F>
void chain_rule(ol::In<T> at, ol::In<T> grad_y, ol::Out<T> grad_x, int64_t grain, F chain) {
  chain_rule(at.data(), grad_y.data(), grad_x.data(), at.size(), grain, chain);
}

namespace chain {

template <class T>
OL_VEC_INLINE ol::Vec<T> relu(ol::Vec<T> x, ol::Vec<T> g) {
  return select(x <= T(0), T(0), g);
}

template <class T>
OL_VEC_INLINE ol::Vec<T> leaky_relu(ol::Vec<T> x, ol::Vec<T> g, T alpha) {
  return select(x > T(0), g, g * alpha);
}

template <class T>
OL_VEC_INLINE ol::Vec<T> between(ol::Vec<T> x, ol::Vec<T> g, T low, T high) {
  return select((x <= low) | (x >= high), T(0), g);
}

template <class T>
OL_VEC_INLINE ol::Vec<T> hard_sigmoid(ol::Vec<T> x, ol::Vec<T> g, T alpha, T beta) {
  return between(fma(x, alpha, beta), g * alpha, T(0), T(1));
}

template <class T>
OL_VEC_INLINE ol::Vec<T> hard_swish(ol::Vec<T> x, ol::Vec<T> g) {
  return select(x <= T(-3), T(0), select(x >= T(3), g, g * fma(x, T(1) / 3, T(0.5))));
}

// s and s (1 - s) for s = sigmoid(x), from an exponential that cannot overflow.
template <class T>
struct Logistic {
  ol::Vec<T> value, slope;

  OL_VEC_INLINE explicit Logistic(ol::Vec<T> x) {
    const ol::Vec<T> e = exp(-abs(x)), larger = T(1) / (T(1) + e), smaller = e * larger;
    value = select(x < T(0), smaller, larger), slope = smaller * larger;
  }
};

// (x sigmoid(u))' = s + x u' s (1 - s). Where the slope has underflowed, x u' may have overflowed.
template <class T>
OL_VEC_INLINE ol::Vec<T> gated(ol::Vec<T> u, ol::Vec<T> x_du, ol::Vec<T> g) {
  const Logistic<T> s(u);
  return g * select(s.slope == T(0), s.value, fma(x_du, s.slope, s.value));
}

template <class T>
OL_VEC_INLINE ol::Vec<T> gelu_tanh(ol::Vec<T> x, ol::Vec<T> g) {
  constexpr double kSlope = 2 * 0.7978845608028654, kCubic = kSlope * 0.044715;
  return gated(x * fma(x * x, T(kCubic), T(kSlope)), x * fma(x * x, T(3 * kCubic), T(kSlope)), g);
}

// Phi(x) + x phi(x), of the normal distribution.
template <class T>
OL_VEC_INLINE ol::Vec<T> gelu(ol::Vec<T> x, ol::Vec<T> g) {
  const ol::Vec<T> density = exp(x * x * T(-0.5)) * T(0.3989422804014327);
  return g * fma(x, density, fma(erf(x * T(0.7071067811865476)), T(0.5), T(0.5)));
}

}  // namespace chain

// Replaces the n inputs of a fused activation, in z, by the gradient by them.
template <class T>
void chain_through(ol::Str name, const Activation<T>& activation, T* z, const T* grad_y,
                   int64_t n) {
  using V = ol::Vec<T>;
  const T alpha = activation.alpha(), beta = activation.beta();
  // Through a pointer, so that the loop is compiled once.
  using Chain = V (*)(V x, V g, T alpha, T beta);
  const struct {
    const char* name;
    Chain chain;
  } entries[] = {
      {"relu", [](V x, V g, T, T) { return chain::relu(x, g); }},
      {"clip", [](V x, V g, T a, T b) { return chain::between(x, g, a, b); }},
      {"leaky_relu", [](V x, V g, T a, T) { return chain::leaky_relu(x, g, a); }},
      {"hard_sigmoid", [](V x, V g, T a, T b) { return chain::hard_sigmoid(x, g, a, b); }},
      {"hard_swish", [](V x, V g, T, T) { return chain::hard_swish(x, g); }},
      {"sigmoid", [](V x, V g, T, T) { return g * chain::Logistic<T>(x).slope; }},
      {"tanh", [](V x, V g, T, T) { return g * T(4) * chain::Logistic<T>(x + x).slope; }},
      {"silu", [](V x, V g, T, T) { return chain::gated(x, x, g); }},
      {"gelu", [](V x, V g, T, T) { return chain::gelu(x, g); }},
      {"gelu_tanh", [](V x, V g, T, T) { return chain::gelu_tanh(x, g); }},
  };
  for (const auto& entry : entries) {
    if (name != entry.name) continue;
    return chain_rule<T>(z, grad_y, z, n, kHeavyGrain,
                         [=](V x, V g) { return entry.chain(x, g, alpha, beta); });
  }
  OL_CHECK(false, "the activation '", name, "' has no gradient");
}

}  // namespace builtin
