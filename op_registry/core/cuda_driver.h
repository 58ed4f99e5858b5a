// NVIDIA's driver, opened when it is first needed. Nothing of Oarlock links to it.
//
// These declarations follow the CUDA Driver API's manual, and a test holds them against cuda.h.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "core/device.h"

namespace oarlock::core::cuda {

using Result = int;                  // CUresult
using Address = unsigned long long;  // CUdeviceptr
using Handle = void*;                // CUcontext, CUstream, CUevent and the like
using Callback = void (*)(void*);    // CUhostFn

// CUmemPoolProps
struct PoolProperties {
  int allocation_type, handle_types, location_type, location_id;
  void* win32_security;
  unsigned char rest[64];
};

// CUDA_MEMCPY2D
struct RowCopy {
  struct Side {
    size_t x_bytes, y;
    int memory_type;
    const void* host;
    Address device;
    Handle array;
    size_t pitch;
  } from, to;
  size_t row_bytes, rows;
};

// X(our name, cuda.h's name, value)
#define OARLOCK_CUDA_CONSTANTS(X)                                   \
  X(kInvalidValue, CUDA_ERROR_INVALID_VALUE, 1)                     \
  X(kOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY, 2)                      \
  X(kNoDevice, CUDA_ERROR_NO_DEVICE, 100)                           \
  X(kNotReady, CUDA_ERROR_NOT_READY, 600)                           \
  X(kWouldJoinCapture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, 906)     \
  X(kMultiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16) \
  X(kMemoryKilohertz, CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 36)    \
  X(kBusBits, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 37)      \
  X(kMajor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)       \
  X(kMinor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)       \
  X(kHasPools, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, 115)     \
  X(kUnifiedMemory, CU_MEMORYTYPE_UNIFIED, 4)                       \
  X(kPinnedAllocation, CU_MEM_ALLOCATION_TYPE_PINNED, 1)            \
  X(kDeviceLocation, CU_MEM_LOCATION_TYPE_DEVICE, 1)                \
  X(kReleaseThreshold, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, 4)        \
  X(kNonBlockingStream, CU_STREAM_NON_BLOCKING, 1)                  \
  X(kUntimedEvent, CU_EVENT_DISABLE_TIMING, 2)                      \
  X(kCaptureActive, CU_STREAM_CAPTURE_STATUS_ACTIVE, 1)             \
  X(kRelaxedCapture, CU_STREAM_CAPTURE_MODE_RELAXED, 2)             \
  X(kUnawaitedDestructor, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC, 1)     \
  X(kMoveReferences, CU_GRAPH_USER_OBJECT_MOVE, 1)

// X(our name, the driver's symbol, parameters). Each returns a Result.
#define OARLOCK_CUDA_FUNCTIONS(X)                                                              \
  X(init, cuInit, unsigned)                                                                    \
  X(version, cuDriverGetVersion, int*)                                                         \
  X(error_name, cuGetErrorName, Result, const char**)                                          \
  X(error_text, cuGetErrorString, Result, const char**)                                        \
  X(device_count, cuDeviceGetCount, int*)                                                      \
  X(device, cuDeviceGet, int*, int)                                                            \
  X(device_name, cuDeviceGetName, char*, int, int)                                             \
  X(device_attribute, cuDeviceGetAttribute, int*, int, int)                                    \
  X(device_memory, cuDeviceTotalMem_v2, size_t*, int)                                          \
  X(retain_context, cuDevicePrimaryCtxRetain, Handle*, int)                                    \
  X(push_context, cuCtxPushCurrent_v2, Handle)                                                 \
  X(pop_context, cuCtxPopCurrent_v2, Handle*)                                                  \
  X(memory_left, cuMemGetInfo_v2, size_t*, size_t*)                                            \
  X(allocate, cuMemAlloc_v2, Address*, size_t)                                                 \
  X(free, cuMemFree_v2, Address)                                                               \
  X(create_pool, cuMemPoolCreate, Handle*, const PoolProperties*)                              \
  X(set_pool_attribute, cuMemPoolSetAttribute, Handle, int, void*)                             \
  X(allocate_async, cuMemAllocFromPoolAsync, Address*, size_t, Handle, Handle)                 \
  X(free_async, cuMemFreeAsync, Address, Handle)                                               \
  X(copy_to_device, cuMemcpyHtoDAsync_v2, Address, const void*, size_t, Handle)                \
  X(copy_to_host, cuMemcpyDtoHAsync_v2, void*, Address, size_t, Handle)                        \
  X(copy_within, cuMemcpyDtoDAsync_v2, Address, Address, size_t, Handle)                       \
  X(copy_rows, cuMemcpy2DAsync_v2, const RowCopy*, Handle)                                     \
  X(create_stream, cuStreamCreate, Handle*, unsigned)                                          \
  X(destroy_stream, cuStreamDestroy_v2, Handle)                                                \
  X(synchronize_stream, cuStreamSynchronize, Handle)                                           \
  X(wait_for_event, cuStreamWaitEvent, Handle, Handle, unsigned)                               \
  X(create_event, cuEventCreate, Handle*, unsigned)                                            \
  X(destroy_event, cuEventDestroy_v2, Handle)                                                  \
  X(record_event, cuEventRecord, Handle, Handle)                                               \
  X(query_event, cuEventQuery, Handle)                                                         \
  X(synchronize_event, cuEventSynchronize, Handle)                                             \
  X(elapsed_milliseconds, cuEventElapsedTime, float*, Handle, Handle)                          \
  X(capture_status, cuStreamIsCapturing, Handle, int*)                                         \
  X(capture_info, cuStreamGetCaptureInfo_v2, Handle, int*, uint64_t*, Handle*, const Handle**, \
    size_t*)                                                                                   \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, int*)                            \
  X(create_user_object, cuUserObjectCreate, Handle*, void*, Callback, unsigned, unsigned)      \
  X(give_to_graph, cuGraphRetainUserObject, Handle, Handle, unsigned, unsigned)

