// A stream of work on a device, and memory there.
#pragma once

#include <cstdint>
#include <memory>

#include "core/device.h"

namespace oarlock::runtime {

// Frees device memory, after the work that is on the stream by then.
struct DeviceFree {
  core::Backend* backend = nullptr;
  core::Device device;

  void operator()(void* data) const { backend->release(device, data); }
};
using DeviceBuffer = std::unique_ptr<std::byte, DeviceFree>;

class Queue {
 public:
  Queue(core::Backend& backend, core::Device device) : backend_(backend), device_(device) {
    device_.stream = backend.create_stream(device.id);
  }
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  ~Queue() { backend_.destroy_stream(device_); }

  const core::Device& device() const { return device_; }

  // Uninitialised, and never null. It must be freed before the queue is.
  DeviceBuffer allocate(int64_t bytes) const {
    void* data = backend_.allocate(device_, static_cast<size_t>(bytes > 0 ? bytes : 1));
    return {static_cast<std::byte*>(data), {&backend_, device_}};
  }

  void copy(void* to, const void* from, int64_t bytes, core::Copy way) const {
    if (bytes) backend_.copy(device_, to, from, static_cast<size_t>(bytes), way);
  }

  // A copy that any stream may read at once, and that may outlive the queue.
  DeviceBuffer upload(const void* data, int64_t bytes) const {
    DeviceBuffer buffer = allocate(bytes);
    copy(buffer.get(), data, bytes, core::Copy::kToDevice);
    wait();
    buffer.get_deleter().device.stream = nullptr;
    return buffer;
  }

  // These throw if a kernel has failed.
  void wait() const { backend_.synchronize(device_); }
  void wait_for(void* stream) const { backend_.synchronize({device_.kind, device_.id, stream}); }

 private:
  core::Backend& backend_;
  core::Device device_;
};

}  // namespace oarlock::runtime
