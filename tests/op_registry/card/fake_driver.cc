// A stand-in for libcuda.so.1, with two cards whose memory is the host's.
//
// A card's memory can be touched only while its context is current, so code that reads a device
// pointer on the host, or runs a kernel on the wrong card, crashes. Work ends at once, but events
// can be kept pending. Calls that order or wait are logged.
//
// A stream can be captured, under the rules of the Driver API's manual: its work is then recorded
// for replays, and a call that a capture forbids fails, and invalidates that capture.
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace {

constexpr int kInvalidValue = 1, kOutOfMemory = 2, kNotInitialized = 3, kNoDevice = 100,
              kInvalidContext = 201, kNotReady = 600, kForbidden = 900, kInvalidated = 901,
              kUnjoined = 904, kIsolation = 905, kImplicit = 906, kCapturedEvent = 907;
enum CaptureMode { kGlobal, kThreadLocal, kRelaxed };
constexpr size_t kMemoryBytes = 256 << 20;

struct Card {
  const char* model;
  int major;
  char* memory = nullptr;
  std::map<char*, size_t> blocks;
  int users = 0;
} cards[] = {{"Fake H100", 9}, {"Fake A100", 8}};

struct UserObject {
  void (*destroy)(void*);
  void* state;
};

// It stands for its executable form too.
struct Graph {
  Card* card;
  CaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  int failure = 0;
  std::vector<std::function<void()>> nodes;
  std::set<char*> blocks;  // of its allocation nodes
  std::vector<UserObject*> objects;
};

struct Event {
  uintptr_t stream;
  bool timed;
  Graph* graph;  // if it was recorded in a capture
  std::chrono::steady_clock::time_point when;
};

std::recursive_mutex mutex;
using Lock = std::lock_guard<std::recursive_mutex>;
thread_local std::vector<Card*> contexts;
std::string journal;
bool events_pending = false;
int kernel_error = 0;
pid_t started_in = 0;                  // The child of a fork cannot use its parent's driver.
std::map<uintptr_t, Graph*> captures;  // by stream
std::set<uintptr_t> blocking_streams;
thread_local CaptureMode thread_mode = kGlobal;

int setting(const char* name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }

void note(const char* what, uintptr_t stream, const std::string& more = "") {
  const Lock lock(mutex);
  journal += what + (" " + std::to_string(stream)) + more + "\n";
}

Graph* capture_of(uintptr_t stream) {
  const Lock lock(mutex);
  return captures.count(stream) ? captures[stream] : nullptr;
}

int invalidate(Graph* graph, int error) { return graph->failure = kInvalidated, error; }

// For a call that is "potentially unsafe" while a capture goes on.
int refuse_unsafe() {
  const Lock lock(mutex);
  for (const auto& [stream, graph] : captures) {
    const bool is_ours = graph->thread == std::this_thread::get_id();
    if (is_ours ? graph->mode != kRelaxed && thread_mode != kRelaxed
                : graph->mode == kGlobal && thread_mode == kGlobal) {
      return invalidate(graph, kForbidden);
    }
  }
  return 0;
}

// The capture that work on this stream would join, if it is the legacy default stream.
Graph* blocking_capture(uintptr_t stream) {
  const Lock lock(mutex);
  for (const auto& [captured, graph] : captures) {
    if (stream <= 1 && blocking_streams.count(captured)) return graph;
  }
  return nullptr;
}

int refuse_stream(uintptr_t stream) {
  if (contexts.empty()) return kInvalidContext;
  if (Graph* graph = blocking_capture(stream)) return invalidate(graph, kImplicit);
  return capture_of(stream) ? capture_of(stream)->failure : 0;
}

int copy(const char* what, void* to, const void* from, size_t bytes, uintptr_t stream) {
  if (const int error = refuse_stream(stream)) return error;
  note(what, stream);
  const auto work = [=] { std::memcpy(to, from, bytes); };
  capture_of(stream) ? capture_of(stream)->nodes.push_back(work) : work();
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
// Adds work to the stream's capture, if it has one.
bool fake_record(uintptr_t stream, void (*work)(const void*), const void* state) {
  if (Graph* graph = capture_of(stream)) graph->nodes.push_back([=] { work(state); });
  return capture_of(stream);
}

int cuInit(unsigned) {
  if (!started_in) started_in = getpid();
  return started_in != getpid() ? kNotInitialized : setting("FAKE_CUDA_CARDS", 2) ? 0 : kNoDevice;
}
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
  if (started_in != getpid()) return kNotInitialized;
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
int cuCtxSynchronize() {
  const Lock lock(mutex);
  return captures.empty() ? kernel_error : invalidate(captures.begin()->second, kForbidden);
}

int cuMemPoolCreate(Card** pool, const int* properties) {
  if (const int error = refuse_unsafe()) return error;
  return *pool = &cards[properties[3]], 0;
}
int cuMemPoolSetAttribute(Card*, int, void*) { return 0; }
int cuMemAllocFromPoolAsync(char** data, size_t bytes, Card* pool, uintptr_t stream) {
  Graph* graph = capture_of(stream);
  if (const int error = refuse_stream(stream)) return error;
  if (const int error = graph ? 0 : refuse_unsafe()) return error;
  note("allocate", stream);
  if (const int error = allocate(*pool, data, bytes)) return error;
  if (graph) graph->blocks.insert(*data);
  return 0;
}
int cuMemFreeAsync(char* data, uintptr_t stream) {
  Graph* graph = capture_of(stream);
  if (const int error = refuse_stream(stream)) return error;
  if (const int error = graph ? 0 : refuse_unsafe()) return error;
  note("free", stream);
  if (!graph) return release(data);
  if (!graph->blocks.count(data)) return invalidate(graph, kInvalidValue);
  graph->nodes.push_back([=] { std::memset(data, 0xff, graph->card->blocks[data]); });
  return 0;
}
int cuMemAlloc_v2(char** data, size_t bytes) {
  if (const int error = refuse_unsafe()) return error;
  return contexts.empty() ? kInvalidContext : allocate(*contexts.back(), data, bytes);
}
int cuMemFree_v2(char* data) {
  if (const int error = refuse_unsafe()) return error;
  return release(data);
}

int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, uintptr_t stream) {
  return copy("upload", to, from, bytes, stream);
}
int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, uintptr_t stream) {
  return copy("download", to, from, bytes, stream);
}
int cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t bytes, uintptr_t stream) {
  return copy("copy", to, from, bytes, stream);
}
struct RowCopy {
  struct {
    size_t x, y, type, host;
    char* device;
    size_t array, pitch;
  } from, to;
  size_t row_bytes, rows;
};
int cuMemcpy2DAsync_v2(const RowCopy* given, uintptr_t stream) {
  if (const int error = refuse_stream(stream)) return error;
  const size_t most = setting("FAKE_CUDA_PITCH", INT32_MAX);
  for (const size_t pitch : {given->from.pitch, given->to.pitch}) {
    if (pitch < given->row_bytes || pitch > most) return kInvalidValue;
  }
  note("copy rows", stream);
  const auto work = [c = *given] {
    for (size_t i = 0; i < c.rows; ++i) {
      std::memcpy(c.to.device + i * c.to.pitch, c.from.device + i * c.from.pitch, c.row_bytes);
    }
  };
  capture_of(stream) ? capture_of(stream)->nodes.push_back(work) : work();
  return 0;
}

