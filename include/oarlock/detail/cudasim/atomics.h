// Atomic functions, for the types that CUDA has them for. They are real: blocks may run at once.
#pragma once

#include <oarlock/detail/cudasim/threads.h>

#include <type_traits>

namespace oarlock::detail::cudasim {

// Replaces the value by `change(value)`, and gives the old one.
template <class T, class Change>
OARLOCK_SIM_INLINE T update(T* address, Atomic kind, Change change) {
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t,
                                  std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;
  oarlock_sim_atomic(address, sizeof(T), kind);
  Bits* word = reinterpret_cast<Bits*>(address);
  Bits before = __atomic_load_n(word, __ATOMIC_RELAXED), after;
  do {
    after = static_cast<Bits>(to_word<T>(change(from_word<T>(before))));
  } while (
      !__atomic_compare_exchange_n(word, &before, after, true, __ATOMIC_ACQ_REL, __ATOMIC_RELAXED));
  // One that changes nothing may be polling for what another thread has yet to do.
  if (before == after) oarlock_sim_yield();
  return from_word<T>(before);
}

}  // namespace oarlock::detail::cudasim

// A template's body is compiled only if it is called.
#define OARLOCK_SIM_ATOMIC(T, name, kind, result)                                     \
  template <class U = T>                                                              \
  OARLOCK_SIM_INLINE T name(T* address, T value) {                                    \
    return oarlock_sim::update<U>(address, oarlock_sim::Atomic::kind,                 \
                                  [=]([[maybe_unused]] U old) { return U(result); }); \
  }
#define OARLOCK_SIM_CAS(T)                                                               \
  template <class U = T>                                                                 \
  OARLOCK_SIM_INLINE T atomicCAS(T* address, T expected, T value) {                      \
    return oarlock_sim::update<U>(address, oarlock_sim::Atomic::kExchange,               \
                                  [=](U old) { return old == expected ? value : old; }); \
  }
#define OARLOCK_SIM_EXTREMES(T)                                          \
  OARLOCK_SIM_ATOMIC(T, atomicMin, kExchange, value < old ? value : old) \
  OARLOCK_SIM_ATOMIC(T, atomicMax, kExchange, value > old ? value : old) \
  OARLOCK_SIM_ATOMIC(T, atomicAnd, kExchange, old bitand value)          \
  OARLOCK_SIM_ATOMIC(T, atomicOr, kExchange, old bitor value)            \
  OARLOCK_SIM_ATOMIC(T, atomicXor, kAccumulate, old ^ value)
#define OARLOCK_SIM_INTEGER(T)                                                   \
  OARLOCK_SIM_EXTREMES(T)                                                        \
  OARLOCK_SIM_CAS(T)                                                             \
  OARLOCK_SIM_ATOMIC(T, atomicAdd, kAccumulate, uint64_t(old) + uint64_t(value)) \
  OARLOCK_SIM_ATOMIC(T, atomicExch, kExchange, value)

OARLOCK_SIM_INTEGER(int)
OARLOCK_SIM_INTEGER(unsigned)
OARLOCK_SIM_INTEGER(unsigned long long)
OARLOCK_SIM_EXTREMES(long long)
OARLOCK_SIM_CAS(unsigned short)
OARLOCK_SIM_ATOMIC(int, atomicSub, kAccumulate, unsigned(old) - unsigned(value))
OARLOCK_SIM_ATOMIC(unsigned, atomicSub, kAccumulate, old - value)
OARLOCK_SIM_ATOMIC(unsigned, atomicInc, kAccumulate, old >= value ? 0 : old + 1)
OARLOCK_SIM_ATOMIC(unsigned, atomicDec, kAccumulate, old == 0 || old > value ? value : old - 1)
OARLOCK_SIM_ATOMIC(float, atomicAdd, kAccumulate, old + value)
OARLOCK_SIM_ATOMIC(float, atomicExch, kExchange, value)
OARLOCK_SIM_ATOMIC(double, atomicAdd, kAccumulate, old + value)
#undef OARLOCK_SIM_CAS
#undef OARLOCK_SIM_EXTREMES
#undef OARLOCK_SIM_INTEGER

#define OARLOCK_SIM_SCOPE(name, scope)                                \
  template <class T, class... Values>                                 \
  OARLOCK_SIM_INLINE T name##_##scope(T* address, Values... values) { \
    return name(address, values...);                                  \
  }
#define OARLOCK_SIM_SCOPES(name) OARLOCK_SIM_SCOPE(name, block) OARLOCK_SIM_SCOPE(name, system)
OARLOCK_SIM_SCOPES(atomicAdd)
OARLOCK_SIM_SCOPES(atomicSub)
OARLOCK_SIM_SCOPES(atomicExch)
OARLOCK_SIM_SCOPES(atomicMin)
OARLOCK_SIM_SCOPES(atomicMax)
OARLOCK_SIM_SCOPES(atomicInc)
OARLOCK_SIM_SCOPES(atomicDec)
OARLOCK_SIM_SCOPES(atomicCAS)
OARLOCK_SIM_SCOPES(atomicAnd)
OARLOCK_SIM_SCOPES(atomicOr)
OARLOCK_SIM_SCOPES(atomicXor)
#undef OARLOCK_SIM_SCOPE
#undef OARLOCK_SIM_SCOPES
