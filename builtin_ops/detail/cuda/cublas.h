// Products by cuBLAS, in full single precision. The library is opened by the first of them, so a
// process that never chooses this variant never maps it.
#pragma once

#include <cublas_v2.h>
#include <dlfcn.h>

#include <map>
#include <mutex>
#include <string>

#include "gemm.h"

namespace builtin::cuda {

class Cublas {
 public:
  static Cublas& instance() {
    static Cublas* const cublas = new Cublas;  // the driver may be gone when statics are destroyed
    return *cublas;
  }

  // cuBLAS reads matrices by columns, so it computes y.T = b.T @ a.T.
  void multiply(int count, const Matrix& a, int64_t a_step, const Matrix& b, int64_t b_step,
                float* y) {
    const float one = 1, zero = 0;
    int card = 0;
    cudaGetDevice(&card);
    const std::lock_guard lock(mutex_);
    cublasHandle_t& handle = handles_[card];
    if (!handle) handle = start();
    check(set_stream_(handle, ol::stream()), "take the stream");
    check(gemm_(handle, b.along_depth ? CUBLAS_OP_T : CUBLAS_OP_N,
                a.along_depth ? CUBLAS_OP_N : CUBLAS_OP_T, int(b.outer), int(a.outer), int(a.depth),
                &one, b.data, int(b.stride), b_step, a.data, int(a.stride), a_step, &zero, y,
                int(b.outer), a.outer * b.outer, count),
          "multiply");
  }

 private:
  Cublas() {
    void* library =
        dlopen(("libcublas.so." + std::to_string(CUBLAS_VER_MAJOR)).c_str(), RTLD_NOW | RTLD_LOCAL);
    OL_CHECK(library, "cannot open cuBLAS: ", static_cast<const char*>(dlerror()));
    const auto find = [&](auto& function, const char* name) {
      function =
          reinterpret_cast<std::remove_reference_t<decltype(function)>>(dlsym(library, name));
      OL_CHECK(function, "cuBLAS lacks ", name);
    };
    find(create_, "cublasCreate_v2");
    find(set_stream_, "cublasSetStream_v2");
    find(gemm_, "cublasSgemmStridedBatched");
  }

  // It allocates memory for good, which a capture of a CUDA graph allows only in the relaxed mode.
  cublasHandle_t start() const {
    cublasHandle_t handle = nullptr;
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    const cublasStatus_t status = create_(&handle);
    cudaThreadExchangeStreamCaptureMode(&mode);
    check(status, "start");
    return handle;
  }

  static void check(cublasStatus_t status, const char* action) {
    OL_CHECK(status == CUBLAS_STATUS_SUCCESS, "cuBLAS cannot ", action, ": status ", int(status));
  }

  decltype(&cublasCreate_v2) create_;
  decltype(&cublasSetStream_v2) set_stream_;
  decltype(&cublasSgemmStridedBatched) gemm_;
  std::mutex mutex_;
  std::map<int, cublasHandle_t> handles_;  // by card
};

struct Finish {
  Store store;

  __device__ void operator()(int64_t i) const {
    store(i / store.width, i % store.width, Pack<float, 1>{{store.y[i]}});
  }
};

// `walk` is that of the batch. What one call of cuBLAS cannot do goes to our own tiles.
template <class Batch>
void multiply_by_cublas(const Products<Matrix, Batch>& products, const Walk<2>& walk) {
  const auto& [count, a, b, batch, store] = products;
  const bool fits = (count | a.outer | b.outer | a.depth) <= INT32_MAX;
  if (!fits || a.depth == 0 || walk.rank > 1 || store.residual == store.y)
    return multiply(products, 0);
  Cublas::instance().multiply(int(count), a, walk.strides[0][0], b, walk.strides[0][1], store.y);
  if (store.bias || store.residual || !store.activation.is_none()) {
    launch_each(count * a.outer * b.outer, Finish{store});
  }
}

}  // namespace builtin::cuda
