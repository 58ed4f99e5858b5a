// Image resizing. It works along any axes, so neither channels-last nor channels-first images need
// a transpose.
#include <oarlock/op.h>
#include <oarlock/vec.h>

#include "detail/axes.h"
#include "detail/movement/sampling.h"
#include "detail/movement/strided.h"

namespace {

using namespace builtin;
using Ints = ol::In<int64_t>;
using Floats = ol::In<float>;
using Factors = ol::Optional<ol::List<double>>;
using Axes = ol::Optional<ol::List<int64_t>>;

// Writing this many elements repays waking a thread.
constexpr int64_t kChunkElements = 8192;

// Sizes stay below this, so that coordinates in halves are exact in a double.
constexpr double kMaxSize = 0x1p48;

// The axes that change, from the outermost in.
struct Geometry {
  ResizedAxis axes[OARLOCK_MAX_RANK];
  int count = 0;
  ol::Dims dims;
};

// in * scale, in float32 while that is exact enough: 10 * 0.7 is then 7, as it was meant.
double scaled_size(int64_t in, double scale) {
  const double exact = double(in) * scale;
  return exact < 0x1p24 ? float(double(in) * float(scale)) : exact;
}

Geometry geometry_of(ol::Shape x, Ints sizes, Floats scales, Axes axes, ol::Str transform,
                     ol::Str policy, Floats roi, Factors factors) {
  OL_CHECK(bool(sizes) + bool(scales) + bool(factors) == 1,
           "expected either sizes or scales, or else scale_factors");
  const ol::Dims named = distinct_axes(axes ? ol::Dims(*axes) : first_axes(x.rank()), x.rank());
  const int count = named.rank();
  const char* const name = sizes ? "sizes" : scales ? "scales" : "scale_factors";
  const int64_t given = factors ? (*factors).size() : sizes.size() + scales.size();
  OL_CHECK(given == count, name, " has ", given, " values, expected one for each of ", count,
           " axes");
  const bool crops = roi && transform == "tf_crop_and_resize";
  OL_CHECK(!crops || roi.size() == 2 * count, "roi has ", roi.size(), " values, expected ",
           2 * count, ": a start for each axis, then an end for each");

  ResizedAxis all[OARLOCK_MAX_RANK];
  int leader = 0;  // the axis whose scale the others take, to keep the aspect ratio
  for (int i = 0; i < count; ++i) {
    const int64_t in = x.dim(named[i]);
    OL_CHECK(!sizes || sizes[i] >= 0, "sizes has ", sizes[i], ", expected no negative size");
    const double wanted = sizes ? double(sizes[i]) : scales ? scales[i] : (*factors)[i];
    OL_CHECK(sizes || wanted > 0, name, " has ", wanted, ", expected more than 0");
    OL_CHECK(!sizes || in > 0 || sizes[i] == 0, "axis ", named[i], " of x ", x,
             " is empty, so it cannot be resized to ", sizes[i]);
    all[i] = {int(named[i]), in, 0, wanted, sizes && in ? in : 1.0};
    if (crops) all[i].roi_start = roi[i], all[i].roi_end = roi[count + i];
    OL_CHECK(__builtin_isfinite(all[i].roi_end - all[i].roi_start), "roi is not finite");
    const double lead = all[leader].scale(), scale = all[i].scale();
    if (policy == "not_larger" ? scale < lead : scale > lead) leader = i;
  }

  Geometry geometry;
  geometry.dims = x;
  // As in ONNX Runtime and Paddle, scales that are too near 1 to change any size give a copy.
  bool is_copy = true;
  for (int axis = 0; axis < x.rank(); ++axis) {
    for (int i = 0; i < count; ++i) {
      if (named[i] != axis) continue;
      ResizedAxis a = all[i];
      double out = sizes
                       ? double(sizes[i])
                       : __builtin_floor(scales ? scaled_size(a.in, a.scale()) : a.in * a.scale());
      if (sizes && policy != "stretch") {
        a.numerator = all[leader].numerator, a.denominator = all[leader].denominator;
        out = __builtin_floor(scaled_size(a.in, a.scale()) + 0.5);
      }
      OL_CHECK(out < kMaxSize, "axis ", axis, " would have size ", out, ", which is too large");
      geometry.dims[axis] = a.out = int64_t(out);
      is_copy = is_copy && a.is_whole();
      if (!a.is_whole() || a.scale() != 1) geometry.axes[geometry.count++] = a;
    }
  }
  if (is_copy) geometry.count = 0;
  return geometry;
}

void resize_shape(ol::Shape x, Ints sizes, Floats scales, Axes axes, ol::Str, ol::Str transform,
                  ol::Str, double, bool, bool, ol::Str policy, Floats roi, double, bool,
                  Factors factors, ol::OutShape y) {
  y.set(geometry_of(x, sizes, scales, axes, transform, policy, roi, factors).dims);
}

// Resizing is separable. A stage takes `blocks` x in x slice to `blocks` x out x slice, where the
// later stages resize each slice first. Sizes are in elements.
template <class T>
struct Stage {
  int64_t blocks, in, out, in_slice, out_slice, taps;
  const int64_t* indices;  // out x taps
  const T* weights;
  bool is_last;

