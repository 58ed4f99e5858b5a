// The structs of DLPack 1.x, declared here so that building Oarlock needs no other package.
// tests/op_registry/test_dtypes.py compares them with the real header.
#pragma once

#include <oarlock/abi.h>

namespace oarlock::dlpack {

inline constexpr int32_t kPinnedHost = 3, kManaged = 13;  // kDLCUDAHost, kDLCUDAManaged

struct DLTensor {
  void* data;
  int32_t device_type, device_id;
  int32_t rank;
  oarlock_dtype dtype;
  int64_t* shape;
  int64_t* strides;  // in elements; null means dense
  uint64_t offset_bytes;
};

// DLManagedTensor.
struct Unversioned {
  static constexpr const char *kFresh = "dltensor", *kUsed = "used_dltensor";
  DLTensor tensor;
  void* manager;
  void (*deleter)(Unversioned*);
};

// DLManagedTensorVersioned.
struct Versioned {
  static constexpr const char *kFresh = "dltensor_versioned", *kUsed = "used_dltensor_versioned";
  static constexpr uint64_t kReadOnly = 1, kCopied = 2;
  uint32_t major, minor;
  void* manager;
  void (*deleter)(Versioned*);
  uint64_t flags;
  DLTensor tensor;

  // What is written to a copy never reaches the caller.
  bool is_writable() const { return !(flags & (kReadOnly | kCopied)); }
};

// DLPackExchangeAPI. Each function returns 0, or sets a Python error.
struct ExchangeApi {
  uint32_t major, minor;
  const ExchangeApi* older;
  void* allocator;
  int (*from_object)(void* object, Versioned** managed);
  int (*to_object)(Versioned* managed, void** object);
  int (*describe_object)(void* object, DLTensor* tensor);  // may be null
  int (*current_stream)(int32_t device_type, int32_t device_id, void** stream);
};

}  // namespace oarlock::dlpack
