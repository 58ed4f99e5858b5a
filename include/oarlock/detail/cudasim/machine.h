// What the CUDA language asks of the simulated device. There are two of those: plain.h is fast and
// part of the op, and the checker's watches every access and is linked with an instrumented build.
#pragma once

#include <oarlock/detail/cudasim/vectors.h>

#include <cstddef>
#include <cstdint>

#define OARLOCK_SIM_INLINE __attribute__((always_inline)) inline

namespace oarlock::detail::cudasim {

// The limits of compute capability 8.0. Those of 9.0 are the same or wider.
inline constexpr int kLanes = 32;
inline constexpr unsigned kMostThreads = 1024;
inline constexpr dim3 kLargestBlock{1024, 1024, 64};
inline constexpr dim3 kLargestGrid{0x7fffffff, 65535, 65535};
inline constexpr size_t kMostStaticShared = 48 * 1024;
inline constexpr size_t kMostShared = 163 * 1024;

// In a watched build, shared variables start this far apart, so that an overflow lands in a gap.
inline constexpr size_t kSharedSpacing = 64 * 1024;

#ifdef OARLOCK_CUDASIM_WATCHED
#define OARLOCK_SIM_SHARED __attribute__((aligned(oarlock::detail::cudasim::kSharedSpacing)))
#define OARLOCK_SIM_UNWATCHED __attribute__((no_sanitize("thread")))
#else
#define OARLOCK_SIM_SHARED __attribute__((aligned(16)))
#define OARLOCK_SIM_UNWATCHED
#endif

// As a default argument, the place of the call.
struct Site {
  Site(const char* file = __builtin_FILE(), int line = __builtin_LINE(),
       const char* name = __builtin_FUNCTION())
      : file(file),
        line(line),
        function(static_cast<uint32_t>(reinterpret_cast<uintptr_t>(name))) {}
  const char* file;
  int line;
  uint32_t
      function;  // enough of its name's address to tell it from others, and to fit two registers
};

// The built-in variables of one thread of the host.
struct Registers {
  uint3 *thread_index, *block_index;
  dim3 *block_size, *grid_size;
};

struct Launch {
  void (*body)(const void* closure);
  const void* closure;
  size_t closure_bytes;
  const void* kernel;
  dim3 grid, block;
  size_t shared_bytes;
  Registers (*registers)();
  void* dynamic_shared;  // that of the launching thread
};

// What the lanes of a warp meet for.
enum class Purpose : uint8_t {
  kSync,
  kShuffle,   // gives the value of the lane `source`
  kBallot,    // gives the lanes whose value is not 0, and in the upper half all that met
  kGather,    // gives the lanes that met, and their values in `gathered`
  kConverge,  // gives the lanes that have come to the same place
};

struct Meeting {
  Purpose purpose;
  uint32_t mask;
  uint64_t value;
  int source;
  uint64_t* gathered;
  Site site;
};

// The threads at a barrier, and those of them whose predicate holds.
struct Votes {
  int all, ayes;
};

// Reading a word that others accumulate into is a race. Reading one that they exchange, as a
// compare-and-swap loop does before its first turn, is not.
enum class Atomic : uint8_t { kAccumulate, kExchange };

}  // namespace oarlock::detail::cudasim

#ifdef OARLOCK_CUDASIM_WATCHED
#define OARLOCK_SIM_API extern "C" __attribute__((visibility("default")))
#else
#define OARLOCK_SIM_API inline
#endif

namespace oarlock::detail::cudasim {

// Runs a grid to its end. Gives null, or why it stopped.
OARLOCK_SIM_API const char* oarlock_sim_launch(const Launch& launch);
// Ends the launch from one of its threads. `kind` is a kind of failure, as the checker names it.
OARLOCK_SIM_API __attribute__((noreturn)) void oarlock_sim_stop(const char* kind, const char* what,
                                                                Site site);
OARLOCK_SIM_API Votes oarlock_sim_barrier(bool predicate, Site site);
OARLOCK_SIM_API uint64_t oarlock_sim_meet(const Meeting& meeting);
// Lets another thread of the block run.
OARLOCK_SIM_API void oarlock_sim_yield();

// These tell the device what instrumentation cannot see.
OARLOCK_SIM_API void oarlock_sim_atomic(const void* address, size_t bytes, Atomic kind);
OARLOCK_SIM_API void oarlock_sim_fence(bool whole_device);
OARLOCK_SIM_API int oarlock_sim_returning(Site site = {});
OARLOCK_SIM_API void oarlock_sim_adopt(void* data, size_t bytes, bool outlives_call);
OARLOCK_SIM_API void oarlock_sim_forget(void* data);
// A copy or a fill that the host asks for: `source` is null for a fill. Gives null, or its fault.
OARLOCK_SIM_API const char* oarlock_sim_transfer(void* target, const void* source, int fill,
                                                 size_t bytes, int direction, Site site);

}  // namespace oarlock::detail::cudasim