int cuStreamCreate(uintptr_t* stream, unsigned non_blocking) {
  const Lock lock(mutex);
  static uintptr_t last = 1000;
  if (!non_blocking) blocking_streams.insert(last + 1);
  return *stream = ++last, contexts.empty() ? kInvalidContext : 0;
}
int cuStreamDestroy_v2(uintptr_t) { return 0; }
int cuStreamSynchronize(uintptr_t stream) {
  if (Graph* graph = capture_of(stream)) return invalidate(graph, kForbidden);
  if (const int error = refuse_stream(stream)) return error;
  if (const int error = refuse_unsafe()) return error;
  return note("synchronize", stream), kernel_error;
}
int cuStreamWaitEvent(uintptr_t stream, Event* event, unsigned) {
  note("stream", stream, " waits for " + std::to_string(event->stream));
  if (const int error = refuse_stream(stream)) return error;
  Graph* graph = capture_of(stream);
  if (graph && graph != event->graph) return invalidate(graph, kIsolation);
  if (!graph && event->graph) event->graph->failure = kUnjoined;  // No test joins a fork again.
  return 0;
}

int cuThreadExchangeStreamCaptureMode(CaptureMode* mode) {
  return std::swap(*mode, thread_mode), 0;
}
int cuStreamBeginCapture_v2(uintptr_t stream, CaptureMode mode) {
  const Lock lock(mutex);
  if (stream <= 1 || capture_of(stream)) return kForbidden;
  return captures[stream] = new Graph{contexts.back(), mode}, 0;
}
int cuStreamEndCapture(uintptr_t stream, Graph** graph) {
  const Lock lock(mutex);
  *graph = captures.extract(stream).mapped();
  return (*graph)->failure;
}
int cuStreamIsCapturing(uintptr_t stream, int* status) {
  if (blocking_capture(stream)) return kImplicit;
  const Graph* graph = capture_of(stream);
  return *status = !graph ? 0 : graph->failure == kInvalidated ? 2 : 1, 0;
}
int cuStreamGetCaptureInfo_v2(uintptr_t stream, int* status, void*, Graph** graph, void*, void*) {
  return *graph = capture_of(stream), cuStreamIsCapturing(stream, status);
}
int cuUserObjectCreate(UserObject** object, void* state, void (*destroy)(void*), unsigned count,
                       unsigned flags) {
  return count == 1 && flags == 1 ? (*object = new UserObject{destroy, state}, 0) : kInvalidValue;
}
int cuGraphRetainUserObject(Graph* graph, UserObject* object, unsigned count, unsigned moves) {
  if (!graph || count != 1) return kInvalidValue;
  if (moves) graph->objects.push_back(object);  // Or else the caller's reference keeps it.
  return 0;
}
int cuGraphLaunch(Graph* graph, uintptr_t) {
  for (const auto& node : graph->nodes) node();
  return 0;
}
int cuGraphDestroy(Graph* graph) {
  for (char* block : graph->blocks) release(block);
  for (UserObject* object : graph->objects) {
    std::thread(object->destroy, object->state).join();
    delete object;
  }
  return delete graph, 0;
}

int cuEventCreate(Event** event, unsigned flags) {
  return contexts.empty() ? kInvalidContext : (*event = new Event{0, !(flags & 2), {}, {}}, 0);
}
int cuEventDestroy_v2(Event* event) {
  if (contexts.empty()) abort();
  return delete event, 0;
}
int cuEventRecord(Event* event, uintptr_t stream) {
  if (const int error = refuse_stream(stream)) return error;
  event->stream = stream;
  event->graph = capture_of(stream);
  event->when = std::chrono::steady_clock::now();
  return 0;
}
int cuEventQuery(Event* event) {
  if (event->graph) return kCapturedEvent;
  if (const int error = refuse_unsafe()) return error;
  return contexts.empty() ? kInvalidContext : events_pending ? kNotReady : 0;
}
int cuEventSynchronize(Event* event) {
  if (event->graph) return kCapturedEvent;
  if (const int error = refuse_unsafe()) return error;
  return note("synchronize", event->stream), kernel_error;
}
int cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  *milliseconds = std::chrono::duration<float, std::milli>(end->when - start->when).count();
  return start->timed && end->timed ? 0 : kInvalidValue;
}
}
