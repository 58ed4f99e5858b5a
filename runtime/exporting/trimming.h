// Comes before each built-in family, and leaves out what the model cannot call. Kernels are
// templates, so one that no record names is never compiled.
#pragma once

#include <oarlock/op.h>

#ifdef OL_INFERENCE_ONLY
#undef OL_GRAD
#define OL_GRAD(...) static_assert(true)
#endif

#ifdef OL_WITHOUT_FLOAT64
namespace oarlock::detail {

template <class Result, class... P>
constexpr bool takes_float64(Result (*)(P...)) {
  return ((Param<std::decay_t<P>>::param.dtype.code == OARLOCK_CODE_FLOAT &&
           Param<std::decay_t<P>>::param.dtype.bits == 64) ||
          ...);
}

template <class Kept, auto... Rest>
struct Narrowed {
  using type = Kept;
};
template <auto... Kept, auto Next, auto... Rest>
struct Narrowed<Functions<Kept...>, Next, Rest...>
    : Narrowed<
          std::conditional_t<takes_float64(Next), Functions<Kept...>, Functions<Kept..., Next>>,
          Rest...> {};

// A record that has no other functions keeps these.
template <auto... Kernels>
using WithoutFloat64 = std::conditional_t<(takes_float64(Kernels) && ...), Functions<Kernels...>,
                                          typename Narrowed<Functions<>, Kernels...>::type>;

}  // namespace oarlock::detail

#undef OARLOCK_FUNCTIONS
#define OARLOCK_FUNCTIONS(kind, op, variant, text, ...)                 \
  OARLOCK_EXPAND(__COUNTER__, OARLOCK_RECORD_##kind, op, variant, text, \
                 oarlock::detail::WithoutFloat64<__VA_ARGS__>, oarlock::detail::Values<>)
#endif
