// Correct kernels in many styles, each of which a naive simulator would accuse of something.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <math_constants.h>
#include <oarlock/cuda.h>

#include <algorithm>
#include <cfloat>
#include <vector>

namespace cg = cooperative_groups;

namespace {

unsigned blocks_for(int64_t n, int threads) { return (n + threads - 1) / threads; }

// Structs in shared memory, through a function that is not inlined by request.
struct Moments {
  float count, mean, m2;
  __device__ Moments() {}
  __device__ Moments(float count, float mean, float m2) : count(count), mean(mean), m2(m2) {}
};

__device__ __noinline__ Moments merge(Moments a, Moments b) {
  if (b.count == 0) return a;
  const float count = a.count + b.count, delta = b.mean - a.mean, share = b.count / count;
  return {count, a.mean + delta * share, a.m2 + b.m2 + delta * delta * a.count * share};
}

template <class T, int kThreads>
__global__ void __launch_bounds__(kThreads, 2) welford(const T* x, float* y, int n) {
  static __shared__ Moments parts[kThreads];
  Moments own(0, 0, 0);
  for (int j = threadIdx.x; j < n; j += kThreads) {
    own = merge(own, Moments(1, float(x[size_t(blockIdx.x) * n + j]), 0));
  }
  parts[threadIdx.x] = own;
  for (int s = kThreads / 2; s > 0; s >>= 1) {
    __syncthreads();
    if (threadIdx.x < s) parts[threadIdx.x] = merge(parts[threadIdx.x], parts[threadIdx.x + s]);
  }
  if (threadIdx.x == 0) y[blockIdx.x] = parts[0].m2 / n;
}

template <class T>
void variance(ol::In<T> x, ol::Out<float> y) {
  ol::launch(welford<T, 64>, x.rows(), 64, 0, x.data(), y.data(), x.dim(-1));
}

// The programming guide's compare-and-swap loop starts with a plain read.
__global__ void largest_kernel(const int* x, int n, int* y) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  auto tile = cg::tiled_partition<16>(cg::this_thread_block());
  const int best = cg::reduce(tile, i < n ? x[i] : INT_MIN, cg::greater<int>());
  if (tile.thread_rank() != 0) return;
  for (int old = *y, assumed; old < best;) {
    assumed = old;
    if ((old = atomicCAS(y, assumed, best)) == assumed) break;
  }
}

void largest(ol::In<int> x, ol::Out<int> y) {
  cudaMemcpyAsync(y.data(), x.data(), sizeof(int), cudaMemcpyDeviceToDevice, ol::stream());
  ol::launch(largest_kernel, blocks_for(x.size(), 96), 96, 0, x.data(), x.size(), y.data());
}

// Many threads write one value, in shared and in global memory.
__global__ void any_kernel(const int* x, int n, bool* y) {
  __shared__ int found;
  found = 0;
  __syncthreads();
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n && x[i] < 0) found = 1;
  if (__syncthreads_or(i < n && x[i] < 0) && found) *y = true;
}

void any_negative(ol::In<int> x, ol::Out<bool> y) {
  cudaMemsetAsync(y.data(), 0, 1, ol::stream());
  ol::launch(any_kernel, blocks_for(x.size(), 50), 50, 0, x.data(), x.size(), y.data());
}

// A lock in a __device__ variable, which threads of one warp compete for.
__device__ int lock;

__global__ void locked_kernel(const int64_t* x, int n, volatile int64_t* y) {
  if (threadIdx.x >= 4) return;
  uint64_t sum = 0;
  for (int i = blockIdx.x * 4 + threadIdx.x; i < n; i += gridDim.x * 4) sum += x[i];
  while (atomicCAS(&lock, 0, 1) != 0) __nanosleep(8);
  __threadfence();
  *y = *y + sum;
  __threadfence();
  atomicExch(&lock, 0);
}

void locked_sum(ol::In<int64_t> x, ol::Out<int64_t> y) {
  int count;
  cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, 0);
  cudaMemsetAsync(y.data(), 0, sizeof(int64_t), ol::stream());
  ol::launch(locked_kernel, count, 32, 0, x.data(), x.size(), y.data());
}

// Blocks take tickets, and each waits for its predecessor's count. The host reads the last.
__global__ void compact(const float* x, int n, float* y, int* ticket, volatile int* ends) {
  __shared__ int place, start;
  if (threadIdx.x == 0) place = atomicAdd(ticket, 1);
  __syncwarp();
  const int i = place * 32 + threadIdx.x;
  const bool keep = i < n && x[i] > 0;
  const unsigned kept = __ballot_sync(0xffffffff, keep);
  if (threadIdx.x == 0) {
    while ((start = place ? ends[place - 1] : 0) < 0) continue;
    __threadfence();
    ends[place] = start + __popc(kept);
  }
  __syncwarp();
  if (keep) y[start + __popc(kept & ((1u << threadIdx.x) - 1))] = x[i];
}

void positives(ol::In<float> x, ol::Out<float> y) {
  const int blocks = blocks_for(x.size(), 32);
  ol::DeviceScratch<int> state(blocks + 1);
  cudaMemsetAsync(state.data(), 0, sizeof(int), ol::stream());
  cudaMemsetAsync(state.data() + 1, 0xff, blocks * sizeof(int), ol::stream());
  ol::launch(compact, blocks, 32, 0, x.data(), x.size(), y.data(), state.data(), state.data() + 1);
  std::vector<int> length(1);
  cudaMemcpyAsync(length.data(), state.data() + blocks, 4, cudaMemcpyDeviceToHost, ol::stream());
  cudaStreamSynchronize(ol::stream());
  y.shrink(length[0]);
}

