// An activation on the CPU, as a product applies it to its result.
#pragma once

#include "activation_list.h"

namespace builtin {

using activations::Formulas;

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

// The activation that an op's attributes choose, and then a multiplication by `scale` and an
// addition of `shift`.
template <class T>
class Activation {
 public:
  Activation() = default;
  [[gnu::noinline]] explicit Activation(ol::Str name, ol::Optional<double> alpha = {},
                                        ol::Optional<double> beta = {}, double scale = 1,
                                        double shift = 0)
      : scale_(T(scale)), shift_(T(shift)) {
    const auto choice = activations::choose<T>(name.c_str(), alpha, beta);
    kind_ = choice.kind, alpha_ = choice.formulas.alpha, beta_ = choice.formulas.beta;
    choose_form();
  }

  bool is_none() const { return kind_ == Kind::none && !is_affine(); }

  // Whether it does no more than clamp(x, low(), high()). Otherwise those are the infinities.
  bool only_clamps() const { return form_ == kClamp || is_none(); }
  T low() const { return form_ == kClamp ? low_ : kLowest<T>; }
  T high() const { return form_ == kClamp ? high_ : kHighest<T>; }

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
    const Formulas<T> formulas{alpha_, beta_};
    const T scale = scale_, shift = shift_;
    if (stride == n) n *= rows, rows = 1;
    const auto each = [=](auto function) {
      for (int64_t row = 0; row < rows; ++row) {
        T* const line = y + row * stride;
        ol::for_lanes<T>(n, [&](int64_t i, auto lanes) {
          function(V::load(line + i, lanes)).store(line + i, lanes);
        });
      }
    };
#define APPLY(name, ...) \
  if (kind_ == Kind::name) each([=](V x) { return formulas.name(x); });
    ACTIVATIONS(APPLY)
#undef APPLY
    if (is_affine()) each([=](V x) { return fma(x, scale, shift); });
  }

 private:
  using Kind = activations::Kind;

  // A clamp is clamp(x, low, high), and a gate x * clamp(alpha * x + beta, low, high) + shift.
  enum Form { kCostly, kClamp, kGate };

  bool is_affine() const { return scale_ != 1 || shift_ != 0; }

  void choose_form() {
    if (kind_ == Kind::relu) alpha_ = 0, beta_ = T(__builtin_inf());
    if ((kind_ == Kind::relu || kind_ == Kind::clip) && alpha_ <= beta_ && !is_affine()) {
      form_ = kClamp, low_ = alpha_, high_ = beta_;
    } else if (kind_ == Kind::hard_swish && scale_ != 0 && scale_ - scale_ == 0) {
      form_ = kGate, alpha_ = scale_ / 6, beta_ = scale_ / 2;
      (scale_ < 0 ? low_ : high_) = scale_;
    }
  }

  Kind kind_ = Kind::none;
  Form form_ = kCostly;
  T alpha_ = 0, beta_ = 0, scale_ = 1, shift_ = 0, low_ = 0, high_ = 0;
};

}  // namespace builtin
