// Built-in variables, barriers, fences, and the functions of a warp.
#pragma once

#include <oarlock/detail/cudasim/machine.h>
#include <oarlock/detail/half.h>

// They lie among the shared variables, and so keep the same distance.
OARLOCK_SIM_SHARED inline thread_local uint3 threadIdx, blockIdx;
OARLOCK_SIM_SHARED inline thread_local dim3 blockDim, gridDim;
inline constexpr int warpSize = oarlock::detail::cudasim::kLanes;

namespace oarlock::detail::cudasim {

OARLOCK_SIM_INLINE unsigned thread_rank() {
  return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
}
OARLOCK_SIM_INLINE int lane() { return thread_rank() % kLanes; }

template <class T>
OARLOCK_SIM_INLINE uint64_t to_word(T value) {
  static_assert(sizeof(T) <= 8, "the functions of a warp take values of up to 8 bytes");
  uint64_t word = 0;
  __builtin_memcpy(&word, &value, sizeof value);
  return word;
}

template <class T>
OARLOCK_SIM_INLINE T from_word(uint64_t word, T value = T()) {
  __builtin_memcpy(static_cast<void*>(&value), &word, sizeof value);
  return value;
}

enum class Shuffle { kIndex, kUp, kDown, kXor };

// As in PTX, only the five low bits of the operand count.
OARLOCK_SIM_UNWATCHED inline uint64_t shuffle(Shuffle mode, unsigned mask, uint64_t value,
                                              int operand, int width, Site site) {
  if (width < 1 || width > kLanes || (width & (width - 1))) {
    oarlock_sim_stop("warp-mask", "a shuffle's width is not a power of two up to 32", site);
  }
  const int own = lane(), first = own & -width, last = own | (width - 1), b = operand & 31;
  int source = first | (b & (width - 1));
  if (mode == Shuffle::kUp) source = own - b < first ? own : own - b;
  if (mode == Shuffle::kDown) source = own + b > last ? own : own + b;
  if (mode == Shuffle::kXor) source = (own ^ b) > last ? own : own ^ b;
  return oarlock_sim_meet({Purpose::kShuffle, mask, value, source, nullptr, site});
}

OARLOCK_SIM_UNWATCHED inline uint64_t ballot(unsigned mask, bool predicate, Site site) {
  return oarlock_sim_meet({Purpose::kBallot, mask, predicate, 0, nullptr, site});
}

// `step(result, lane, value)` for each lane that takes part, from the lowest.
template <class R, class T, class Step>
R fold(unsigned mask, T value, Site site, R result, Step step) {
  uint64_t values[kLanes];
  uint32_t left = oarlock_sim_meet({Purpose::kGather, mask, to_word(value), 0, values, site});
  for (; left; left &= left - 1) {
    result = step(result, __builtin_ctz(left), from_word(values[__builtin_ctz(left)], value));
  }
  return result;
}

}  // namespace oarlock::detail::cudasim

namespace oarlock_sim = oarlock::detail::cudasim;

inline void __syncthreads(oarlock_sim::Site site = {}) {
  oarlock_sim::oarlock_sim_barrier(false, site);
}
inline int __syncthreads_count(int predicate, oarlock_sim::Site site = {}) {
  return oarlock_sim::oarlock_sim_barrier(predicate, site).ayes;
}
inline int __syncthreads_and(int predicate, oarlock_sim::Site site = {}) {
  return !__syncthreads_count(!predicate, site);
}
inline int __syncthreads_or(int predicate, oarlock_sim::Site site = {}) {
  return __syncthreads_count(predicate, site) > 0;
}
OARLOCK_SIM_UNWATCHED inline void __syncwarp(unsigned mask = ~0u, oarlock_sim::Site site = {}) {
  oarlock_sim::oarlock_sim_meet({oarlock_sim::Purpose::kSync, mask, 0, 0, nullptr, site});
}

inline void __threadfence_block() { oarlock_sim::oarlock_sim_fence(false); }
inline void __threadfence() { oarlock_sim::oarlock_sim_fence(true); }
inline void __threadfence_system() { __threadfence(); }
inline void __nanosleep(unsigned) { oarlock_sim::oarlock_sim_yield(); }
[[noreturn]] inline void __trap(oarlock_sim::Site site = {}) {
  oarlock_sim::oarlock_sim_stop("error", "__trap()", site);
}

