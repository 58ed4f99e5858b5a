// Conversion between any two dtypes.
#include "detail/dtypes.h"
#include "detail/elementwise/elementwise.h"

namespace builtin {

using Conversion = void (*)(const unsigned char* x, unsigned char* y, int64_t n);

template <class From, class To>
void convert_all(const unsigned char* x, unsigned char* y, int64_t n) {
  const From* __restrict from = reinterpret_cast<const From*>(x);
  To* __restrict to = reinterpret_cast<To*>(y);
  if constexpr (std::is_same_v<From, ol::f16> && std::is_same_v<To, float>) {
    // The compiler doesn't vectorise this one by itself.
    ol::for_lanes<To>(
        n, [=](int64_t i, auto lanes) { ol::Vec<To>::load(from + i, lanes).store(to + i, lanes); });
  } else {
    for (int64_t i = 0; i < n; ++i) to[i] = convert_number<To>(from[i]);
  }
}

template <class From>
Conversion conversion_from(ol::DType to) {
  Conversion found = nullptr;
  with_type(type_id(to), [&](auto item) { found = convert_all<From, decltype(item)>; });
  return found;
}

// The narrow dtypes first widen, exactly, to float or int32_t, which halves the loops to compile.
struct Route {
  Conversion widen = nullptr, finish = nullptr;
};

Route route_between(ol::DType from, ol::DType to) {
  Route route;
  with_type(type_id(from), [&](auto item) {
    using T = Lane<decltype(item)>;
    if constexpr (sizeof(T) < 4) {
      using Wide = std::conditional_t<std::is_integral_v<T>, int32_t, float>;
      route = {convert_all<T, Wide>, conversion_from<Wide>(to)};
    } else {
      route.finish = conversion_from<T>(to);
    }
  });
  return route;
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
// Converts `x` to the dtype `to`. A float becomes an integer by rounding toward zero. If it is out
// of range it saturates, and NaN becomes 0. An integer that doesn't fit an integer dtype wraps
// around. ONNX: Cast, CastLike.
OL_OP(cast, "(x: T[...], to: dtype[U]) -> (y: U[...]) elementwise", cast);

}  // namespace builtin

#ifndef OL_INFERENCE_ONLY
#include "gradients/cast.h"
#endif
