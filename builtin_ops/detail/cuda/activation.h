// The activations in kernels, and the end of a product. The formulas are those of activation.h.
#pragma once

#include "grid.h"
#include "numbers.h"

namespace builtin::cuda {

// One kernel serves them all: a branch that every thread takes costs next to nothing.
class Activation {
 public:
  explicit Activation(const char* name, ol::Optional<double> alpha = {},
                      ol::Optional<double> beta = {}) {
    // In the order of Kind.
    static constexpr struct {
      const char* name;
      double alpha = 0, beta = 0;
    } kEntries[] = {{"none"},
                    {"relu"},
                    {"clip", 0, 6},
                    {"leaky_relu", 0.01},
                    {"hard_sigmoid", 0.2, 0.5},
                    {"hard_swish"},
                    {"sigmoid"},
                    {"tanh"},
                    {"silu"},
                    {"gelu"},
                    {"gelu_tanh"}};
    while (kind_ <= kGeluTanh && __builtin_strcmp(kEntries[kind_].name, name)) ++kind_;
    OL_CHECK(kind_ <= kGeluTanh, "there is no activation '", name, "'");
    alpha_ = float(alpha.value_or(kEntries[kind_].alpha));
    beta_ = float(beta.value_or(kEntries[kind_].beta));
  }

  bool is_none() const { return kind_ == kNone; }

  __device__ float operator()(float x) const {
    if (kind_ == kNone) return x;
    return kind_ == kRelu ? Max()(x, 0.0f) : others(x, kind_, alpha_, beta_);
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

  // Out of line, since a product would hold a copy for each of its accumulators.
  static __device__ __noinline__ float others(float x, int kind, float alpha, float beta) {
    constexpr float kSlope = -2 * 0.7978845608028654f;
    switch (kind) {
      case kClip:
        return clamp(x, alpha, beta);
      case kLeakyRelu:
        return x < 0 ? x * alpha : x;
      case kHardSigmoid:
        return clamp(fmaf(x, alpha, beta), 0.0f, 1.0f);
      case kHardSwish:
        return x * clamp(fmaf(x, 1.0f / 6, 0.5f), 0.0f, 1.0f);
      case kSigmoid:
        return 1 / (1 + expf(-x));
      case kTanh:
        return tanhf(x);
      case kSilu:
        return x / (1 + expf(-x));
      case kGelu:
        return x / 2 * (1 + erff(x * 0.7071067811865476f));
      default:
        return x / (1 + expf(x * fmaf(x * x, kSlope * 0.044715f, kSlope)));
    }
  }

  int kind_ = kNone;
  float alpha_, beta_;
};

// y = activation(sum + bias + residual) * scale + shift, where y has rows of `width` columns.
struct Store {
  float* y;
  const float *bias, *residual;  // or null
  int64_t width;
  Activation activation;
  float scale = 1, shift = 0;

  // Whether packs of columns start at multiples of 4.
  bool takes_packs() const { return width % 4 == 0 && aligned(y, bias, residual); }

  template <int N>
  __device__ void operator()(int64_t row, int64_t column, Pack<float, N> sums) const {
    using P = Pack<float, N>;
    const int64_t at = row * width + column;
    const P biases = bias ? P::load(bias + column) : P{};
    const P residuals = residual ? P::load(residual + at) : P{};
#pragma unroll
    for (int j = 0; j < N; ++j) {
      sums[j] = fmaf(activation(sums[j] + biases[j] + residuals[j]), scale, shift);
    }
    sums.store(y + at);
  }
};

}  // namespace builtin::cuda