  // The taps of one output are neighbours, so this many finished slices are enough to keep.
  int64_t slots() const { return is_last ? 0 : taps < in ? taps : in; }
};

// A sampler with no rounding of its own takes one by the scale of each axis.
Sampler sampler_along(const ResizedAxis& a, Sampler sampler) {
  const Rounding up = [](double at, double) { return __builtin_ceil(at); };
  const Rounding down = [](double at, double) { return __builtin_floor(at); };
  if (!sampler.rounding) sampler.rounding = a.scale() < 1 ? up : down;
  return sampler;
}

template <class T>
class Stages {
 public:
  Stages(ol::Shape x, const Geometry& geometry, const Sampler& sampler, ol::Shape y)
      : indices_(table_size(geometry, sampler)), weights_(sampler.radius ? indices_.size() : 0) {
    int64_t used = 0;
    for (int i = 0; i < geometry.count; ++i) {
      const ResizedAxis& a = geometry.axes[i];
      const Sampler along = sampler_along(a, sampler);
      const int64_t taps = sampler.taps(a);
      int64_t* const indices = indices_.data() + used;
      T* const weights = weights_.data() + (sampler.radius ? used : 0);
      ol::parallel_for(a.out, 1 + kChunkElements / 8 / taps, [&](int64_t begin, int64_t end) {
        for (int64_t o = begin; o < end; ++o) {
          along.sample(a, o, indices + o * taps, sampler.radius ? weights + o * taps : nullptr);
        }
      });
      used += a.out * taps;
      stages_[i] = {dims_product(x, i ? geometry.axes[i - 1].axis + 1 : 0, a.axis),
                    a.in,
                    a.out,
                    dims_product(x, a.axis + 1, x.rank()),
                    dims_product(y, a.axis + 1, y.rank()),
                    taps,
                    indices,
                    weights,
                    i + 1 == geometry.count};
    }
  }

  const Stage<T>* first() const { return stages_; }

 private:
  static int64_t table_size(const Geometry& geometry, const Sampler& sampler) {
    int64_t size = 0;
    for (int i = 0; i < geometry.count; ++i) {
      size += geometry.axes[i].out * sampler.taps(geometry.axes[i]);
    }
    return size;
  }

