// A card's contexts, memory, streams and events, on the driver.
#include <algorithm>
#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "core/cuda_driver.h"
#include "core/error.h"
#include "core/locks.h"

namespace oarlock::core::cuda {
namespace {

// What a pool keeps between calls. A pool that kept nothing would map memory anew for every call
// that follows a synchronisation, and one that kept all would starve the caller's framework.
constexpr uint64_t kKeptBytes = uint64_t{512} << 20;

Address address_of(const void* data) { return reinterpret_cast<uintptr_t>(data); }

struct Opened {
  std::once_flag once;
  Handle context = nullptr, pool = nullptr;
  Mutex mutex;
  std::vector<Address> postponed;  // to be freed on the default stream, once a capture allows it
};

// While any thread captures a graph, the driver refuses calls that a replay would miss, and fails
// that capture. While this lives, it trusts that no graph depends on this thread's calls.
class BesideCaptures {
 public:
  BesideCaptures() { driver().exchange_capture_mode(&mode_); }
  BesideCaptures(const BesideCaptures&) = delete;
  ~BesideCaptures() { driver().exchange_capture_mode(&mode_); }

 private:
  int mode_ = kRelaxedCapture;
};

class CudaBackend final : public Backend {
 public:
  void enter(int id) override {
    api_.check(api_.push_context(opened(id).context), "cannot make the CUDA device current");
  }
  void leave() noexcept override {
    Handle popped;
    api_.pop_context(&popped);
  }

  // On a captured stream, a pool's allocation and its release become nodes of the graph, which
  // then owns the address.
  void* allocate(const Device& device, size_t bytes) override {
    const Entered entered(*this, device.id);
    const BesideCaptures beside;
    Opened& card = opened(device.id);
    const Handle pool = card.pool;
    if (!pool && capture_of(device) != Capture::kNone) {
      fail(Fault::kValue, "cannot be captured in a CUDA graph on cuda:", device.id,
           ", which has no memory pools for its scratch memory or prepared data");
    }
    free_postponed(card);
    const size_t size = std::max<size_t>(bytes, 1);
    Address data = 0;
    const Result result =
        pool ? api_.allocate_async(&data, size, pool, device.stream) : api_.allocate(&data, size);
    if (size_t left = 0, total = 0; result == kOutOfMemory && !api_.memory_left(&left, &total)) {
      fail(Fault::kMemory, "cannot allocate ", bytes, " bytes on cuda:", device.id, ", which has ",
           left >> 20, " MiB free of ", total >> 20);
    }
    api_.check(result, "cannot allocate device memory");
    return reinterpret_cast<void*>(static_cast<uintptr_t>(data));
  }

  void release(const Device& device, void* data) noexcept override {
    quietly(device.id, [&](Opened& card) {
      if (device.stream || can_use_default_stream()) {
        free(card, address_of(data), device.stream);
        return free_postponed(card);
      }
      const std::lock_guard lock(card.mutex);
      card.postponed.push_back(address_of(data));
    });
  }

  void copy(const Device& device, void* to, const void* from, size_t bytes, Copy way) override {
    if (!bytes) return;
    const Entered entered(*this, device.id);
    const BesideCaptures beside;
    const Handle stream = device.stream;
    if (way != Copy::kWithin) require_running(device);
    api_.check(way == Copy::kToDevice ? api_.copy_to_device(address_of(to), from, bytes, stream)
               : way == Copy::kToHost
                   ? api_.copy_to_host(to, address_of(from), bytes, stream)
                   : api_.copy_within(address_of(to), address_of(from), bytes, stream),
               "cannot copy device memory");
    if (way != Copy::kWithin) synchronize(device);
  }

  void copy_rows(const Device& device, void* to, size_t to_pitch, const void* from,
                 size_t from_pitch, size_t row_bytes, size_t rows) override {
    if (rows > 1 && row_bytes) {
      const Entered entered(*this, device.id);
      const BesideCaptures beside;
      const RowCopy all{{0, 0, kUnifiedMemory, nullptr, address_of(from), nullptr, from_pitch},
                        {0, 0, kUnifiedMemory, nullptr, address_of(to), nullptr, to_pitch},
                        row_bytes,
                        rows};
      // The manual lets the driver refuse a pitch that it did not choose itself.
      const Result result = api_.copy_rows(&all, device.stream);
      if (result != kInvalidValue) return api_.check(result, "cannot copy device memory");
    }
    for (size_t row = 0; row < rows; ++row) {
      copy(device, static_cast<char*>(to) + row * to_pitch,
           static_cast<const char*>(from) + row * from_pitch, row_bytes, Copy::kWithin);
    }
  }

  void synchronize(const Device& device) override {
    const Entered entered(*this, device.id);
    const BesideCaptures beside;
    require_running(device);
    api_.check(api_.synchronize_stream(device.stream), "a CUDA kernel has failed");
  }

  void* create_stream(int id) override {
    const Entered entered(*this, id);
    Handle stream = nullptr;
    api_.check(api_.create_stream(&stream, kNonBlockingStream), "cannot create a CUDA stream");
    return stream;
  }
  void destroy_stream(const Device& device) noexcept override {
    quietly(device.id, [&](const Opened&) { return api_.destroy_stream(device.stream); });
  }

