// Where resize samples an axis, and with which weights. The formulas are those of ONNX's Resize.
#pragma once

#include <oarlock/op.h>

namespace builtin {

// The scale is a fraction, so that a coordinate which is a whole or a half comes out as one.
struct ResizedAxis {
  int axis;
  int64_t in, out;
  double numerator, denominator;
  double roi_start = 0, roi_end = 1;

  double scale() const { return numerator / denominator; }
  double unscaled(double length) const { return length * denominator / numerator; }
  bool is_identity() const {
    return in == out && numerator == denominator && roi_start == 0 && roi_end == 1;
  }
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

inline double half_pixel(const ResizedAxis& a, double o) { return a.unscaled(o + 0.5) - 0.5; }

inline double crop(const ResizedAxis& a, double o) {
  const double span = (a.roi_end - a.roi_start) * (a.in - 1);
  return a.roi_start * (a.in - 1) + (a.out > 1 ? o * span / (a.out - 1) : span / 2);
}

inline constexpr Named<Transform> kTransforms[] = {
    {"half_pixel", half_pixel},
    {"half_pixel_symmetric",
     [](const ResizedAxis& a, double o) {
       return a.unscaled(o + 0.5 - a.out / 2.0) + (a.in - 1) / 2.0;
     }},
    {"pytorch_half_pixel",
     [](const ResizedAxis& a, double o) { return a.out > 1 ? half_pixel(a, o) : 0; }},
    {"align_corners",
     [](const ResizedAxis& a, double o) { return a.out > 1 ? o * (a.in - 1) / (a.out - 1) : 0; }},
    {"asymmetric", [](const ResizedAxis& a, double o) { return a.unscaled(o); }},
    {"tf_half_pixel_for_nn", [](const ResizedAxis& a, double o) { return a.unscaled(o + 0.5); }},
    {"tf_crop_and_resize", crop},
};

using Rounding = double (*)(double);

inline constexpr Named<Rounding> kRoundings[] = {
    {"round_prefer_floor", [](double at) { return __builtin_ceil(at - 0.5); }},
    {"round_prefer_ceil", [](double at) { return __builtin_floor(at + 0.5); }},
    {"floor", [](double at) { return __builtin_floor(at); }},
    {"ceil", [](double at) { return __builtin_ceil(at); }},
};

struct Sampler {
  Transform transform;
  Rounding rounding;
  int radius;  // of the filter: 0 for nearest, 1 for linear, 2 for cubic
  double cubic_a;
  bool antialias, exclude_outside;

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
    double at = transform(a, double(o));
    if (transform == crop) at = at < 0 ? 0 : at > a.in - 1 ? a.in - 1 : at;
    const auto clamped = [&](int64_t i) { return i < 0 ? 0 : i < a.in ? i : a.in - 1; };
    if (radius == 0) {
      indices[0] = clamped(int64_t(rounding(at)));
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
