// A tree in each block; the block that finishes last adds up the others' sums.
#include <oarlock/cuda.h>

constexpr int kThreads = 128;

__global__ void sum_all(const float* x, int64_t n, volatile float* sums, unsigned* done, float* y) {
  __shared__ float tree[kThreads];
  __shared__ bool is_last;
  const int t = threadIdx.x;
  float own = 0;
  for (int64_t i = blockIdx.x * kThreads + t; i < n; i += gridDim.x * kThreads) own += x[i];
  tree[t] = own;
  __syncthreads();
  for (int half = kThreads / 2; half >= 32; half /= 2) {
    if (t < half) tree[t] += tree[t + half];
    __syncthreads();  // a level
  }
  if (t >= 32) return;
  for (int half = 16; half; half /= 2) {
    if (t < half) tree[t] += tree[t + half];
    __syncwarp();
  }
  if (t == 0) {
    sums[blockIdx.x] = tree[0];
    __threadfence();
    is_last = atomicInc(done, gridDim.x) == gridDim.x - 1;
  }
  __syncthreads();  // of the first warp alone, since the others have returned
  if (!is_last) return;
  own = t < gridDim.x ? sums[t] : 0;
  for (int gap = 16; gap; gap /= 2) own += __shfl_down_sync(0xffffffff, own, gap);
  if (t == 0) *y = own, *done = 0;
}

void total(ol::In<float> x, ol::Out<float> y) {
  const int blocks = min(x.size() / kThreads + 1, int64_t{32});
  ol::DeviceScratch<float> sums(blocks);
  ol::DeviceScratch<unsigned> done(1);
  cudaMemsetAsync(done.data(), 0, sizeof(unsigned), ol::stream());
  ol::launch(sum_all, blocks, kThreads, 0, x.data(), x.size(), sums.data(), done.data(), y.data());
}

OL_OP(total, "(x: f32[n]) -> (y: f32[])", total);