inline unsigned __activemask(oarlock_sim::Site site = {}) {
  return oarlock_sim::oarlock_sim_meet({oarlock_sim::Purpose::kConverge, ~0u, 0, 0, nullptr, site});
}
inline unsigned __ballot_sync(unsigned mask, int predicate, oarlock_sim::Site site = {}) {
  return static_cast<unsigned>(oarlock_sim::ballot(mask, predicate, site));
}
inline int __any_sync(unsigned mask, int predicate, oarlock_sim::Site site = {}) {
  return __ballot_sync(mask, predicate, site) != 0;
}
inline int __all_sync(unsigned mask, int predicate, oarlock_sim::Site site = {}) {
  return !__ballot_sync(mask, !predicate, site);
}
inline int __uni_sync(unsigned mask, int predicate, oarlock_sim::Site site = {}) {
  const uint64_t votes = oarlock_sim::ballot(mask, predicate, site);
  return !uint32_t(votes) || uint32_t(votes) == votes >> 32;
}

#define OARLOCK_SIM_SHUFFLE(name, mode)                                                            \
  template <class T>                                                                               \
  T name(unsigned mask, T value, int operand, int width = warpSize, oarlock_sim::Site site = {}) { \
    return oarlock_sim::from_word(                                                                 \
        oarlock_sim::shuffle(oarlock_sim::Shuffle::mode, mask, oarlock_sim::to_word(value),        \
                             operand, width, site),                                                \
        value);                                                                                    \
  }
OARLOCK_SIM_SHUFFLE(__shfl_sync, kIndex)
OARLOCK_SIM_SHUFFLE(__shfl_up_sync, kUp)
OARLOCK_SIM_SHUFFLE(__shfl_down_sync, kDown)
OARLOCK_SIM_SHUFFLE(__shfl_xor_sync, kXor)
#undef OARLOCK_SIM_SHUFFLE

template <class T>
unsigned __match_any_sync(unsigned mask, T value, oarlock_sim::Site site = {}) {
  return oarlock_sim::fold(mask, value, site, 0u, [=](unsigned same, int lane, T other) {
    return same | unsigned{oarlock_sim::to_word(other) == oarlock_sim::to_word(value)} << lane;
  });
}
template <class T>
unsigned __match_all_sync(unsigned mask, T value, int* all, oarlock_sim::Site site = {}) {
  *all = oarlock_sim::fold(mask, value, site, true, [=](bool same, int, T other) {
    return same && oarlock_sim::to_word(other) == oarlock_sim::to_word(value);
  });
  return *all ? mask : 0;
}

#define OARLOCK_SIM_REDUCE(name, start, step)                                     \
  template <class U, class T = decltype(U() | 0)>                                 \
  T __reduce_##name##_sync(unsigned mask, U value, oarlock_sim::Site site = {}) { \
    static_assert(sizeof(T) == 4, "a warp reduces 32-bit integers only");         \
    return oarlock_sim::fold(mask, T(value), site, T(start),                      \
                             [](T a, int, T b) { return T(step); });              \
  }
OARLOCK_SIM_REDUCE(add, 0, unsigned(a) + unsigned(b))
OARLOCK_SIM_REDUCE(min, value, b < a ? b : a)
OARLOCK_SIM_REDUCE(max, value, b > a ? b : a)
OARLOCK_SIM_REDUCE(and, value, a bitand b)
OARLOCK_SIM_REDUCE(or, value, a bitor b)
OARLOCK_SIM_REDUCE(xor, 0, a ^ b)
#undef OARLOCK_SIM_REDUCE

// Cache hints make no difference here.
#define OARLOCK_SIM_LOAD(name)                  \
  template <class T>                            \
  OARLOCK_SIM_INLINE T name(const T* address) { \
    return *address;                            \
  }
#define OARLOCK_SIM_STORE(name)                       \
  template <class T, class U>                         \
  OARLOCK_SIM_INLINE void name(T* address, U value) { \
    *address = value;                                 \
  }
OARLOCK_SIM_LOAD(__ldg)
OARLOCK_SIM_LOAD(__ldca)
OARLOCK_SIM_LOAD(__ldcg)
OARLOCK_SIM_LOAD(__ldcs)
OARLOCK_SIM_LOAD(__ldcv)
OARLOCK_SIM_LOAD(__ldlu)
OARLOCK_SIM_STORE(__stcg)
OARLOCK_SIM_STORE(__stcs)
OARLOCK_SIM_STORE(__stwb)
OARLOCK_SIM_STORE(__stwt)
#undef OARLOCK_SIM_LOAD
#undef OARLOCK_SIM_STORE
