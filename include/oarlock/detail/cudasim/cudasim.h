// The CUDA language for a host compiler, and the simulator's side of <oarlock/cuda.h>. Like the
// headers that nvcc includes by itself, it comes before the first line of a .cu file.
#pragma once

#include <oarlock/detail/cudasim/machine.h>
#include <oarlock/detail/target.h>

// A view that a kernel holds finds its dims in host memory here, which is not the kernel's fault.
#undef OARLOCK_ANYWHERE
#define OARLOCK_ANYWHERE OARLOCK_SIM_UNWATCHED

// Whatever the macros at the end must not touch comes first.
#include <assert.h>
#include <limits.h>
#include <oarlock/detail/cudasim/atomics.h>
#include <oarlock/detail/cudasim/maths.h>
#include <oarlock/detail/cudasim/runtime.h>
#include <oarlock/detail/cudasim/threads.h>
#include <oarlock/op.h>
#include <stdio.h>
#include <string.h>

#include <new>
#include <utility>

#ifndef OARLOCK_CUDASIM_WATCHED
#include <oarlock/detail/cudasim/plain.h>
#endif

// A thread of the host runs one block at a time, so shared memory is that thread's own storage.
// The builder has the linker make every `extern __shared__` array a name for this one.
#ifdef __clang__
#pragma clang diagnostic ignored "-Wundefined-internal"
#endif
extern "C" {
[[gnu::weak]] OARLOCK_SIM_SHARED __thread char oarlock_dynamic_shared[oarlock_sim::kMostShared];
}

namespace oarlock::detail::cudasim {

inline void* dynamic_shared() { return oarlock_dynamic_shared; }

// The life of device memory that the host function gets for itself.
inline void adopt(void* data, int64_t bytes) { oarlock_sim_adopt(data, bytes, false); }
inline void forget(void* data) { oarlock_sim_forget(data); }

template <class... Params>
void launch(void (*kernel)(Params...), dim3 grid, dim3 block, size_t shared_bytes,
            Params... arguments) {
  const auto call = [=]() OARLOCK_SIM_UNWATCHED { kernel(arguments...); };
  const auto body = [](const void* closure)
                        OARLOCK_SIM_UNWATCHED { (*static_cast<decltype(call)*>(closure))(); };
  const auto registers = [] { return Registers{&threadIdx, &blockIdx, &blockDim, &gridDim}; };
  const char* fault =
      oarlock_sim_launch({body, &call, sizeof call, reinterpret_cast<const void*>(kernel), grid,
                          block, shared_bytes, registers, oarlock_dynamic_shared});
  if (fault) fail(fault);
}

[[noreturn]] inline void assertion_failed(const char* text, const char* file, unsigned line,
                                          const char*) {
  Failure failure;
  failure.add("assert("), failure.add(text), failure.add(") failed at ");
  failure.add(file), failure.add(":"), failure.add(line);
  throw failure;
}

template <class T>
constexpr size_t alignment() {
  return alignof(T);
}
template <size_t kBytes>
constexpr size_t alignment() {
  return kBytes;
}

template <class... Others>
constexpr int first_of(int first, Others...) {
  return first;
}

}  // namespace oarlock::detail::cudasim

namespace oarlock {

template <class T>
T* allocate_prepared_on_device(int64_t size) {
  T* data = allocate_prepared<T>(size);
  detail::cudasim::adopt(data, size * sizeof(T));
  return data;
}

}  // namespace oarlock

#define allocate_prepared allocate_prepared_on_device

#define __CUDA_ARCH__ 800
#define __host__
#define __device__
#define __constant__
#define __managed__
#define __grid_constant__
#define __maxnreg__(...)
#define __noinline__  // empty, since the standard library has it inside attributes
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ OARLOCK_SIM_SHARED thread_local
#define __builtin_assume(...) void()
#define __assert_fail oarlock_sim::assertion_failed
// To a host compiler it would promise that no other thread writes there during a barrier.
#define __restrict__
#define __restrict
// nvcc takes `__shared__ alignas(16) float x[4]`; a host compiler takes only an attribute there.
#define alignas(...) __align__((oarlock_sim::alignment<__VA_ARGS__>()))

// The checker reads the bound from the number of no-ops in front of the kernel. clang takes no
// template parameter in this attribute.
#if defined(OARLOCK_CUDASIM_WATCHED) && !defined(__clang__)
#define __launch_bounds__(...)                                                \
  __attribute__((patchable_function_entry(oarlock_sim::first_of(__VA_ARGS__), \
                                          oarlock_sim::first_of(__VA_ARGS__))))
#else
#define __launch_bounds__(...)
#endif

#ifdef OARLOCK_CUDASIM_WATCHED
// gcc doesn't instrument the loads and stores of a struct that a call takes or gives.
#define __global__ __attribute__((flatten))
// A thread may return before a barrier, but may not go around one. Only the source tells which.
#define return                                                                          \
  switch (__builtin_is_constant_evaluated() ? 0 : oarlock_sim::oarlock_sim_returning()) \
  default:                                                                              \
    return
#else
#define __global__
#endif
