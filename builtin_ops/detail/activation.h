// The activations, on vectors: as ops of their own, and fused into the store of a product.
#pragma once

#include <oarlock/op.h>
#include <oarlock/vec.h>

namespace builtin {

template <class T>
OL_VEC_INLINE ol::Vec<T> relu(ol::Vec<T> x) {
  return max(x, T(0));
}

template <class T>
OL_VEC_INLINE ol::Vec<T> leaky_relu(ol::Vec<T> x, T alpha) {
  return select(x < T(0), x * alpha, x);
}

template <class T>
OL_VEC_INLINE ol::Vec<T> sigmoid(ol::Vec<T> x) {
  return T(1) / (T(1) + exp(-x));
}

template <class T>
OL_VEC_INLINE ol::Vec<T> silu(ol::Vec<T> x) {
  return x / (T(1) + exp(-x));
}

// x (1 + erf(x / sqrt 2)) / 2
template <class T>
OL_VEC_INLINE ol::Vec<T> gelu(ol::Vec<T> x) {
  const ol::Vec<T> half = x * T(0.5);
  return fma(erf(x * T(0.7071067811865476)), half, half);
}

// x (1 + tanh u) / 2 = x / (1 + exp(-2u)), with u = sqrt(2 / pi) (x + 0.044715 x^3).
template <class T>
OL_VEC_INLINE ol::Vec<T> gelu_tanh(ol::Vec<T> x) {
  constexpr double kSlope = -2 * 0.7978845608028654;
  return x / (T(1) + exp(x * fma(x * x, T(kSlope * 0.044715), T(kSlope))));
}

template <class T>
OL_VEC_INLINE ol::Vec<T> hard_sigmoid(ol::Vec<T> x, T alpha, T beta) {
  return clamp(fma(x, alpha, beta), T(0), T(1));
}

template <class T>
OL_VEC_INLINE ol::Vec<T> hard_swish(ol::Vec<T> x) {
  return x * hard_sigmoid(x, T(1) / 6, T(0.5));
}

// An activation chosen by attributes. `alpha` and `beta` are the bounds of clip (0 and 6 unless
// given), the slope of leaky_relu (0.01), and the slope and offset of hard_sigmoid (0.2 and 0.5).
template <class T>
class Activation {
 public:
  Activation() = default;
  explicit Activation(ol::Str name, ol::Optional<double> alpha = {},
                      ol::Optional<double> beta = {}) {
    for (const Entry& entry : kEntries) {
      if (name != entry.name) continue;
      kind_ = entry.kind;
      alpha_ = T(alpha.value_or(entry.alpha));
      beta_ = T(beta.value_or(entry.beta));
      return;
    }
    OL_CHECK(false, "there is no activation '", name, "'");
  }

  bool is_none() const { return kind_ == kNone; }

  // Whether `apply_cheap` serves: a micro-kernel can afford that on each of its accumulators.
  bool is_cheap() const { return kind_ <= kClip; }

  OL_VEC_INLINE ol::Vec<T> apply_cheap(ol::Vec<T> x) const {
    return kind_ == kNone ? x : kind_ == kRelu ? relu(x) : clamp(x, alpha_, beta_);
  }

  // Any activation, in place, on `rows` rows of `n` elements that lie `stride` elements apart.
  [[gnu::noinline]] void apply(T* y, int64_t n, int64_t rows = 1, int64_t stride = 0) const {
    using V = ol::Vec<T>;
    const T alpha = alpha_, beta = beta_;
    const auto each = [=](auto function) {
      for (int64_t row = 0; row < rows; ++row) {
        T* const line = y + row * stride;
        ol::for_lanes<T>(n, [&](int64_t i, auto lanes) {
          function(V::load(line + i, lanes)).store(line + i, lanes);
        });
      }
    };
    switch (kind_) {
      case kNone:
        return;
      case kRelu:
        return each([](V x) { return relu(x); });
      case kClip:
        return each([=](V x) { return clamp(x, alpha, beta); });
      case kLeakyRelu:
        return each([=](V x) { return leaky_relu(x, alpha); });
      case kHardSigmoid:
        return each([=](V x) { return hard_sigmoid(x, alpha, beta); });
      case kHardSwish:
        return each([](V x) { return hard_swish(x); });
      case kSigmoid:
        return each([](V x) { return sigmoid(x); });
      case kTanh:
        return each([](V x) { return tanh(x); });
      case kSilu:
        return each([](V x) { return silu(x); });
      case kGelu:
        return each([](V x) { return gelu(x); });
      case kGeluTanh:
        return each([](V x) { return gelu_tanh(x); });
    }
  }

 private:
  enum Kind {
    kNone,
    kRelu,
    kClip,
    kLeakyRelu,
    kHardSigmoid,
    kHardSwish,
    kSigmoid,
    kTanh,
    kSilu,
    kGelu,
    kGeluTanh
  };
  struct Entry {
    const char* name;
    Kind kind;
    double alpha = 0, beta = 0;
  };
  static constexpr Entry kEntries[] = {
      {"none", kNone},
      {"relu", kRelu},
      {"clip", kClip, 0, 6},
      {"leaky_relu", kLeakyRelu, 0.01},
      {"hard_sigmoid", kHardSigmoid, 0.2, 0.5},
      {"hard_swish", kHardSwish},
      {"sigmoid", kSigmoid},
      {"tanh", kTanh},
      {"silu", kSilu},
      {"gelu", kGelu},
      {"gelu_tanh", kGeluTanh},
  };

  Kind kind_ = kNone;
  T alpha_ = 0, beta_ = 0;
};

}  // namespace builtin
