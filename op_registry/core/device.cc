#include "core/device.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "core/error.h"
#include "core/locks.h"

namespace oarlock::core {
namespace {

class HostBackend final : public Backend {
  void* allocate(const Device&, size_t bytes) override {
    void* data = nullptr;
    if (posix_memalign(&data, 256, std::max<size_t>(bytes, 1))) {
      fail(Fault::kMemory, "cannot allocate ", bytes, " bytes");
    }
    return data;
  }
  void release(const Device&, void* data) noexcept override { std::free(data); }
  void copy(const Device&, void* to, const void* from, size_t bytes, Copy) override {
    if (bytes) std::memcpy(to, from, bytes);
  }
  void copy_rows(const Device&, void* to, size_t to_pitch, const void* from, size_t from_pitch,
                 size_t row_bytes, size_t rows) override {
    for (size_t row = 0; row < rows; ++row) {
      std::memcpy(static_cast<char*>(to) + row * to_pitch,
                  static_cast<const char*>(from) + row * from_pitch, row_bytes);
    }
  }
  void synchronize(const Device&) override {}
  void* create_stream(int) override { return nullptr; }
  void destroy_stream(const Device&) noexcept override {}
  std::string model(int) override { return ""; }
  void enter(int) override {}
  void leave() noexcept override {}
};

}  // namespace

Backend& (*open_cuda_backend)() = nullptr;

Backend& backend_of(DeviceKind kind) {
  if (kind != DeviceKind::kCuda) return lazy_static([] { return HostBackend(); });
  if (!open_cuda_backend) fail(Fault::kLibrary, "this build of Oarlock has no CUDA support");
  return open_cuda_backend();
}

}  // namespace oarlock::core
