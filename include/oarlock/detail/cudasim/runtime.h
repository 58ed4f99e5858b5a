// The calls of CUDA's runtime that an op's host function makes. Everything happens at once, so
// there is nothing to wait for, and an error fails the op's call instead of being returned.
#pragma once

#include <oarlock/detail/cudasim/machine.h>
#include <oarlock/detail/failure.h>
#include <stdlib.h>

#define CUDART_VERSION 13000

using cudaStream_t = struct CUstream_st*;

enum cudaError {
  cudaSuccess = 0,
  cudaErrorInvalidValue = 1,
  cudaErrorMemoryAllocation = 2,
  cudaErrorInvalidConfiguration = 9,
};
using cudaError_t = cudaError;

enum cudaMemcpyKind {
  cudaMemcpyHostToHost,
  cudaMemcpyHostToDevice,
  cudaMemcpyDeviceToHost,
  cudaMemcpyDeviceToDevice,
  cudaMemcpyDefault,
};

enum cudaFuncAttribute {
  cudaFuncAttributeMaxDynamicSharedMemorySize = 8,
  cudaFuncAttributePreferredSharedMemoryCarveout = 9,
};

// Here an attribute's number is its place in cudaDeviceGetAttribute's table.
enum cudaDeviceAttr {
  cudaDevAttrMaxThreadsPerBlock,
  cudaDevAttrMaxBlockDimX,
  cudaDevAttrMaxBlockDimY,
  cudaDevAttrMaxBlockDimZ,
  cudaDevAttrMaxGridDimX,
  cudaDevAttrMaxGridDimY,
  cudaDevAttrMaxGridDimZ,
  cudaDevAttrWarpSize,
  cudaDevAttrMaxSharedMemoryPerBlock,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
  cudaDevAttrMaxSharedMemoryPerMultiprocessor,
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxThreadsPerMultiProcessor,
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrComputeCapabilityMinor,
};

// Few multiprocessors, so that a grid which is sized by them must stride over modest inputs.
struct cudaDeviceProp {
  char name[256] = "cudasim";
  int maxThreadsPerBlock = oarlock::detail::cudasim::kMostThreads;
  int maxThreadsDim[3] = {1024, 1024, 64};
  int maxGridSize[3] = {0x7fffffff, 65535, 65535};
  int warpSize = oarlock::detail::cudasim::kLanes;
  size_t sharedMemPerBlock = oarlock::detail::cudasim::kMostStaticShared;
  size_t sharedMemPerBlockOptin = oarlock::detail::cudasim::kMostShared;
  size_t sharedMemPerMultiprocessor = sharedMemPerBlockOptin + 1024;
  int multiProcessorCount = 4;
  int maxThreadsPerMultiProcessor = 2048;
  int major = 8, minor = 0;
};

inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
inline cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  return *properties = {}, cudaSuccess;
}
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const cudaDeviceProp p;
  // clang-format off
  const int table[] = {
      p.maxThreadsPerBlock, p.maxThreadsDim[0], p.maxThreadsDim[1], p.maxThreadsDim[2],
      p.maxGridSize[0], p.maxGridSize[1], p.maxGridSize[2], p.warpSize, int(p.sharedMemPerBlock),
      int(p.sharedMemPerBlockOptin), int(p.sharedMemPerMultiprocessor), p.multiProcessorCount,
      p.maxThreadsPerMultiProcessor, p.major, p.minor};
  // clang-format on
  return *value = table[attribute], cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel, cudaFuncAttribute attribute, int value) {
  const bool too_much = attribute == cudaFuncAttributeMaxDynamicSharedMemorySize &&
                        size_t(value) > oarlock::detail::cudasim::kMostShared;
  return too_much ? cudaErrorInvalidValue : cudaSuccess;
}
template <class Kernel>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Kernel, int threads,
                                                          size_t shared_bytes) {
  if (threads < 1) return cudaErrorInvalidValue;
  const cudaDeviceProp p;
  const int by_threads = p.maxThreadsPerMultiProcessor / (threads < 64 ? 64 : threads);
  const int by_memory = int(p.sharedMemPerMultiprocessor / (shared_bytes + 1024));
  return *blocks = by_memory < by_threads ? by_memory : by_threads, cudaSuccess;
}
template <class Kernel>
cudaError_t cudaOccupancyMaxPotentialBlockSize(int* blocks, int* threads, Kernel, size_t = 0,
                                               int most_threads = 0) {
  const cudaDeviceProp p;
  *threads =
      most_threads > 0 && most_threads < p.maxThreadsPerBlock ? most_threads : p.maxThreadsPerBlock;
  *blocks = p.multiProcessorCount * (p.maxThreadsPerMultiProcessor / *threads);
  return cudaSuccess;
}

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
inline cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorMemoryAllocation) return "out of memory";
  return error ? "invalid argument" : "no error";
}
inline const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

