// Where a call runs, and the memory and streams of that place.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace oarlock::core {

// The simulator's memory is the host's, and its work has ended when a launch returns.
enum class DeviceKind { kCpu, kCuda, kCudaSim };

// The target of each kind but the CPU, which has several.
inline constexpr std::string_view kCudaTarget = "cuda", kCudaSimTarget = "cudasim";

inline DeviceKind kind_of_target(std::string_view target) {
  return target == kCudaTarget      ? DeviceKind::kCuda
         : target == kCudaSimTarget ? DeviceKind::kCudaSim
                                    : DeviceKind::kCpu;
}

struct Device {
  DeviceKind kind = DeviceKind::kCpu;
  int id = 0;
  void* stream = nullptr;  // null is CUDA's legacy default stream
};

// A call on a card stays on the thread whose current device that is.
inline int threads_on(const Device& device, int threads) {
  return device.kind == DeviceKind::kCuda ? 1 : threads;
}

enum class Copy { kToDevice, kToHost, kWithin };

// Work is ordered on `device.stream`. Any thread may call these; failures are Fault::kMemory or
// Fault::kKernel.
class Backend {
 public:
  virtual ~Backend() = default;

  // Aligned to 256 bytes, and never null.
  virtual void* allocate(const Device& device, size_t bytes) = 0;
  // The stream's earlier work may still use the memory.
  virtual void release(const Device& device, void* data) noexcept = 0;
  // When this returns, the host's side of the copy has been read or written.
  virtual void copy(const Device& device, void* to, const void* from, size_t bytes, Copy way) = 0;
  // Within the device. A pitch is the bytes from one row's start to the next, and at least a row.
  virtual void copy_rows(const Device& device, void* to, size_t to_pitch, const void* from,
                         size_t from_pitch, size_t row_bytes, size_t rows) = 0;
  // Waits for the stream, and throws if one of its kernels has failed.
  virtual void synchronize(const Device& device) = 0;

  // A stream that no other waits for. Destroying it lets its work finish.
  virtual void* create_stream(int id) = 0;
  virtual void destroy_stream(const Device& device) noexcept = 0;

  // The card's model, as tuning records name it.
  virtual std::string model(int id) = 0;
  // Makes the device this thread's current one, until the matching leave().
  virtual void enter(int id) = 0;
  virtual void leave() noexcept = 0;
};

// While it lives, the device is this thread's current one.
class Entered {
 public:
  Entered(Backend& backend, int id) : backend_(backend) { backend.enter(id); }
  Entered(const Entered&) = delete;
  ~Entered() { backend_.leave(); }

 private:
  Backend& backend_;
};

// For kCuda, throws Fault::kLibrary with what is missing unless there is a driver and a card.
Backend& backend_of(DeviceKind kind);

// Set by a host that links core/cuda_*.cc. Nothing else in the core refers to those files.
extern Backend& (*open_cuda_backend)();

}  // namespace oarlock::core
