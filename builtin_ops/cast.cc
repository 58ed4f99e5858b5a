// Conversion between any two dtypes.
#include "detail/dtypes.h"
#include "detail/elementwise/elementwise.h"

namespace builtin {

using Conversion = void (*)(const unsigned char* x, unsigned char* y, int64_t n);

template <class From, class To>
void convert_all(const unsigned char* x, unsigned char* y, int64_t n) {
  const From* __restrict from = reinterpret_cast<const From*>(x);
  To* __restrict to = reinterpret_cast<To*>(y);
  for (int64_t i = 0; i < n; ++i) to[i] = convert_number<To>(from[i]);
}

template <class From, class... To>
Conversion conversion_among(ol::DType to) {
  Conversion found = nullptr;
  ((found = to.is<To>() ? convert_all<From, To> : found), ...);
  return found;
}

template <class From>
Conversion conversion_from(ol::DType to) {
  return conversion_among<From, ol::f16, ol::bf16, float, double, int8_t, uint8_t, int16_t, int32_t,
                          int64_t, bool>(to);
}

// The narrow dtypes first widen, exactly, to float or int32_t, which halves the loops to compile.
struct Route {
  Conversion widen, finish;
};

Route route_between(ol::DType from, ol::DType to) {
  if (from.is<double>()) return {nullptr, conversion_from<double>(to)};
  if (from.is<int64_t>()) return {nullptr, conversion_from<int64_t>(to)};
  if (from.is<float>()) return {nullptr, conversion_from<float>(to)};
  if (from.is<ol::f16>()) return {convert_all<ol::f16, float>, conversion_from<float>(to)};
  if (from.is<ol::bf16>()) return {convert_all<ol::bf16, float>, conversion_from<float>(to)};
  const Conversion widen = from.is<int32_t>()   ? nullptr
                           : from.is<int16_t>() ? convert_all<int16_t, int32_t>
                           : from.is<int8_t>()  ? convert_all<int8_t, int32_t>
                                                : convert_all<uint8_t, int32_t>;
  return {widen, conversion_from<int32_t>(to)};
}

void cast(ol::In<ol::Any> x, ol::DType to, ol::Out<ol::Any> y) {
  const Route route = route_between(x.dtype(), to);
  ol::parallel_for(x.size(), kLightGrain, [&](int64_t begin, int64_t end) {
    constexpr int64_t kBlock = 1024;
    alignas(64) unsigned char widened[kBlock * 4];
    for (int64_t i = begin; i < end; i += kBlock) {
      const int64_t n = end - i < kBlock ? end - i : kBlock;
      const unsigned char* from = x.data() + i * x.itemsize();
      if (route.widen) route.widen(from, widened, n);
      route.finish(route.widen ? widened : from, y.data() + i * y.itemsize(), n);
    }
  });
}
// Converts to the dtype `to`. Floats become integers by rounding toward zero; they saturate, and
// NaN becomes 0. Integers wrap. ONNX: Cast, CastLike.
OL_OP(cast, "(x: T[...], to: dtype[U]) -> (y: U[...]) elementwise", cast);

}  // namespace builtin

#ifndef OL_INFERENCE_ONLY
#include "gradients/cast.h"
#endif
