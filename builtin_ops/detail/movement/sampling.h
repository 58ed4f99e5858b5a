// Where resize samples an axis, and with which weights. The formulas are those of ONNX's Resize.
#pragma once

#include <oarlock/op.h>

namespace builtin {

// Which element is nearest can hang on a coordinate's last bit, and a model is trained on the
// choice of its framework. ONNX Runtime divides by the scale in float32. PyTorch and Paddle
// multiply by the step between outputs, in float32 too.
enum class Arithmetic { kExact, kDivide, kMultiply };

// The scale is a fraction, so that an exact coordinate which is a whole or a half comes out as one.
struct ResizedAxis {
  int axis;
  int64_t in, out;
  double numerator, denominator;
  double roi_start = 0, roi_end = 1;
  Arithmetic arithmetic = Arithmetic::kExact;

  // The same axis in another arithmetic, unless it has halves that float32 cannot hold.
  ResizedAxis with(Arithmetic wanted) const {
    ResizedAxis changed = *this;
    if (in <= 1 << 23 && out <= 1 << 23) changed.arithmetic = wanted;
    return changed;
  }
  double rounded(double value) const {
    if (arithmetic == Arithmetic::kExact) return value;
    volatile float single = float(value);  // Or the compiler may fuse a product into a sum.
    return single;
  }
  double scale() const { return rounded(numerator / denominator); }
  double unscaled(double length) const {
    return arithmetic == Arithmetic::kDivide ? rounded(length / scale())
                                             : times(length, denominator, numerator);
  }
  // length * above / below
  double times(double length, double above, double below) const {
    return rounded(arithmetic == Arithmetic::kMultiply ? length * rounded(above / below)
                                                       : rounded(length * above) / below);
  }
  bool is_whole() const { return in == out && roi_start == 0 && roi_end == 1; }
};

// From an output's index to its coordinate in the input.
using Transform = double (*)(const ResizedAxis&, double);

template <class Value>
struct Named {
  const char* name;
  Value value;
};

// The schema has let no other name through.
template <class Value, int N>
Value find_named(const Named<Value> (&table)[N], ol::Str name) {
  int i = 0;
  while (i + 1 < N && name != table[i].name) ++i;
  return table[i].value;
}

inline double half_pixel(const ResizedAxis& a, double o) {
  return a.rounded(a.unscaled(o + 0.5) - 0.5);
}

inline double half_pixel_symmetric(const ResizedAxis& a, double o) {
  if (a.arithmetic == Arithmetic::kExact) {
    return a.unscaled(o + 0.5 - a.out / 2.0) + (a.in - 1) / 2.0;
  }
  const double covered = a.rounded(a.out / a.rounded(a.scale() * a.in));
  const double offset = a.rounded(a.in / 2.0 * a.rounded(1 - covered));
  return a.rounded(offset + (o + 0.5) / a.scale() - 0.5);
}

inline double crop(const ResizedAxis& a, double o) {
  if (a.out < 2) return a.rounded(a.rounded(a.roi_start + a.roi_end) / 2 * (a.in - 1));
  const double part = a.rounded(o * a.rounded(a.roi_end - a.roi_start));
  return a.rounded(a.rounded(a.roi_start * (a.in - 1)) + a.times(part, a.in - 1, a.out - 1));
}

inline constexpr Named<Transform> kTransforms[] = {
    {"half_pixel", half_pixel},
    {"half_pixel_symmetric", half_pixel_symmetric},
    {"pytorch_half_pixel",
     [](const ResizedAxis& a, double o) { return a.out > 1 ? half_pixel(a, o) : 0; }},
    {"align_corners", [](const ResizedAxis& a,
                         double o) { return a.out > 1 ? a.times(o, a.in - 1, a.out - 1) : 0; }},
    {"asymmetric", [](const ResizedAxis& a, double o) { return a.unscaled(o); }},
    {"tf_half_pixel_for_nn", [](const ResizedAxis& a, double o) { return a.unscaled(o + 0.5); }},
    {"tf_crop_and_resize", crop},
};

// What is within `slack` of a half counts as one.
using Rounding = double (*)(double at, double slack);

inline constexpr Named<Rounding> kRoundings[] = {
    {"round_prefer_floor",
     [](double at, double slack) { return __builtin_ceil(at - 0.5 - slack); }},
    {"round_prefer_ceil",
     [](double at, double slack) { return __builtin_floor(at + 0.5 + slack); }},
    {"floor", [](double at, double) { return __builtin_floor(at); }},
    {"ceil", [](double at, double) { return __builtin_ceil(at); }},
};

struct Sampler {
  Transform transform;
  Rounding rounding;
  int radius;  // of the filter: 0 for nearest, 1 for linear, 2 for cubic
  double cubic_a;
  bool antialias, exclude_outside;
  Arithmetic choosing;  // for the nearest element, and for whether a crop is outside

  bool is_outside(const ResizedAxis& a, int64_t o) const {
    const double at = crop(a.with(choosing), double(o));
    return !(at >= 0 && at <= a.in - 1);
  }

  // Antialiasing widens the filter by the factor that the axis shrinks.
  double stretch(const ResizedAxis& a) const {
    return antialias && a.scale() < 1 ? a.unscaled(1) : 1;
  }
  int64_t taps(const ResizedAxis& a) const {
    return radius ? 2 * int64_t(__builtin_ceil(radius * stretch(a))) : 1;
  }

  // The triangle, and Keys' cubic convolution kernel.
  double filter(double distance) const {
    const double d = __builtin_fabs(distance);
    if (d >= radius) return 0;
    if (radius == 1) return 1 - d;
    return d <= 1 ? ((cubic_a + 2) * d - (cubic_a + 3)) * d * d + 1
                  : cubic_a * (((d - 5) * d + 8) * d - 4);
  }

  // Writes the input indices of output o, clamped to the axis, and their weights if it has any.
  template <class T>
  void sample(const ResizedAxis& a, int64_t o, int64_t* indices, T* weights) const {
    // A crop's coordinate can be any distance outside, and its output is then overwritten.
    double at = transform(radius ? a : a.with(choosing), double(o));
    if (transform == crop) at = at > a.in - 1 ? a.in - 1 : at > 0 ? at : 0;
    const auto clamped = [&](int64_t i) { return i < 0 ? 0 : i < a.in ? i : a.in - 1; };
    if (radius == 0) {
      const double slack = choosing == Arithmetic::kDivide ? 1e-6 : 0;  // ONNX Runtime's
      indices[0] = clamped(int64_t(rounding(at, slack)));
      return;
    }
    const int64_t count = taps(a), first = int64_t(__builtin_ceil(at)) - count / 2;
    const double narrowing = 1 / stretch(a);
    const auto weight = [&](int64_t i) {
      return exclude_outside && i != clamped(i) ? 0 : filter((i - at) * narrowing);
    };
    double sum = 0;
    for (int64_t k = 0; (exclude_outside || narrowing < 1) && k < count; ++k)
      sum += weight(first + k);
    const double norm = sum == 0 ? 1 : 1 / sum;
    for (int64_t k = 0; k < count; ++k) {
      indices[k] = clamped(first + k);
      weights[k] = T(weight(first + k) * norm);
    }
  }
};

}  // namespace builtin
