// A warp for each row, four rows to a block. It scans 32 items at a time, and carries their sum.
#include <cuda_fp16.h>
#include <oarlock/cuda.h>

template <class T>
__global__ void scan_rows(const T* x, T* y, int64_t rows, int64_t n) {
  const int64_t row = blockIdx.x * int64_t{blockDim.y} + threadIdx.y;
  if (row >= rows) return;
  const int lane = threadIdx.x;
  float carry = 0;
  for (int64_t j = lane; j - lane < n; j += 32) {
    float sum = j < n ? float(x[row * n + j]) : 0;
    for (int step = 1; step < 32; step *= 2) {
      const float before = __shfl_up_sync(0xffffffff, sum, step);
      if (lane >= step) sum += before;
    }
    if (j < n) y[row * n + j] = T(carry + sum);
    carry += __shfl_sync(0xffffffff, sum, 31);
  }
}

template <class T>
void cumsum(ol::In<T> x, ol::Out<T> y) {
  const int64_t rows = x.dim(0);
  ol::launch(scan_rows<T>, (rows + 3) / 4, {32, 4}, 0, x.data(), y.data(), rows, x.dim(1));
}

OL_OP(cumsum, "(x: T[m, n]) -> (y: T[m, n])", cumsum<float>, cumsum<__half>);