  std::string model(int id) override { return card(id).model; }

  // For cleaning up, which also happens after the context has failed and while the process exits.
  template <class Work>
  void quietly(int id, Work work) noexcept {
    if (api_.push_context(opened_[id].context)) return;
    const BesideCaptures beside;
    work(opened_[id]);
    leave();
  }

 private:
  static void require_running(const Device& device) {
    if (capture_of(device) == Capture::kNone) return;
    fail(Fault::kValue, "cannot wait for a stream that is being captured in a CUDA graph");
  }

  // Using it while a blocking stream is captured would fail that capture.
  bool can_use_default_stream() const {
    int status;
    return api_.capture_status(nullptr, &status) != kWouldJoinCapture;
  }

  void free(const Opened& card, Address data, Handle stream) const {
    if (!card.pool) api_.synchronize_stream(stream);
    card.pool ? api_.free_async(data, stream) : api_.free(data);
  }

  void free_postponed(Opened& card) const {
    std::unique_lock lock(card.mutex);
    if (card.postponed.empty() || !can_use_default_stream()) return;
    const std::vector<Address> blocks = std::exchange(card.postponed, {});
    lock.unlock();
    for (const Address data : blocks) free(card, data, nullptr);
  }

  const Card& card(int id) const {
    if (id < 0 || static_cast<size_t>(id) >= api_.cards.size()) {
      fail(Fault::kValue, "there is no cuda:", id,
           "; the last card is cuda:", api_.cards.size() - 1);
    }
    return api_.cards[id];
  }

  // A context takes hundreds of MiB of its card, so only those that are used get one.
  Opened& opened(int id) {
    const Card& info = card(id);
    Opened& state = opened_[id];
    std::call_once(state.once, [&] {
      const BesideCaptures beside;
      api_.check(api_.retain_context(&state.context, info.handle), "cannot open the CUDA device");
      if (!info.has_pools) return;
      // A pool of our own: the default pool's settings belong to whoever else uses it.
      const PoolProperties properties{kPinnedAllocation, 0, kDeviceLocation, id, nullptr, {}};
      uint64_t kept = kKeptBytes;
      api_.check(api_.push_context(state.context), "cannot open the CUDA device");
      if (!api_.create_pool(&state.pool, &properties)) {
        api_.set_pool_attribute(state.pool, kReleaseThreshold, &kept);
      }
      leave();
    });
    return state;
  }

  const Driver& api_ = driver();
  const std::unique_ptr<Opened[]> opened_ = std::make_unique<Opened[]>(api_.cards.size());
};

CudaBackend& instance() {
  return lazy_static([] { return CudaBackend(); });
}

}  // namespace

Backend& backend() { return instance(); }

Capture capture_of(const Device& device) {
  if (!device.stream) return Capture::kNone;  // The default stream cannot be captured.
  const Entered entered(backend(), device.id);
  int status = 0;
  // Whatever next uses a stream that cannot answer reports why.
  if (driver().capture_status(device.stream, &status) || !status) return Capture::kNone;
  return status == kCaptureActive ? Capture::kActive : Capture::kInvalidated;
}

void call_after_last_replay(const Device& device, Callback callback, void* state) {
  constexpr const char* kAction = "cannot tie memory to a CUDA graph";
  const Entered entered(backend(), device.id);
  const Driver& api = driver();
  int status = 0;
  Handle graph = nullptr, object = nullptr;
  api.check(api.capture_info(device.stream, &status, nullptr, &graph, nullptr, nullptr), kAction);
  api.check(api.create_user_object(&object, state, callback, 1, kUnawaitedDestructor), kAction);
  api.check(api.give_to_graph(graph, object, 1, kMoveReferences), kAction);
}

Event::Event(const Device& device, bool timed) : id_(device.id) {
  const Entered entered(backend(), id_);
  const Driver& api = driver();
  api.check(api.create_event(&handle_, timed ? 0 : kUntimedEvent), "cannot create a CUDA event");
  if (const Result result = api.record_event(handle_, device.stream)) {
    api.destroy_event(handle_);
    api.check(result, "cannot record a CUDA event");
  }
}

Event::~Event() {
  instance().quietly(id_, [&](const Opened&) { return driver().destroy_event(handle_); });
}

bool Event::has_passed() const {
  Result result = 0;
  instance().quietly(id_, [&](const Opened&) { return result = driver().query_event(handle_); });
  return result != kNotReady;
}

void Event::hold_back(const Device& other) const {
  const Entered entered(backend(), other.id);
  driver().check(driver().wait_for_event(other.stream, handle_, 0), "cannot order CUDA streams");
}

double Event::seconds_since(const Event& start) const {
  const Entered entered(backend(), id_);
  const Driver& api = driver();
  const BesideCaptures beside;
  float milliseconds = 0;
  api.check(api.synchronize_event(handle_), "a CUDA kernel has failed");
  api.check(api.elapsed_milliseconds(&milliseconds, start.handle_, handle_),
            "cannot time CUDA events");
  return milliseconds * 1e-3;
}

}  // namespace oarlock::core::cuda