namespace oarlock::detail::cudasim {

inline cudaError_t transfer(void* target, const void* source, int fill, size_t bytes,
                            cudaMemcpyKind kind, Site site) {
  if (!bytes) return cudaSuccess;
  if (const char* fault = oarlock_sim_transfer(target, source, fill, bytes, kind, site))
    fail(fault);
  return cudaSuccess;
}

template <class T>
char* bytes_of_symbol(const T& symbol) {
  return const_cast<char*>(reinterpret_cast<const volatile char*>(&symbol));
}

}  // namespace oarlock::detail::cudasim

// Each has a form that ends in Async and takes a stream.
#define OARLOCK_SIM_TRANSFER(prefix, name, call, ...)                              \
  prefix cudaError_t name(__VA_ARGS__, oarlock::detail::cudasim::Site site = {}) { \
    using namespace oarlock::detail::cudasim;                                      \
    return call;                                                                   \
  }                                                                                \
  prefix cudaError_t name##Async(__VA_ARGS__, cudaStream_t = nullptr,              \
                                 oarlock::detail::cudasim::Site site = {}) {       \
    using namespace oarlock::detail::cudasim;                                      \
    return call;                                                                   \
  }
OARLOCK_SIM_TRANSFER(inline, cudaMemset,
                     transfer(target, nullptr, value, bytes, cudaMemcpyHostToDevice, site),
                     void* target, int value, size_t bytes)
OARLOCK_SIM_TRANSFER(inline, cudaMemcpy, transfer(target, source, 0, bytes, kind, site),
                     void* target, const void* source, size_t bytes, cudaMemcpyKind kind)
OARLOCK_SIM_TRANSFER(template <class T>, cudaMemcpyToSymbol,
                     transfer(bytes_of_symbol(symbol) + offset, source, 0, bytes, kind, site),
                     const T& symbol, const void* source, size_t bytes, size_t offset = 0,
                     cudaMemcpyKind kind = cudaMemcpyHostToDevice)
OARLOCK_SIM_TRANSFER(template <class T>, cudaMemcpyFromSymbol,
                     transfer(target, bytes_of_symbol(symbol) + offset, 0, bytes, kind, site),
                     void* target, const T& symbol, size_t bytes, size_t offset = 0,
                     cudaMemcpyKind kind = cudaMemcpyDeviceToHost)
#undef OARLOCK_SIM_TRANSFER

inline cudaError_t cudaMemcpy2DAsync(void* target, size_t target_pitch, const void* source,
                                     size_t source_pitch, size_t width, size_t height,
                                     cudaMemcpyKind kind, cudaStream_t = nullptr,
                                     oarlock::detail::cudasim::Site site = {}) {
  if (width > target_pitch || width > source_pitch) return cudaErrorInvalidValue;
  for (size_t row = 0; row < height; ++row) {
    cudaMemcpy(static_cast<char*>(target) + row * target_pitch,
               static_cast<const char*>(source) + row * source_pitch, width, kind, site);
  }
  return cudaSuccess;
}

template <class T>
cudaError_t cudaGetSymbolAddress(void** address, const T& symbol) {
  return *address = oarlock::detail::cudasim::bytes_of_symbol(symbol), cudaSuccess;
}

template <class T>
cudaError_t cudaMalloc(T** address, size_t bytes) {
  void* data = nullptr;
  if (posix_memalign(&data, 256, bytes)) return cudaErrorMemoryAllocation;
  oarlock::detail::cudasim::oarlock_sim_adopt(data, bytes, true);
  return *address = static_cast<T*>(data), cudaSuccess;
}
template <class T>
cudaError_t cudaMallocAsync(T** address, size_t bytes, cudaStream_t) {
  return cudaMalloc(address, bytes);
}
inline cudaError_t cudaFree(void* data) {
  oarlock::detail::cudasim::oarlock_sim_forget(data);
  return free(data), cudaSuccess;
}
inline cudaError_t cudaFreeAsync(void* data, cudaStream_t) { return cudaFree(data); }
