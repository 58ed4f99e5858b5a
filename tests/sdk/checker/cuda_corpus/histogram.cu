// Counts in dynamic shared memory where the bins fit there, and else in the output.
#include <oarlock/cuda.h>

__global__ void count_near(const int* ids, int n, int* counts, int bins) {
  extern __shared__ int near[];
  for (int bin = threadIdx.x; bin < bins; bin += blockDim.x) near[bin] = 0;
  __syncthreads();  // cleared
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) atomicAdd(&near[ids[i]], 1);
  __syncthreads();  // counted
  for (int bin = threadIdx.x; bin < bins; bin += blockDim.x) atomicAdd(&counts[bin], near[bin]);
}

__global__ void count_far(const int* ids, int n, int* counts) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  const unsigned alike = __match_any_sync(__activemask(), ids[i]);
  if (threadIdx.x % 32 == __ffs(alike) - 1) atomicAdd(&counts[ids[i]], __popc(alike));
}

void histogram(ol::In<int> ids, ol::In<float> like, ol::Out<int> counts) {
  const int n = ids.size(), bins = like.size(), blocks = (n + 255) / 256;
  cudaMemsetAsync(counts.data(), 0, bins * sizeof(int), ol::stream());
  if (bins <= 1024) {
    ol::launch(count_near, blocks, 256, bins * sizeof(int), ids.data(), n, counts.data(), bins);
  } else {
    ol::launch(count_far, blocks, 256, 0, ids.data(), n, counts.data());
  }
}

OL_OP(histogram, "(ids: i32[n], like: f32[bins]) -> (counts: i32[bins])", histogram);