  ol::Scratch<int64_t> indices_;
  ol::Scratch<T> weights_;
  Stage<T> stages_[OARLOCK_MAX_RANK];
};

// Calls body(block, first, last) for the outputs begin..end of a stage, counted over its blocks.
template <class T, class Body>
void for_each_block(const Stage<T>& stage, int64_t begin, int64_t end, Body body) {
  int64_t block = begin ? begin / stage.out : 0;
  for (int64_t start = block * stage.out; start < end; start += stage.out, ++block) {
    body(block, most(begin - start, 0), least(end - start, stage.out));
  }
}

template <class Copy>
void pick_units(Byte* to, const Byte* from, const int64_t* indices, int64_t first, int64_t last,
                Copy unit) {
  const int64_t bytes = unit.size();
  for (int64_t o = first; o < last; ++o) unit(to + o * bytes, from + indices[o] * bytes);
}

void pick_nearest(const Stage<float>* stage, const Byte* x, Byte* y, int64_t itemsize,
                  int64_t begin, int64_t end) {
  const int64_t in_bytes = stage->in_slice * itemsize, out_bytes = stage->out_slice * itemsize;
  const int64_t* const indices = stage->indices;
  for_each_block(*stage, begin, end, [&](int64_t block, int64_t first, int64_t last) {
    const Byte* const from = x + block * stage->in * in_bytes;
    Byte* const to = y + block * stage->out * out_bytes;
    if (stage->is_last) {
      return with_unit(out_bytes,
                       [&](auto unit) { pick_units(to, from, indices, first, last, unit); });
    }
    for (int64_t o = first; o < last; ++o) {
      if (o > first && indices[o] == indices[o - 1]) {
        copy_bytes(to + o * out_bytes, to + (o - 1) * out_bytes, out_bytes);
      } else {
        pick_nearest(stage + 1, from + indices[o] * in_bytes, to + o * out_bytes, itemsize, 0,
                     stage[1].blocks * stage[1].out);
      }
    }
  });
}

// y = the sum over k of weights[k] * slice(k). kTaps is `taps` where the compiler should know it.
template <int kTaps, class T, class Slice>
[[gnu::always_inline]] inline void blend(T* y, int64_t n, const T* weights, int64_t taps,
                                         Slice slice) {
  using V = ol::Vec<T>;
  if constexpr (kTaps == 0) {
    for (int64_t k = 0; k < taps; ++k) {
      const T* const in = slice(k);
      const V weight = weights[k];
      ol::for_lanes<T>(n, [&](int64_t i, auto lanes) {
        fma(V::load(in + i, lanes), weight, k ? V::load(y + i, lanes) : V()).store(y + i, lanes);
      });
    }
  } else {
    const T* in[kTaps];
    V weight[kTaps];
#pragma GCC unroll 16
    for (int k = 0; k < kTaps; ++k) in[k] = slice(k);
#pragma GCC unroll 16
    for (int k = 0; k < kTaps; ++k) weight[k] = weights[k];
    ol::for_lanes<T>(n, [&](int64_t i, auto lanes) {
      V sum = V::load(in[0] + i, lanes) * weight[0];
#pragma GCC unroll 16
      for (int k = 1; k < kTaps; ++k) sum = fma(V::load(in[k] + i, lanes), weight[k], sum);
      sum.store(y + i, lanes);
    });
  }
}

// The innermost stage reads x itself. Slices of a few elements are summed in a register.
template <int kTaps, class T>
void blend_input(const Stage<T> stage, const T* x, T* y, int64_t first, int64_t last) {
  using V = ol::Vec<T>;
  const int64_t taps = kTaps ? kTaps : stage.taps, n = stage.out_slice;
  const int64_t* index = stage.indices + first * taps;
  const T* weight = stage.weights + first * taps;
  if (n == 1) {
    for (int64_t o = first; o < last; ++o, index += taps, weight += taps) {
      T sum = weight[0] * x[index[0]];
      for (int64_t k = 1; k < taps; ++k) sum += weight[k] * x[index[k]];
      y[o] = sum;
    }
  } else if (n < V::size) {
    for (int64_t o = first; o < last; ++o, index += taps, weight += taps) {
      V sum;
      for (int64_t k = 0; k < taps; ++k) sum = fma(V::load(x + index[k] * n, n), weight[k], sum);
      // A whole store may run into the outputs that this loop writes next.
      (last - o) * n >= V::size ? sum.store(y + o * n) : sum.store(y + o * n, n);
    }
  } else {
    for (int64_t o = first; o < last; ++o, index += taps, weight += taps) {
      blend<kTaps>(y + o * n, n, weight, taps, [&](int64_t k) { return x + index[k] * n; });
    }
  }
}

// `kept` has room for the slots of this stage and of the later ones. Input slice i is resized once,
// into slot i % slots, so no intermediate tensor leaves the cache.
template <class T>
void interpolate(const Stage<T>* stage, const T* x, T* y, T* kept, int64_t begin, int64_t end) {
  const int64_t n = stage->out_slice, taps = stage->taps, slots = stage->slots();
  const auto run = [&](auto known_taps) {
    for_each_block(*stage, begin, end, [&](int64_t block, int64_t first, int64_t last) {
      const T* const in = x + block * stage->in * stage->in_slice;
      T* const out = y + block * stage->out * n;
      if (stage->is_last) return blend_input<known_taps()>(*stage, in, out, first, last);
      int64_t low = 0, high = -1;  // the slices that the slots hold
      for (int64_t o = first; o < last; ++o) {
        const int64_t* const index = stage->indices + o * taps;
        for (int64_t i = index[0]; i <= index[taps - 1]; ++i) {
          if (i >= low && i <= high) continue;
          interpolate(stage + 1, in + i * stage->in_slice, kept + i % slots * n, kept + slots * n,
                      0, stage[1].blocks * stage[1].out);
        }
        low = index[0], high = index[taps - 1];
        blend<known_taps()>(out + o * n, n, stage->weights + o * taps, taps,
                            [&](int64_t k) { return kept + index[k] % slots * n; });
      }
    });
  };
  taps == 2   ? run(std::integral_constant<int, 2>{})
  : taps == 4 ? run(std::integral_constant<int, 4>{})
              : run(std::integral_constant<int, 0>{});
}

// Calls body(begin, end) on chunks of the first stage's outputs.
template <class T, class Body>
void share_out(const Stage<T>& stage, Body body) {
  // A chunk resizes the slices at its edge again, so it should span many more than those.
  const int64_t fewest = stage.is_last ? 1 : 8;
  ol::parallel_for(stage.blocks * stage.out, fewest + kChunkElements / stage.out_slice, body);
}

void resize_nearest(ol::Shape x, const Byte* from, int64_t itemsize, const Geometry& geometry,
                    const Sampler& sampler, ol::Shape y, Byte* to) {
  const Stages<float> stages(x, geometry, sampler, y);
  share_out(*stages.first(), [&](int64_t begin, int64_t end) {
    pick_nearest(stages.first(), from, to, itemsize, begin, end);
  });
}

template <class T>
void resize_smoothly(ol::Shape x, const T* from, const Geometry& geometry, const Sampler& sampler,
                     ol::Shape y, T* to) {
  const Stages<T> stages(x, geometry, sampler, y);
  int64_t room = 0;
  for (const Stage<T>* stage = stages.first(); !stage->is_last; ++stage) {
    room += stage->slots() * stage->out_slice;
  }
  share_out(*stages.first(), [&](int64_t begin, int64_t end) {
    ol::Scratch<T> kept(room);
    interpolate(stages.first(), from, to, kept.data(), begin, end);
  });
}

// To the nearest integer that T has, ties to even. What is within 2^-21 of a tie is taken for one,
// so that the order of a sum doesn't decide it.
template <class T>
T saturated(double value) {
  if constexpr (std::is_floating_point_v<T>) return T(value);
  value = __builtin_rint(__builtin_rint(value * 0x1p20) * 0x1p-20);
  return std::is_same_v<T, bool> ? T(value > 0) : convert_number<T>(value);
}

// Overwrites the outputs that a crop takes from outside of x.
void extrapolate(const Geometry& geometry, const Sampler& sampler, const Byte* value,
                 int64_t itemsize, ol::Shape y, Byte* to) {
  for (int i = 0; i < geometry.count; ++i) {
    const ResizedAxis& a = geometry.axes[i];
    const int64_t slice = dims_product(y, a.axis + 1, y.rank());
    for (int64_t o = 0; o < a.out; ++o) {
      if (!sampler.is_outside(a, o)) continue;
      CopyNest nest(itemsize);
      nest.add({dims_product(y, 0, a.axis), a.out * slice * itemsize, 0});
      nest.add({slice, itemsize, 0});
      copy_strided(to + o * slice * itemsize, value, nest);
    }
  }
}

template <class T>
void resize(ol::In<T> x, Ints sizes, Floats scales, Axes axes, ol::Str mode, ol::Str transform,
            ol::Str nearest_mode, double cubic_coeff_a, bool antialias, bool exclude_outside,
            ol::Str policy, Floats roi, double extrapolation_value, bool multiply_by_step,
            Factors factors, ol::Out<T> y) {
  const Geometry geometry = geometry_of(x, sizes, scales, axes, transform, policy, roi, factors);
  const Sampler sampler{find_named(kTransforms, transform),
                        nearest_mode == "by_scale" ? nullptr : find_named(kRoundings, nearest_mode),
                        mode == "nearest"  ? 0
                        : mode == "linear" ? 1
                                           : 2,
                        cubic_coeff_a,
                        antialias,
                        exclude_outside,
                        multiply_by_step ? Arithmetic::kMultiply : Arithmetic::kDivide};
  constexpr bool is_pixel = std::is_same_v<T, uint8_t> || std::is_same_v<T, int8_t>;
  OL_CHECK(std::is_floating_point_v<T> || is_pixel || mode == "nearest", "mode '", mode,
           "' takes float32, float64, int8 or uint8");
  const Byte* const from = reinterpret_cast<const Byte*>(x.data());
  Byte* const to = reinterpret_cast<Byte*>(y.data());

  if (geometry.count == 0) {
    CopyNest nest(sizeof(T));
    nest.add({x.size(), sizeof(T), sizeof(T)});
    copy_strided(to, from, nest);
  } else if (mode == "nearest") {
    resize_nearest(x, from, sizeof(T), geometry, sampler, y, to);
  } else if constexpr (std::is_floating_point_v<T>) {
    resize_smoothly(x, x.data(), geometry, sampler, y, y.data());
  } else if constexpr (is_pixel) {
    ol::Scratch<double> wide_x(x.size()), wide_y(y.size());
    ol::parallel_for(x.size(), kChunkElements, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) wide_x[i] = x[i];
    });
    resize_smoothly(x, wide_x.data(), geometry, sampler, y, wide_y.data());
    ol::parallel_for(y.size(), kChunkElements, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) y[i] = saturated<T>(wide_y[i]);
    });
  }
  if (sampler.transform == crop) {
    const T value = saturated<T>(extrapolation_value);
    extrapolate(geometry, sampler, reinterpret_cast<const Byte*>(&value), sizeof(T), y, to);
  }
}

}  // namespace

