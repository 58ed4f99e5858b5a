// Conversion between any two dtypes.
#include "detail/dtypes.h"
#include "detail/elementwise/elementwise.h"

namespace builtin {

using Conversion = void (*)(const unsigned char* x, unsigned char* y, int64_t n);

template <class From, class To>
void convert_all(const unsigned char* x, unsigned char* y, int64_t n) {
  const From* __restrict from = reinterpret_cast<const From*>(x);
  To* __restrict to = reinterpret_cast<To*>(y);
  if constexpr ((kIsSmallFloat<From> && std::is_same_v<To, float>) ||
                (kIsSmallFloat<To> && std::is_same_v<From, float>)) {
    // The compiler doesn't vectorise these well by itself.
    ol::for_lanes<float>(n, [=](int64_t i, auto lanes) {
      ol::Vec<float>::load(from + i, lanes).store(to + i, lanes);
    });
  } else {
    for (int64_t i = 0; i < n; ++i) to[i] = convert_number<To>(from[i]);
  }
}

// To floats that a small float is rounded from as it would be from the values themselves.
template <class From>
void round_all_to_odd(const unsigned char* x, unsigned char* y, int64_t n) {
  const From* __restrict from = reinterpret_cast<const From*>(x);
  float* __restrict to = reinterpret_cast<float*>(y);
  for (int64_t i = 0; i < n; ++i) {
    if constexpr (std::is_integral_v<From>) {
      to[i] = ol::detail::round_to_odd(ol::detail::widen_to_odd(from[i]));
    } else {
      to[i] = ol::detail::round_to_odd(from[i]);
    }
  }
}

// The steps of a conversion, which together round once. Pairs of dtypes share their steps, so that
// there are far fewer loops to compile than pairs.
struct Route {
  Conversion steps[3];
  int count = 0;

  template <class From, class To>
  void add() {
    constexpr bool are_integers = std::is_integral_v<From> && std::is_integral_v<To>;
    if constexpr (std::is_same_v<From, To>) {
      return;
    } else if constexpr (kIsComplex<To> && !kIsComplex<From>) {
      add<From, decltype(To::real)>();
      steps[count++] = convert_all<decltype(To::real), To>;
    } else if constexpr (are_integers && !std::is_same_v<To, bool>) {
      // Wrapping around doesn't look at signs.
      using Source = std::conditional_t<sizeof(From) == 8, int64_t, From>;
      if constexpr (sizeof(From) != sizeof(To)) {
        steps[count++] = convert_all<Source, std::make_signed_t<To>>;
      }
    } else if constexpr (std::is_integral_v<From> && kIsSmallFloat<To> &&
                         !std::is_same_v<To, ol::bf16>) {
      add<From, float>(), add<float, To>();  // A float holds every integer within their range.
    } else if constexpr (kIsSmallFloat<To> && !std::is_same_v<From, float>) {
      steps[count++] = round_all_to_odd<From>;
      add<float, To>();
    } else {
      steps[count++] = convert_all<From, To>;
    }
  }

  template <class From>
  [[gnu::noinline]] void finish(ol::DType to) {
    with_type(type_id(to), [&](auto item) { add<From, decltype(item)>(); });
  }
};

// Which of float, double, int32_t, int64_t and uint64_t holds every value of T, or of its parts.
template <class T>
auto exactly(T x) {
  if constexpr (kIsComplex<T>) {
    return x.real;
  } else if constexpr (std::is_same_v<T, uint32_t>) {
    return int64_t(x);
  } else {
    return +x;
  }
}

Route route_between(ol::DType from, ol::DType to) {
  Route route;
  if (from == to) return route;
  with_type(type_id(from), [&](auto item) {
    using T = Lane<decltype(item)>;
    if constexpr (kIsComplex<T>) {
      if (to.is<bool>()) return route.add<T, bool>();
      if (to.is<Complex<float>>()) return route.add<T, Complex<float>>();
      if (to.is<Complex<double>>()) return route.add<T, Complex<double>>();
    }
    using Wide = decltype(exactly(T()));
    route.add<T, Wide>();
    route.finish<Wide>(to);
  });
  return route;
}

void cast(ol::In<ol::Any> x, ol::DType to, ol::Out<ol::Any> y) {
  const Route route = route_between(x.dtype(), to);
  ol::parallel_for(x.size(), kLightGrain, [&](int64_t begin, int64_t end) {
    constexpr int64_t kBlock = 1024;
    alignas(64) unsigned char between[2][kBlock * sizeof(double)];
    for (int64_t i = begin; i < end; i += kBlock) {
      const int64_t n = end - i < kBlock ? end - i : kBlock;
      const unsigned char* from = x.data() + i * x.itemsize();
      unsigned char* const last = y.data() + i * y.itemsize();
      if (route.count == 0) __builtin_memcpy(last, from, n * x.itemsize());
      for (int step = 0; step < route.count; ++step) {
        unsigned char* const next = step + 1 < route.count ? between[step] : last;
        route.steps[step](from, next, n);
        from = next;
      }
    }
  });
}
// Converts `x` to the dtype `to`. ONNX: Cast, CastLike.
//
// - A float becomes an integer by rounding toward zero. If it is out of range it saturates, so a
//   negative one becomes an unsigned 0. NaN becomes 0.
// - An integer that doesn't fit an integer dtype wraps around.
// - A number becomes a float by rounding once, to nearest, with ties to even. If it is out of range
//   it becomes infinite. `f8e4m3` has no infinity, and saturates at 448, as it does in PyTorch.
// - A complex number loses its imaginary part, except that as a `bool` it is true unless both parts
//   are 0.
OL_OP(cast, "(x: T[...], to: dtype[U]) -> (y: U[...]) elementwise", cast);

}  // namespace builtin

#ifndef OL_INFERENCE_ONLY
#include "gradients/cast.h"
#endif
