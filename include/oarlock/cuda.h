// Everything that a CUDA op needs. nvcc builds it for a card, and the host's compiler for the
// simulator. The macros of <oarlock/op.h> declare CUDA ops, variants and knobs in such a source.
#pragma once

#include <oarlock/op.h>

#if defined(__CUDACC__)
#include <cuda_runtime.h>
#elif defined(OARLOCK_CUDASIM)
#include <oarlock/detail/cudasim/cudasim.h>
#else
#error "<oarlock/cuda.h> is for CUDA sources, whose names end in .cu"
#endif

#include <cstddef>
#include <cstdint>
#include <type_traits>

// Gives its CUDA form to an op that a C++ source declares. The functions run on the host, with
// views of device memory. A gradient's op is `<op>_grad`.
#define OL_CUDA(op, ...) OARLOCK_FUNCTIONS(VARIANT, #op, "default", nullptr, __VA_ARGS__)

struct __half;
struct __nv_bfloat16;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;

namespace oarlock {
namespace detail {

template <>
inline constexpr oarlock_dtype kDType<__half> = kDType<f16>;
template <>
inline constexpr oarlock_dtype kDType<__nv_bfloat16> = kDType<bf16>;
template <>
inline constexpr oarlock_dtype kDType<__nv_fp8_e4m3> = kDType<f8e4m3>;
template <>
inline constexpr oarlock_dtype kDType<__nv_fp8_e5m2> = kDType<f8e5m2>;

// A grid or a block, which dim3 would silently wrap into 32 bits.
struct Extent {
  int64_t x, y, z;

  template <class X, class Y = int, class Z = int, class = decltype(X() % 2 + Y() % 2 + Z() % 2)>
  Extent(X x, Y y = 1, Z z = 1) : x(int64_t(x)), y(int64_t(y)), z(int64_t(z)) {}
  Extent(dim3 extent) : x(extent.x), y(extent.y), z(extent.z) {}

  dim3 narrowed(const char* what) const {
    if (uint64_t(x | y | z) > INT32_MAX) {
      fail("cannot launch a ", what, " of (", x, ", ", y, ", ", z,
           "): a size is outside 0 to 2^31 - 1");
    }
    return dim3(unsigned(x), unsigned(y), unsigned(z));
  }
};

#ifdef __CUDACC__
// A kernel must ask before it may have more than this much shared memory, static included.
inline constexpr size_t kSharedBytesUnasked = 48 << 10;

inline void launch_on_card(const void* kernel, dim3 grid, dim3 block, size_t shared_bytes,
                           void** arguments) {
  const auto stream = static_cast<cudaStream_t>(context()->stream);
  cudaError_t error = cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
  cudaFuncAttributes limits;
  if (error && shared_bytes && !cudaFuncGetAttributes(&limits, kernel) &&
      shared_bytes + limits.sharedSizeBytes > kSharedBytesUnasked) {
    // All that the card has, so that threads which ask at once cannot lower each other's limit.
    int most = 0;
    cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, context()->device_id);
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                         most - int(limits.sharedSizeBytes));
    cudaGetLastError();
    error = cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
  }
  if (!error) return;
  cudaGetLastError();  // or the next call would fail with it
  if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorUnsupportedPtxVersion) {
    int major = 0, minor = 0;
    cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, context()->device_id);
    cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, context()->device_id);
    fail("its library has no code that runs on this GPU (", cudaGetErrorName(error),
         "): build it with sm_", major, minor, " in cuda_archs or OARLOCK_CUDA_ARCHS");
  }
  fail("cannot launch a grid of (", grid.x, ", ", grid.y, ", ", grid.z, ") blocks of (", block.x,
       ", ", block.y, ", ", block.z, ") threads with ", shared_bytes,
       " bytes of dynamic shared memory: ", cudaGetErrorString(error), " (",
       cudaGetErrorName(error), ")");
}
#endif

template <class... P>
struct Launcher {
  static void run(void (*kernel)(P...), dim3 grid, dim3 block, size_t shared_bytes, P... values) {
#ifdef __CUDACC__
    void* arguments[] = {const_cast<void*>(static_cast<const void*>(&values))..., nullptr};
    launch_on_card(reinterpret_cast<const void*>(kernel), grid, block, shared_bytes, arguments);
#else
    cudasim::launch(kernel, grid, block, shared_bytes, values...);
#endif
  }
};

template <class T>
inline constexpr bool kPointsToHost =
    std::is_same_v<T, Str> || std::is_same_v<T, OutShape> || std::is_same_v<T, OutShapes>;
template <class T>
inline constexpr bool kPointsToHost<List<T>> = true;

}  // namespace detail

// The caller's stream, on which all of a call's work belongs.
inline cudaStream_t stream() { return static_cast<cudaStream_t>(detail::context()->stream); }

// Whether the call's work is being recorded in a CUDA graph. If so, nothing may wait for it.
inline bool is_captured() {
#ifdef __CUDACC__
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  if (stream()) cudaStreamIsCapturing(stream(), &status);
  return status != cudaStreamCaptureStatusNone;
#else
  return false;
#endif
}

// Queues a kernel on the caller's stream, unless the grid is empty, and fails the call if it cannot
// start. The grid and the block are each an integer, {x, y}, {x, y, z} or a dim3.
template <class... P, class... A>
void launch(void (*kernel)(P...), detail::Extent grid, detail::Extent block, size_t shared_bytes,
            A&&... arguments) {
  static_assert(sizeof...(P) == sizeof...(A),
                "ol::launch takes the kernel, grid, block and shared bytes, then one argument for "
                "each of the kernel's parameters");
  static_assert(!(detail::kPointsToHost<P> || ...),
                "an ol::List or ol::Str points into host memory: pass its items to the kernel");
  const dim3 blocks = grid.narrowed("grid");
  if (!blocks.x || !blocks.y || !blocks.z) return;
  detail::Launcher<P...>::run(kernel, blocks, block.narrowed("block"), shared_bytes,
                              static_cast<A&&>(arguments)...);
}

// In a kernel: the block's `shared_bytes` of shared memory, uninitialised and aligned to 16 bytes.
template <class T>
__device__ inline T* dynamic_shared() {
#ifdef __CUDACC__
  extern __shared__ __align__(16) unsigned char oarlock_dynamic_shared[];
  return reinterpret_cast<T*>(oarlock_dynamic_shared);
#else
  return static_cast<T*>(detail::cudasim::dynamic_shared());
#endif
}

// Uninitialised device memory, aligned to 64 bytes. It is freed in stream order, so the kernels
// that were launched while it lived may go on using it.
template <class T>
class DeviceScratch {
 public:
  explicit DeviceScratch(int64_t size) : context_(detail::context()), size_(size) {
    data_ = detail::allocated<T>(
        context_->host->allocate(context_, OARLOCK_DEVICE_CUDA, detail::bytes_of<T>(size)));
#ifndef __CUDACC__
    detail::cudasim::adopt(data_, detail::bytes_of<T>(size));
#endif
  }
  DeviceScratch(const DeviceScratch&) = delete;
  DeviceScratch& operator=(const DeviceScratch&) = delete;
  ~DeviceScratch() {
#ifndef __CUDACC__
    detail::cudasim::forget(data_);
#endif
    context_->host->release(context_, OARLOCK_DEVICE_CUDA, data_);
  }

  T* data() const { return data_; }
  int64_t size() const { return size_; }

 private:
  const oarlock_context* context_;
  int64_t size_;
  T* data_;
};

}  // namespace oarlock
