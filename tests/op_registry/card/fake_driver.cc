// A stand-in for libcuda.so.1, with two cards whose memory is the host's.
//
// A card's memory can be touched only while its context is current, so code that reads a device
// pointer on the host, or runs a kernel on the wrong card, crashes. Work ends at once, but events
// can be kept pending. Calls that order or wait are logged.
#include <sys/mman.h>

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace {

constexpr int kInvalidValue = 1, kOutOfMemory = 2, kNoDevice = 100, kInvalidContext = 201,
              kNotReady = 600;
constexpr size_t kMemoryBytes = 256 << 20;

struct Card {
  const char* model;
  int major;
  char* memory = nullptr;
  std::map<char*, size_t> blocks;
  int users = 0;
} cards[] = {{"Fake H100", 9}, {"Fake A100", 8}};

struct Event {
  uintptr_t stream;
  bool timed;
  std::chrono::steady_clock::time_point when;
};

std::recursive_mutex mutex;
using Lock = std::lock_guard<std::recursive_mutex>;
thread_local std::vector<Card*> contexts;
std::string journal;
bool events_pending = false;
int kernel_error = 0;

int setting(const char* name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }

void note(const char* what, uintptr_t stream, const std::string& more = "") {
  const Lock lock(mutex);
  journal += what + (" " + std::to_string(stream)) + more + "\n";
}

int copy(const char* what, void* to, const void* from, size_t bytes, uintptr_t stream) {
  if (contexts.empty()) return kInvalidContext;
  note(what, stream);
  std::memcpy(to, from, bytes);
  return 0;
}

// First fit, in blocks of 256 bytes.
int allocate(Card& card, char** data, size_t bytes) {
  if (contexts.empty() || contexts.back() != &card) return kInvalidContext;
  if (!bytes) return kInvalidValue;
  const Lock lock(mutex);
  char* start = card.memory;
  for (const auto& [block, size] : card.blocks) {
    if (size_t(block - start) >= bytes) break;
    start = block + (size + 255) / 256 * 256;
  }
  if (bytes > size_t(card.memory + kMemoryBytes - start)) return kOutOfMemory;
  card.blocks[*data = start] = bytes;
  std::memset(start, 0xff, bytes);
  return 0;
}

int release(char* data) {
  const Lock lock(mutex);
  if (contexts.empty() || !contexts.back()->blocks.count(data)) abort();
  std::memset(data, 0xff, contexts.back()->blocks[data]);
  contexts.back()->blocks.erase(data);
  return 0;
}

}  // namespace

