// An activation on CUDA, and the store that ends a product.
#pragma once

#include <oarlock/cuda.h>

#include "../activation_list.h"
#include "arithmetic.h"
#include "grid.h"

namespace builtin::cuda {

// One kernel serves them all: a branch that every thread takes costs next to nothing.
class Activation {
 public:
  explicit Activation(const char* name, ol::Optional<double> alpha = {},
                      ol::Optional<double> beta = {})
      : choice_(activations::choose<float>(name, alpha, beta)) {}

  bool is_none() const { return choice_.kind == Kind::none; }

  __device__ float operator()(float x) const {
    if (choice_.kind == Kind::none) return x;
    return choice_.kind == Kind::relu ? choice_.formulas.relu(x) : others(x, choice_);
  }

 private:
  using Kind = activations::Kind;

  // Out of line, since a product would hold a copy for each of its accumulators.
  static __device__ __noinline__ float others(float x, activations::Choice<float> choice) {
#define APPLY(name, ...) \
  if (choice.kind == Kind::name) return choice.formulas.name(x);
    ACTIVATIONS(APPLY)
#undef APPLY
    return x;
  }

  activations::Choice<float> choice_;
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
