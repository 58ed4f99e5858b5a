// The entries of the checker's device: for the checker, for the CUDA language, and for the calls
// that -fsanitize=thread,alignment puts into an op, whose runtimes this library stands in for.
#include "device.h"

#define EXPORT extern "C" __attribute__((visibility("default")))
#define CALLER __builtin_return_address(0)

using oarlock::watcher::Device;
using oarlock::watcher::Kind;
using oarlock::watcher::Space;

namespace {

[[gnu::always_inline]] inline void touch(const void* address, size_t bytes, Kind kind,
                                         const void* caller) {
  if (Device::instance && bytes) Device::instance->access(address, bytes, kind, caller);
}

}  // namespace

EXPORT void oarlock_sim_begin(const void* library, uint64_t steps, double seconds, int poison,
                              bool backwards, const char* survives) {
  if (!Device::instance) Device::instance = new Device;
  Device::here().begin_call({library, steps, seconds, poison, backwards, survives});
}

EXPORT void oarlock_sim_watch(const char* name, void* data, size_t bytes, size_t itemsize,
                              bool writable) {
  Device::here().add({name, data, bytes, writable ? Space::kGlobal : Space::kInput, itemsize});
}

// Gives the kind of fault and its text, the two uses of undefined values, and the faults that the
// call survived. Any may be empty.
EXPORT void oarlock_sim_end(const char* (&texts)[5]) {
  Device& device = Device::here();
  device.end_call();
  texts[0] = device.fault.kind ? device.fault.kind : "";
  texts[1] = device.fault.kind ? device.fault.text : "";
  texts[2] = device.unset_shared.c_str();
  texts[3] = device.absent_lane.c_str();
  texts[4] = device.survived.c_str();
}

namespace oarlock::detail::cudasim {

const char* oarlock_sim_launch(const Launch& launch) { return Device::here().launch(launch); }
void oarlock_sim_stop(const char* kind, const char* what, Site site) {
  Device::here().stop_at(kind, what, site);
}
Votes oarlock_sim_barrier(bool predicate, Site site) {
  return Device::here().barrier(predicate, site);
}
uint64_t oarlock_sim_meet(const Meeting& meeting) { return Device::here().meet(meeting); }
void oarlock_sim_yield() { Device::here().yield(); }

void oarlock_sim_atomic(const void* address, size_t bytes, Atomic kind) {
  touch(address, bytes, kind == Atomic::kExchange ? Kind::kExchange : Kind::kAccumulate, CALLER);
  if (reinterpret_cast<uintptr_t>(address) % bytes)
    Device::here().misaligned(address, bytes, CALLER);
}
void oarlock_sim_fence(bool whole_device) { Device::here().fence(whole_device); }
int oarlock_sim_returning(Site site) {
  if (Device::instance && Device::here().in_kernel()) Device::here().returning(site);
  return 0;
}

void oarlock_sim_adopt(void* data, size_t bytes, bool outlives_call) {
  if (outlives_call)
    return Device::here().add({"cudaMalloc's memory", data, bytes, Space::kLasting});
  Device::here().add({"scratch or prepared memory", data, bytes, Space::kGlobal});
}
void oarlock_sim_forget(void* data) { Device::here().remove(data); }

const char* oarlock_sim_transfer(void* target, const void* source, int fill, size_t bytes,
                                 int direction, Site site) {
  // In cudaMemcpyKind, bit 0 says that the target is on the device, and bit 1 that the source is.
  const char* fault =
      Device::here().transfer(target, source, bytes, direction & 1, direction & 2, site);
  if (!fault) source ? std::memmove(target, source, bytes) : std::memset(target, fill, bytes);
  return fault;
}

}  // namespace oarlock::detail::cudasim

#define HOOK(name, bytes, kind) \
  EXPORT void __tsan_##name##bytes(void* address) { touch(address, bytes, Kind::kind, CALLER); }