#define OARLOCK_DECLARE(name, theirs, value) inline constexpr int name = value;
OARLOCK_CUDA_CONSTANTS(OARLOCK_DECLARE)
#undef OARLOCK_DECLARE

struct Card {
  int handle;  // CUdevice
  std::string model;
  int major, minor, multiprocessors;
  size_t memory_bytes;
  double bytes_per_second;  // the memory's peak
  bool has_pools;
};

struct Driver {
#define OARLOCK_DECLARE(name, symbol, ...) Result (*name)(__VA_ARGS__);
  OARLOCK_CUDA_FUNCTIONS(OARLOCK_DECLARE)
#undef OARLOCK_DECLARE
  int cuda_version;  // the latest that it supports: 1000 * major + 10 * minor
  std::vector<Card> cards;

  // Throws Fault::kMemory or Fault::kKernel, with `action` and the driver's own words.
  void check(Result result, const char* action) const;
  std::string describe(Result result) const;
};

// Throws Fault::kLibrary, with what is missing, unless there is a driver and a card. It creates no
// context, and a failure is not remembered.
const Driver& driver();

// Works in each card's primary context, which the frameworks and the CUDA runtime use too.
Backend& backend();

// Whether a stream's work is being recorded in a CUDA graph, in place of running.
enum class Capture { kNone, kActive, kInvalidated };
Capture capture_of(const Device& device);

// Calls `callback(state)` once the graph that the stream is capturing can never run again. That
// happens on a thread of the driver's, which must neither block nor use CUDA.
void call_after_last_replay(const Device& device, Callback callback, void* state);

// A point in a stream's work.
class Event {
 public:
  explicit Event(const Device& device, bool timed = false);
  Event(const Event&) = delete;
  ~Event();

  // Also true once the context has failed, since nothing runs any more.
  bool has_passed() const;
  // The other stream's later work waits for this point. The host doesn't.
  void hold_back(const Device& other) const;
  // Waits for this point. Both events are timed.
  double seconds_since(const Event& start) const;

 private:
  int id_;
  Handle handle_ = nullptr;
};

}  // namespace oarlock::core::cuda