// Neighbouring bytes belong to different threads, and the grid has three dims.
__global__ void transpose_kernel(ol::In<int8_t> x, ol::Out<int8_t> y) {
  __shared__ alignas(16) int8_t tile[16][17];
  const int64_t m = x.dim(1), n = x.dim(2), top = blockIdx.y * 16, left = blockIdx.x * 16;
  for (int64_t b = blockIdx.z; b < x.dim(0); b += gridDim.z) {
    for (int r = threadIdx.y; r < 16; r += blockDim.y) {
      if (top + r < m && left + threadIdx.x < n) {
        tile[r][threadIdx.x] = x[(b * m + top + r) * n + left + threadIdx.x];
      }
    }
    cg::this_thread_block().sync();
    for (int r = threadIdx.y; r < 16; r += blockDim.y) {
      if (left + r < n && top + threadIdx.x < m) {
        y[(b * n + left + r) * m + top + threadIdx.x] = tile[threadIdx.x][r];
      }
    }
    cg::sync(cg::this_thread_block());
  }
}

void transpose(ol::In<int8_t> x, ol::Out<int8_t> y) {
  const dim3 grid(blocks_for(x.dim(2), 16), blocks_for(x.dim(1), 16), std::min<int>(x.dim(0), 3));
  ol::launch(transpose_kernel, grid, dim3(16, 4), 0, x, y);
}

// Constant memory, a host input, prepared memory, and a halo in large dynamic shared memory.
__constant__ float taps[3];

__global__ void doubled(const float* from, float* to) { *to = 2 * *from; }

__global__ void filter_kernel(const float* x, const float* bias, float* y, int n) {
  extern __shared__ __align__(sizeof(double)) unsigned char raw[];
  float* halo = reinterpret_cast<float*>(raw + (64 << 10));
  const int first = blockIdx.x * blockDim.x;
  for (int j = threadIdx.x; j < blockDim.x + 2; j += blockDim.x) {
    halo[j] = first + j >= 1 && first + j <= n ? x[first + j - 1] : 0.0f;
  }
  __syncthreads();
  float sum = *bias;
  for (int k = 0; k < 3; ++k) sum = __fmaf_rn(taps[k], halo[threadIdx.x + k], sum);
  if (first + threadIdx.x < n) y[first + threadIdx.x] = sum;
}

void prepare_filter(ol::In<float> bias) {
  ol::launch(doubled, 1, 1, 0, bias.data(), ol::allocate_prepared<float>(1));
}

void filter(ol::In<float> x, ol::In<float> weight, ol::In<float>, ol::Out<float> y) {
  const float copy[] = {weight[0], weight[1], weight[2]};
  cudaMemcpyToSymbolAsync(taps, copy, sizeof copy, 0, cudaMemcpyHostToDevice, ol::stream());
  const int bytes = (64 << 10) + 130 * sizeof(float);
  OL_CHECK(!cudaFuncSetAttribute(filter_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
           "too much shared memory");
  ol::launch(filter_kernel, blocks_for(x.size(), 128), 128, bytes, x.data(), ol::prepared<float>(),
             y.data(), x.size());
}

// Pairs of halves in place.
__global__ void rotate_kernel(__half* x, int pairs, bool aligned) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= pairs) return;
  __half2 pair =
      aligned ? reinterpret_cast<const half2*>(x)[i] : __halves2half2(x[2 * i], x[2 * i + 1]);
  pair = __hmul2(__lowhigh2highlow(pair), __floats2half2_rn(-1.0f, 1.0f));
  x[2 * i] = __low2half(pair), x[2 * i + 1] = pair.y;
}

void rotate(ol::InOut<ol::f16> x) {
  ol::launch(rotate_kernel, blocks_for(x.rows(), 64), 64, 0, reinterpret_cast<__half*>(x.data()),
             x.rows(), uintptr_t(x.data()) % 4 == 0);
}

// Every lane reads what the first overwrites after a shuffle.
__global__ void spread_kernel(int* x) {
  const int sum = __reduce_add_sync(0xffffffff, x[blockIdx.x] + threadIdx.x);
  if (threadIdx.x == 0) x[blockIdx.x] = sum;
}

void spread(ol::InOut<int> x) { ol::launch(spread_kernel, x.size(), 32, 0, x.data()); }

}  // namespace

OL_OP(variance, "(x: T[..., n]) -> (y: f32[...]) where n >= 1", variance<float>,
      variance<ol::bf16>);
OL_OP(largest, "(x: i32[n]) -> (y: i32[]) where n >= 1", largest);
OL_OP(any_negative, "(x: i32[n]) -> (y: bool[])", any_negative);
OL_OP(locked_sum, "(x: i64[n]) -> (y: i64[])", locked_sum);
OL_OP(positives, "(x: f32[n]) -> (y: f32[<=n])", positives);
OL_OP(transpose, "(x: i8[b, m, n]) -> (y: i8[b, n, m])", transpose);
OL_OP(filter, "(x: f32[n], weight: host f32[3], bias: f32[]) -> (y: f32[n])", filter);
OL_PREPARE(filter, default, "(bias)", prepare_filter);
OL_OP(rotate, "(x: mut f16[n, 2]) -> ()", rotate);
OL_OP(spread, "(x: mut i32[n]) -> ()", spread);