#define HOOKS(prefix, bytes)                        \
  HOOK(prefix##read, bytes, kRead)                  \
  HOOK(prefix##write, bytes, kWrite)                \
  HOOK(prefix##volatile_read, bytes, kVolatileRead) \
  HOOK(prefix##volatile_write, bytes, kVolatileWrite)
#define EVERY_SIZE(prefix) \
  HOOKS(prefix, 1) HOOKS(prefix, 2) HOOKS(prefix, 4) HOOKS(prefix, 8) HOOKS(prefix, 16)
EVERY_SIZE()
EVERY_SIZE(unaligned_)

EXPORT void __tsan_read_range(void* address, size_t bytes) {
  touch(address, bytes, Kind::kRead, CALLER);
}
EXPORT void __tsan_write_range(void* address, size_t bytes) {
  touch(address, bytes, Kind::kWrite, CALLER);
}

// The linker sends the C library's names to the first of each pair; clang 16 calls the second.
#define COPY(name)                                                    \
  EXPORT void* name(void* target, const void* source, size_t bytes) { \
    touch(source, bytes, Kind::kRead, CALLER);                        \
    touch(target, bytes, Kind::kWrite, CALLER);                       \
    return std::memmove(target, source, bytes);                       \
  }
#define FILL(name)                                          \
  EXPORT void* name(void* target, int fill, size_t bytes) { \
    touch(target, bytes, Kind::kWrite, CALLER);             \
    return std::memset(target, fill, bytes);                \
  }
COPY(__wrap_memcpy)
COPY(__tsan_memcpy)
COPY(__wrap_memmove)
COPY(__tsan_memmove)
FILL(__wrap_memset)
FILL(__tsan_memset)

// CUDA's atomics announce themselves, and only one thread runs, so these just do their work.
#define CHANGE(bits, name, result)                                                               \
  EXPORT uint##bits##_t __tsan_atomic##bits##_##name(uint##bits##_t* word, uint##bits##_t value, \
                                                     int) {                                      \
    return std::exchange(*word, result);                                                         \
  }
#define SWAP(bits, name)                                                                \
  EXPORT bool __tsan_atomic##bits##_compare_exchange_##name(                            \
      uint##bits##_t* word, uint##bits##_t* expected, uint##bits##_t value, int, int) { \
    return __atomic_compare_exchange_n(word, expected, value, false, __ATOMIC_RELAXED,  \
                                       __ATOMIC_RELAXED);                               \
  }
#define ATOMICS(bits)                                                                           \
  EXPORT uint##bits##_t __tsan_atomic##bits##_load(uint##bits##_t* word, int) { return *word; } \
  EXPORT uint##bits##_t __tsan_atomic##bits##_compare_exchange_val(                             \
      uint##bits##_t* word, uint##bits##_t expected, uint##bits##_t value, int, int) {          \
    return std::exchange(*word, *word == expected ? value : *word);                             \
  }                                                                                             \
  SWAP(bits, weak)                                                                              \
  SWAP(bits, strong)                                                                            \
  CHANGE(bits, store, value)                                                                    \
  CHANGE(bits, exchange, value)                                                                 \
  CHANGE(bits, fetch_add, *word + value)                                                        \
  CHANGE(bits, fetch_sub, *word - value)
ATOMICS(8)
ATOMICS(16)
ATOMICS(32)
ATOMICS(64)

EXPORT void __tsan_init() {}
EXPORT void __tsan_func_entry(void*) {}
EXPORT void __tsan_func_exit() {}
EXPORT void __tsan_vptr_read(void**) {}
EXPORT void __tsan_vptr_update(void**, void*) {}
EXPORT void __tsan_atomic_thread_fence(int) {}
EXPORT void __tsan_atomic_signal_fence(int) {}
EXPORT void __tsan_ignore_thread_begin() {}
EXPORT void __tsan_ignore_thread_end() {}

// UndefinedBehaviorSanitizer's TypeMismatchData.
struct Mismatch {
  const char* file;
  uint32_t line, column;
  const void* type;
  uint8_t log_alignment;
};

EXPORT void __ubsan_handle_type_mismatch_v1(const Mismatch* mismatch, const void* address) {
  if (!Device::instance || !Device::here().in_kernel()) return;
  Device::here().misaligned(address, size_t{1} << mismatch->log_alignment, CALLER);
}
EXPORT void __ubsan_handle_alignment_assumption(const void*, size_t, size_t, size_t) {}
