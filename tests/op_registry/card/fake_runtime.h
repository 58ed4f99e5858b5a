// Comes before each CUDA source that the fake nvcc builds. It shows the fake driver the simulator's
// kernels, copies and waits, so that a capture records them or refuses them. What a capture has
// recorded is never freed.
#pragma once

#include <dlfcn.h>

#include <algorithm>

namespace fake {

template <class Function>
Function* driver_function(const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), name));
}

inline bool is_captured(void* stream) {
  int status = 0;
  driver_function<int(void*, int*)>("cuStreamIsCapturing")(stream, &status);
  return status;
}

// A replay comes after its call has ended, and the simulator needs a call's services.
inline void run_outside_call(void (*body)(const void*), const void* state) {
  oarlock_host host{};
  host.fail = [](const oarlock_context*, const char*) { abort(); };
  host.parallel_for = [](const oarlock_context* context, int64_t n, int64_t, oarlock_chunk chunk,
                         void* closure) { return chunk(context, closure, 0, n), 0; };
  oarlock_context context{};
  context.host = &host;
  ol::detail::enter(&context, body, state);
}

template <class Work>
void record(void* stream, Work work) {
  const auto replay = [](const void* kept) {
    run_outside_call([](const void* state) { (*static_cast<const Work*>(state))(); }, kept);
  };
  driver_function<bool(void*, void (*)(const void*), const void*)>("fake_record")(stream, replay,
                                                                                  new Work(work));
}

// A simulated kernel finds a view's dims in the call, where a real one is given a copy of them.
struct Dims : ol::Shape {
  template <class Argument>
  static Argument copied_into(Argument argument) {
    if constexpr (std::is_base_of_v<ol::Shape, Argument>) {
      const oarlock_tensor*& tensor = static_cast<ol::Shape&>(argument).*(&Dims::tensor_);
      auto* copy = new oarlock_tensor(*tensor);
      auto* dims = new int64_t[tensor->rank];
      std::copy_n(tensor->shape, tensor->rank, dims);
      copy->shape = dims;
      if (tensor->strides) {
        auto* strides = new int64_t[tensor->rank];
        std::copy_n(tensor->strides, tensor->rank, strides);
        copy->strides = strides;
      }
      tensor = copy;
    }
    return argument;
  }
};

inline cudaError_t copy(void* to, const void* from, size_t bytes, cudaMemcpyKind, void* stream) {
  const auto work = [=] { memcpy(to, from, bytes); };
  is_captured(stream) ? record(stream, work) : work();
  return cudaSuccess;
}

inline cudaError_t synchronize(void* stream) {
  const int failure = driver_function<int(void*)>("cuStreamSynchronize")(stream);
  return failure ? cudaErrorInvalidValue : cudaSuccess;
}

}  // namespace fake

// The simulator, with another `launch`.
namespace oarlock::detail::capturing_cudasim {

using namespace cudasim;

template <class... Params>
void launch(void (*kernel)(Params...), dim3 grid, dim3 block, size_t shared_bytes,
            Params... arguments) {
  const auto work = [=](Params... values) {
    return [=] { cudasim::launch(kernel, grid, block, shared_bytes, values...); };
  };
  if (!fake::is_captured(context()->stream)) return work(arguments...)();
  fake::record(context()->stream, work(fake::Dims::copied_into(arguments)...));
}

}  // namespace oarlock::detail::capturing_cudasim

#define cudasim capturing_cudasim
#define cudaMemcpyAsync fake::copy
#define cudaStreamSynchronize fake::synchronize
