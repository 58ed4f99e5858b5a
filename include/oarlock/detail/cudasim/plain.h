// The device of `using("...@cudasim")`: blocks share the host's threads, and nothing is watched.
#pragma once

#include <oarlock/detail/cudasim/block.h>
#include <oarlock/detail/services.h>

namespace oarlock::detail::cudasim {

struct Plain : Block<Plain> {
  static Plain& here() {
    struct Owner {
      Plain* device = new Plain;
      ~Owner() { delete device; }
    };
    static thread_local Owner owner;
    return *owner.device;
  }

  void on_switch() {}
  void on_exit() {}
  void on_arrival(Site, const Site*) {}
  void on_barrier(Site) {}
  void on_meeting(int, uint32_t, bool, bool) {}
  uint64_t undefined_value(const Meeting&) { return 0; }
};

inline const char* oarlock_sim_launch(const Launch& launch) {
  if (const char* refusal = check_limits(launch, Plain::here().fault)) return refusal;
  const int64_t grain = 4 * kMostThreads / volume(launch.block);
  parallel_for(volume(launch.grid), grain, [&](int64_t begin, int64_t end) {
    Plain& device = Plain::here();
    bool going = device.begin(launch, false);
    while (going && begin < end) going = device.run(begin++);
    if (!going) fail(static_cast<const char*>(device.fault.text));
  });
  return nullptr;
}

inline void oarlock_sim_stop(const char* kind, const char* what, Site site) {
  Plain::here().stop_at(kind, what, site);
}
inline Votes oarlock_sim_barrier(bool predicate, Site site) {
  return Plain::here().barrier(predicate, site);
}
inline uint64_t oarlock_sim_meet(const Meeting& meeting) { return Plain::here().meet(meeting); }
inline void oarlock_sim_yield() { Plain::here().yield(); }

inline void oarlock_sim_atomic(const void*, size_t, Atomic) {}
inline void oarlock_sim_fence(bool) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline int oarlock_sim_returning(Site) { return 0; }
inline void oarlock_sim_adopt(void*, size_t, bool) {}
inline void oarlock_sim_forget(void*) {}

inline const char* oarlock_sim_transfer(void* target, const void* source, int fill, size_t bytes,
                                        int, Site) {
  source ? __builtin_memmove(target, source, bytes) : __builtin_memset(target, fill, bytes);
  return nullptr;
}

}  // namespace oarlock::detail::cudasim
