// What a kernel asks of its host: threads, memory and knobs. Include <oarlock/op.h>, not this file.
#pragma once

#include <oarlock/abi.h>
#include <oarlock/detail/failure.h>

#include <cstdint>
#include <exception>

namespace oarlock {
namespace detail {

inline thread_local const oarlock_context* current_context = nullptr;

inline const oarlock_context* context() {
  if (!current_context) fail("Oarlock's services work only in a kernel and in its chunks");
  return current_context;
}

// Every way into the library leads through here, so no exception crosses the ABI.
[[gnu::noinline]] inline void enter(const oarlock_context* entered, void (*body)(const void*),
                                    const void* state) noexcept {
  const oarlock_context* outer = current_context;
  current_context = entered;
  try {
    body(state);
  } catch (const Failure& failure) {
    entered->host->fail(entered, failure.text());
  } catch (const std::exception& error) {
    entered->host->fail(entered, error.what());
  } catch (...) {
    entered->host->fail(entered, "the kernel threw something that is not a std::exception");
  }
  current_context = outer;
}

template <class F>
struct Chunk {
  F* function;
  int64_t begin, end;

  static void body(const void* state) {
    const Chunk& chunk = *static_cast<const Chunk*>(state);
    (*chunk.function)(int64_t(chunk.begin), int64_t(chunk.end));
  }
  static void run(const oarlock_context* context, void* function, int64_t begin, int64_t end) {
    const Chunk chunk{static_cast<F*>(function), begin, end};
    enter(context, body, &chunk);
  }
};

template <class T>
int64_t bytes_of(int64_t count) {
  constexpr int64_t itemsize = sizeof(T);
  if (count < 0 || count > INT64_MAX / itemsize) fail("cannot allocate ", count, " elements");
  return count * itemsize;
}

template <class T>
T* allocated(void* data) {
  if (!data) fail();
  return static_cast<T*>(data);
}

}  // namespace detail

// Calls function(begin, end) on disjoint chunks that cover 0..n, on any threads and in any order.
// Every chunk but the last has at least `grain` items. Inside a chunk, it runs inline.
template <class F>
void parallel_for(int64_t n, int64_t grain, F function) {
  const oarlock_context* context = detail::context();
  if (context->host->parallel_for(context, n, grain, detail::Chunk<F>::run, &function)) {
    detail::fail();
  }
}

// The most threads that parallel_for uses in this call.
inline int num_threads() { return detail::context()->threads; }

// Uninitialised temporary memory, aligned to 64 bytes.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t size) : context_(detail::context()), size_(size) {
    data_ = detail::allocated<T>(
        context_->host->allocate(context_, OARLOCK_DEVICE_CPU, detail::bytes_of<T>(size)));
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { context_->host->release(context_, OARLOCK_DEVICE_CPU, data_); }

  T* data() const { return data_; }
  int64_t size() const { return size_; }
  T& operator[](int64_t index) const { return data_[index]; }

 private:
  const oarlock_context* context_;
  int64_t size_;
  T* data_;
};

// The value that this call gives a knob. It compares names, so read it outside of loops.
inline int64_t knob(const char* name) {
  const oarlock_context* context = detail::context();
  for (int64_t i = 0; i < context->knob_count; ++i) {
    if (__builtin_strcmp(context->knob_names[i], name) == 0) return context->knob_values[i];
  }
  detail::fail("ol::knob(\"", name, "\") names no knob of this variant; declare it with OL_KNOB");
}

// In an OL_PREPARE function: the uninitialised memory, aligned to 64 bytes, that it is to fill.
template <class T>
T* allocate_prepared(int64_t size) {
  const oarlock_context* context = detail::context();
  return detail::allocated<T>(context->host->allocate_prepared(context, detail::bytes_of<T>(size)));
}

// In a kernel: what its OL_PREPARE function wrote.
template <class T>
const T* prepared() {
  const void* data = detail::context()->prepared;
  if (!data) detail::fail("nothing was prepared: no OL_PREPARE function allocated for this kernel");
  return static_cast<const T*>(data);
}

}  // namespace oarlock