// Resizes `x` along `axes`, which default to all axes. Give either the new `sizes`, or `scales` for
// sizes of `floor(size * scales)`. The other arguments have the names and meanings that they have
// in ONNX. ONNX: Resize.
//
// - The mode `'nearest'` takes all of the op's dtypes. `'linear'` and `'cubic'` take floats, `i8`
//   and `u8`. Integer results are rounded, with ties to even, and saturate.
// - `'nearest'` selects the same elements as ONNX Runtime, which divides by the scale in float32.
//   With `multiply_by_step`, it multiplies by the inverse of the scale, as PyTorch and Paddle do.
// - PyTorch's and Paddle's scales are float64. Pass those as `scale_factors`, in place of `scales`.
// - `nearest_mode='by_scale'` is the rule of ONNX's opset 10: `'ceil'` on an axis that shrinks, and
//   `'floor'` on any other.
OL_OP(resize,
      "(x: T[?], sizes: host i64[k] | None = None, scales: host f32[k] | None = None,"
      " axes: list[int] | None = None, mode: str = 'nearest',"
      " coordinate_transformation_mode: str = 'half_pixel',"
      " nearest_mode: str = 'round_prefer_floor', cubic_coeff_a: float = -0.75,"
      " antialias: bool = False, exclude_outside: bool = False,"
      " keep_aspect_ratio_policy: str = 'stretch', roi: host f32[r] | None = None,"
      " extrapolation_value: float = 0, multiply_by_step: bool = False,"
      " scale_factors: list[float] | None = None) -> (y: T[?]) along(x, axes)"
      " where mode in ('nearest', 'linear', 'cubic'),"
      " coordinate_transformation_mode in ('half_pixel', 'half_pixel_symmetric',"
      " 'pytorch_half_pixel', 'align_corners', 'asymmetric', 'tf_half_pixel_for_nn',"
      " 'tf_crop_and_resize'),"
      " nearest_mode in ('round_prefer_floor', 'round_prefer_ceil', 'floor', 'ceil',"
      " 'by_scale'),"
      " keep_aspect_ratio_policy in ('stretch', 'not_larger', 'not_smaller')",
      resize<float>, resize<double>, resize<int8_t>, resize<uint8_t>, resize<int32_t>,
      resize<int64_t>, resize<bool>);
OL_SHAPE(resize, resize_shape);
