// Square tiles in static shared memory, on a 2-D grid.
#include <oarlock/cuda.h>

constexpr int kTile = 16;

__global__ void tiles(const float* a, const float* b, float* c, int m, int k, int n) {
  __shared__ float left[kTile][kTile], right[kTile][kTile];
  const int tx = threadIdx.x, ty = threadIdx.y;
  const int row = blockIdx.x * kTile + ty, column = blockIdx.y * kTile + tx;
  float sum = 0;
  for (int first = 0; first < k; first += kTile) {
    left[ty][tx] = row < m && first + tx < k ? a[int64_t(row) * k + first + tx] : 0;
    right[ty][tx] = column < n && first + ty < k ? b[int64_t(first + ty) * n + column] : 0;
    __syncthreads();  // loaded
#pragma unroll
    for (int p = 0; p < kTile; ++p) sum += left[ty][p] * right[p][tx];
    __syncthreads();  // used
  }
  if (row < m && column < n) c[int64_t(row) * n + column] = sum;
}

void matmul(ol::In<float> a, ol::In<float> b, ol::Out<float> c) {
  const int m = a.dim(0), k = a.dim(1), n = b.dim(1);
  const dim3 grid((m + kTile - 1) / kTile, (n + kTile - 1) / kTile);
  ol::launch(tiles, grid, dim3(kTile, kTile), 0, a.data(), b.data(), c.data(), m, k, n);
}

OL_OP(matmul, "(a: f32[m, k], b: f32[k, n]) -> (c: f32[m, n])", matmul);