extern "C" {

const char* fake_journal() {
  const Lock lock(mutex);
  static std::string taken;
  return (taken = std::move(journal)).c_str();
}
int fake_blocks() { return int(cards[0].blocks.size() + cards[1].blocks.size()); }
int fake_depth() { return int(contexts.size()); }
void fake_keep_events_pending(int pending) { events_pending = pending; }
void fake_fail_kernels(int error) { kernel_error = error; }

int cuInit(unsigned) { return setting("FAKE_CUDA_CARDS", 2) ? 0 : kNoDevice; }
int cuDriverGetVersion(int* version) { return *version = setting("FAKE_CUDA_VERSION", 13000), 0; }
int cuGetErrorName(int error, const char** name) {
  return *name = error == 700 ? "CUDA_ERROR_ILLEGAL_ADDRESS" : "CUDA_ERROR_UNKNOWN", 0;
}
int cuGetErrorString(int, const char** text) { return *text = "the fake driver says no", 0; }
int cuDeviceGetCount(int* count) { return *count = setting("FAKE_CUDA_CARDS", 2), 0; }
int cuDeviceGet(int* device, int id) { return *device = id, 0; }
int cuDeviceGetName(char* name, int size, int id) {
  return snprintf(name, size, "%s", cards[id].model), 0;
}
int cuDeviceGetAttribute(int* value, int which, int id) {
  // The second card has no memory pools.
  const std::map<int, int> known = {{16, 132}, {36, 2619000},         {37, 5120},
                                    {76, 0},   {75, cards[id].major}, {115, id == 0}};
  return known.count(which) ? (*value = known.at(which), 0) : kInvalidValue;
}
int cuDeviceTotalMem_v2(size_t* bytes, int) { return *bytes = kMemoryBytes, 0; }
int cuMemGetInfo_v2(size_t* left, size_t* total) { return *left = *total = kMemoryBytes, 0; }

int cuDevicePrimaryCtxRetain(Card** context, int id) {
  const Lock lock(mutex);
  Card& card = *(*context = &cards[id]);
  if (!card.memory) {
    card.memory = (char*)mmap(nullptr, kMemoryBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  }
  return 0;
}
int cuCtxPushCurrent_v2(Card* card) {
  if (!card) return kInvalidContext;
  const Lock lock(mutex);
  contexts.push_back(card);
  return card->users++ ? 0 : mprotect(card->memory, kMemoryBytes, PROT_READ | PROT_WRITE);
}
int cuCtxPopCurrent_v2(Card** popped) {
  if (contexts.empty()) abort();
  const Lock lock(mutex);
  Card* card = *popped = contexts.back();
  contexts.pop_back();
  return --card->users ? 0 : mprotect(card->memory, kMemoryBytes, PROT_NONE);
}

int cuMemPoolCreate(Card** pool, const int* properties) { return *pool = &cards[properties[3]], 0; }
int cuMemPoolSetAttribute(Card*, int, void*) { return 0; }
int cuMemAllocFromPoolAsync(char** data, size_t bytes, Card* pool, uintptr_t stream) {
  return note("allocate", stream), allocate(*pool, data, bytes);
}
int cuMemFreeAsync(char* data, uintptr_t stream) { return note("free", stream), release(data); }
int cuMemAlloc_v2(char** data, size_t bytes) {
  return contexts.empty() ? kInvalidContext : allocate(*contexts.back(), data, bytes);
}
int cuMemFree_v2(char* data) { return release(data); }

int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, uintptr_t stream) {
  return copy("upload", to, from, bytes, stream);
}
int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, uintptr_t stream) {
  return copy("download", to, from, bytes, stream);
}
int cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t bytes, uintptr_t stream) {
  return copy("copy", to, from, bytes, stream);
}

int cuStreamCreate(uintptr_t* stream, unsigned) {
  const Lock lock(mutex);
  static uintptr_t last = 1000;
  return *stream = ++last, contexts.empty() ? kInvalidContext : 0;
}
int cuStreamDestroy_v2(uintptr_t) { return 0; }
int cuStreamSynchronize(uintptr_t stream) {
  return note("synchronize", stream), contexts.empty() ? kInvalidContext : kernel_error;
}
int cuStreamWaitEvent(uintptr_t stream, Event* event, unsigned) {
  note("stream", stream, " waits for " + std::to_string(event->stream));
  return contexts.empty() ? kInvalidContext : 0;
}

int cuEventCreate(Event** event, unsigned flags) {
  return contexts.empty() ? kInvalidContext : (*event = new Event{0, !(flags & 2), {}}, 0);
}
int cuEventDestroy_v2(Event* event) {
  if (contexts.empty()) abort();
  return delete event, 0;
}
int cuEventRecord(Event* event, uintptr_t stream) {
  event->stream = stream;
  event->when = std::chrono::steady_clock::now();
  return 0;
}
int cuEventQuery(Event*) {
  return contexts.empty() ? kInvalidContext : events_pending ? kNotReady : 0;
}
int cuEventSynchronize(Event* event) { return note("synchronize", event->stream), kernel_error; }
int cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  *milliseconds = std::chrono::duration<float, std::milli>(end->when - start->when).count();
  return start->timed && end->timed ? 0 : kInvalidValue;
}
}
