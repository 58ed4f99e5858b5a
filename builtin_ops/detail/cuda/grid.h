// What the CUDA kernels share: grids of any size, 16-byte accesses, and walks over strided dims.
#pragma once

#include <oarlock/cuda.h>

#include "../elementwise/broadcast.h"
#include "../numbers.h"

// OL_CUDA, for a kernel that leaves the size of its blocks to the knob `block`.
#define CUDA_FORM(op, ...)  \
  OL_CUDA(op, __VA_ARGS__); \
  OL_KNOB(op, block, 256, 128, 512)

namespace builtin::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kWholeWarp = 0xffffffff;

// Every kernel loops over its tasks in steps of the grid, so no size meets the grid's limit.
inline int64_t blocks_for(int64_t tasks, int64_t per_block = 1) {
  return least(ceil_div(tasks, per_block), 1 << 30);
}

__device__ inline int64_t first_task() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ inline int64_t task_step() { return int64_t{gridDim.x} * blockDim.x; }

template <class Task>
__global__ void each_kernel(int64_t count, Task task) {
  for (int64_t i = first_task(); i < count; i += task_step()) task(i);
}

// Calls task(i) for 0..count, each on a thread. The op has the knob `block`.
template <class Task>
void launch_each(int64_t count, const Task& task) {
  const int64_t block = ol::knob("block");
  ol::launch(each_kernel<Task>, blocks_for(count, block), block, 0, count, task);
}

// N elements that one instruction loads or stores.
template <class T, int N = 16 / sizeof(T)>
struct alignas(N * sizeof(T)) Pack {
  static constexpr int size = N;
  T items[N];

  __device__ T& operator[](int i) { return items[i]; }
  __device__ T operator[](int i) const { return items[i]; }

  static __device__ Pack load(const T* from) { return *reinterpret_cast<const Pack*>(from); }
  __device__ void store(T* to) const { *reinterpret_cast<Pack*>(to) = *this; }
};

// Whether 16-byte packs can start at each of these. A tensor is only aligned to its element.
template <class... T>
bool aligned(const T*... data) {
  return ((reinterpret_cast<uintptr_t>(data) % 16 == 0) && ...);
}

// Turns a flat index over some dims into an offset for each of N operands.
template <int N>
struct Walk : Loops<N> {
  using Loops<N>::rank, Loops<N>::dims, Loops<N>::strides;

  Walk() : Loops<N>() {}
  Walk(const Broadcast<N>& from) : Walk() {
    for (int axis = 0; axis < from.rank; ++axis) this->add(from.dims[axis], from.strides[axis]);
  }

  struct Offsets {
    int64_t of[N];
  };
  __device__ Offsets operator()(int64_t index) const {
    Offsets offsets = {};
#pragma unroll 1
    for (int axis = rank - 1; axis >= 0; --axis) {
      const int64_t outer = axis ? index / dims[axis] : 0, at = index - outer * dims[axis];
      for (int k = 0; k < N; ++k) offsets.of[k] += at * strides[axis][k];
      index = outer;
    }
    return offsets;
  }
};

template <class T, class Test>
struct FindFirst {
  const T* values;
  Test test;
  unsigned long long* first;

  __device__ void operator()(int64_t i) const {
    if (test(values[i])) atomicMin(first, static_cast<unsigned long long>(i));
  }
};

template <class T, class Test>
struct TrapIf {
  const T* values;
  Test test;

  __device__ void operator()(int64_t i) const {
    if (test(values[i])) __trap();
  }
};

template <class T>
T read_back(const T* data) {
  T value;
  cudaError_t status =
      cudaMemcpyAsync(&value, data, sizeof value, cudaMemcpyDeviceToHost, ol::stream());
  if (status == cudaSuccess) status = cudaStreamSynchronize(ol::stream());
  OL_CHECK(status == cudaSuccess, cudaGetErrorString(status));
  return value;
}

// The first value that passes a test, for an op that has to refuse it. It waits for the stream.
// A CUDA graph cannot wait, so there such a value fails the replay, before any kernel uses it.
template <class T, class Test>
ol::Optional<T> find_first(ol::In<T> values, Test test) {
  if (ol::is_captured()) {
    launch_each(values.size(), TrapIf<T, Test>{values.data(), test});
    return {};
  }
  constexpr unsigned long long kNone = ~0ull;
  const ol::DeviceScratch<unsigned long long> first(1);
  const cudaError_t status = cudaMemsetAsync(first.data(), 0xff, sizeof kNone, ol::stream());
  OL_CHECK(status == cudaSuccess, cudaGetErrorString(status));
  launch_each(values.size(), FindFirst<T, Test>{values.data(), test, first.data()});
  const unsigned long long index = read_back(first.data());
  if (index == kNone) return {};
  return read_back(values.data() + index);
}

}  // namespace builtin::cuda
