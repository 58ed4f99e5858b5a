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

// `clamp` for bounds that are not NaN, which on x86 saves half of its instructions.
template <class T>
OL_VEC_INLINE ol::Vec<T> clamp_by_numbers(ol::Vec<T> x, ol::Vec<T> low, ol::Vec<T> high) {
#ifdef __SSE2__
  x.raw = low.raw > x.raw ? low.raw : x.raw;
  return ol::Vec<T>(high.raw < x.raw ? high.raw : x.raw);
#else
  return clamp(x, low, high);
#endif
}

// An activation chosen by attributes. `alpha` and `beta` are the bounds of clip (0 and 6 unless
// given), the slope of leaky_relu (0.01), and the slope and offset of hard_sigmoid (0.2 and 0.5).
// Its result is then multiplied by `scale`, and `shift` is added.
template <class T>
class Activation {
 public:
  Activation() = default;
  explicit Activation(ol::Str name, ol::Optional<double> alpha = {}, ol::Optional<double> beta = {},
                      double scale = 1, double shift = 0)
      : scale_(T(scale)), shift_(T(shift)) {
    for (const Entry& entry : kEntries) {
      if (name != entry.name) continue;
      kind_ = entry.kind;
      alpha_ = T(alpha.value_or(entry.alpha));
      beta_ = T(beta.value_or(entry.beta));
      choose_form();
      return;
    }
    OL_CHECK(false, "there is no activation '", name, "'");
  }

  T alpha() const { return alpha_; }
  T beta() const { return beta_; }
  bool is_none() const { return kind_ == kNone && !is_affine(); }

  // Whether `apply_cheap` serves: a micro-kernel can afford that on each of its accumulators.
  bool is_cheap() const { return form_ != kCostly; }

  // each(f) calls f(x) on the vectors that are to change. Does nothing unless `is_cheap`.
  template <class Each>
  OL_VEC_INLINE void apply_cheap(Each each) const {
    using V = ol::Vec<T>;
    if (form_ == kClamp) {
      const V low = low_, high = high_;
      each([&](V& x) { x = clamp_by_numbers(x, low, high); });
    } else if (form_ == kGate) {
      const V low = low_, high = high_, slope = alpha_, offset = beta_, shift = shift_;
      each([&](V& x) { x = fma(x, clamp_by_numbers(fma(x, slope, offset), low, high), shift); });
    }
  }

  // Any activation, in place, on `rows` rows of `n` elements that lie `stride` elements apart.
  [[gnu::noinline]] void apply(T* y, int64_t n, int64_t rows = 1, int64_t stride = 0) const {
    using V = ol::Vec<T>;
    const T alpha = alpha_, beta = beta_, scale = scale_, shift = shift_;
    if (stride == n) n *= rows, rows = 1;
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
        break;
      case kRelu:
        each([](V x) { return relu(x); });
        break;
      case kClip:
        each([=](V x) { return clamp(x, alpha, beta); });
        break;
      case kLeakyRelu:
        each([=](V x) { return leaky_relu(x, alpha); });
        break;
      case kHardSigmoid:
        each([=](V x) { return hard_sigmoid(x, alpha, beta); });
        break;
      case kHardSwish:
        each([](V x) { return hard_swish(x); });
        break;
      case kSigmoid:
        each([](V x) { return sigmoid(x); });
        break;
      case kTanh:
        each([](V x) { return tanh(x); });
        break;
      case kSilu:
        each([](V x) { return silu(x); });
        break;
      case kGelu:
        each([](V x) { return gelu(x); });
        break;
      case kGeluTanh:
        each([](V x) { return gelu_tanh(x); });
        break;
    }
    if (is_affine()) each([=](V x) { return fma(x, scale, shift); });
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

  // A clamp is clamp(x, low, high), and a gate x * clamp(alpha * x + beta, low, high) + shift.
  enum Form { kCostly, kClamp, kGate };

  bool is_affine() const { return scale_ != 1 || shift_ != 0; }

  void choose_form() {
    if (kind_ == kRelu) alpha_ = 0, beta_ = T(__builtin_inf());
    if ((kind_ == kRelu || kind_ == kClip) && alpha_ <= beta_ && !is_affine()) {
      form_ = kClamp, low_ = alpha_, high_ = beta_;
    } else if (kind_ == kHardSwish && scale_ != 0 && scale_ - scale_ == 0) {
      form_ = kGate, alpha_ = scale_ / 6, beta_ = scale_ / 2;
      (scale_ < 0 ? low_ : high_) = scale_;
    }
  }

  Kind kind_ = kNone;
  Form form_ = kCostly;
  T alpha_ = 0, beta_ = 0, scale_ = 1, shift_ = 0, low_ = 0, high_ = 0;
};

}  // namespace builtin
