// The CUDA form of rms_norm.cc, which declares the op and its gradient. Loading either file brings
// the other, and `oarlock check rms_norm.cu` tests this one without a GPU.
//
// Both directions are bound by memory, so each row is read once, 16 bytes a load, and waits in
// registers for its sums. A row belongs to a team: one warp if it is short, else a whole block.
#include <oarlock/cuda.h>

#include <algorithm>

namespace {

constexpr int kWarp = 32;
constexpr int kMostThreads = 512;
constexpr int kHeld = 4;  // packs of a row in each thread's registers; any more are read again

template <class T, int kLanes>
struct alignas(sizeof(T) * kLanes) Pack {
  T lane[kLanes];
};

// Calls visit(i, slot) for this thread's packs of a row. Once unrolled, the slot is a constant.
template <class Visit>
__device__ __forceinline__ void for_packs(int64_t packs, Visit visit) {
  int64_t i = threadIdx.x;
#pragma unroll
  for (int slot = 0; slot < kHeld; ++slot, i += blockDim.x) {
    if (i < packs) visit(i, slot);
  }
  for (; i < packs; i += blockDim.x) visit(i, kHeld);
}

// This thread's share of a row. All its loads start before the first is needed.
template <class P>
struct Row {
  const P* data;
  P held[kHeld];

  __device__ __forceinline__ Row(const P* row, int64_t packs) : data(row) {
#pragma unroll
    for (int slot = 0; slot < kHeld; ++slot) {
      const int64_t i = threadIdx.x + slot * blockDim.x;
      held[slot] = i < packs ? row[i] : P{};
    }
  }
  __device__ __forceinline__ P at(int64_t i, int slot) const {
    return slot < kHeld ? held[slot] : data[i];
  }
};

__device__ int64_t team() { return int64_t(blockIdx.x) * blockDim.y + threadIdx.y; }
__device__ int64_t teams() { return int64_t(gridDim.x) * blockDim.y; }

// The sum over a team, for each of its threads.
template <class T>
__device__ T team_sum(T value) {
  __shared__ T of_warp[kMostThreads / kWarp];
  for (int step = kWarp / 2; step; step /= 2) value += __shfl_xor_sync(0xffffffff, value, step);
  if (blockDim.x == kWarp) return value;
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = 0;
  for (unsigned warp = 0; warp < blockDim.x / kWarp; ++warp) value += of_warp[warp];
  __syncthreads();  // before the next sum overwrites them
  return value;
}

template <class T, int kLanes, class P = Pack<T, kLanes>>
__global__ void __launch_bounds__(kMostThreads)
    forward(const P* x, const P* __restrict__ weight, T eps, int64_t rows, int64_t packs, P* y) {
  for (int64_t row = team(); row < rows; row += teams()) {
    const Row<P> in(x + row * packs, packs);
    T squares = 0;
    for_packs(packs, [&](int64_t i, int slot) {
      const P value = in.at(i, slot);
      for (int k = 0; k < kLanes; ++k) squares += value.lane[k] * value.lane[k];
    });
    const T scale = 1 / sqrt(team_sum(squares) / T(packs * kLanes) + eps);
    for_packs(packs, [&](int64_t i, int slot) {
      P out = in.at(i, slot);
      const P w = weight[i];
      for (int k = 0; k < kLanes; ++k) out.lane[k] = out.lane[k] * scale * w.lane[k];
      y[row * packs + i] = out;
    });
  }
}

// With s = 1 / sqrt(mean(x^2) + eps), u = x s and g = grad_y weight:
//   grad_x = s (g - u mean(g u))        grad_weight = the sum over rows of grad_y u
// Each team sums its own rows into a row of `sums`. Atomics would make the result vary by run.
template <class T, int kLanes, class P = Pack<T, kLanes>>
__global__ void __launch_bounds__(kMostThreads)
    backward(const P* x, const P* __restrict__ weight, const P* grad_y, T eps, int64_t rows,
             int64_t packs, P* grad_x, P* sums) {
  const T n = T(packs * kLanes);
  sums += team() * packs;
  P held_sums[kHeld] = {};
  for_packs(packs, [&](int64_t i, int slot) {
    if (slot == kHeld) sums[i] = P{};
  });
  for (int64_t row = team(); row < rows; row += teams()) {
    const Row<P> in(x + row * packs, packs), upstream(grad_y + row * packs, packs);
    T squares = 0, products = 0;
    for_packs(packs, [&](int64_t i, int slot) {
      const P value = in.at(i, slot), dy = upstream.at(i, slot), w = weight[i];
      for (int k = 0; k < kLanes; ++k) {
        squares += value.lane[k] * value.lane[k];
        products += dy.lane[k] * w.lane[k] * value.lane[k];
      }
    });
    const T scale = 1 / sqrt(team_sum(squares) / n + eps);
    const T mean = team_sum(products) * scale / n;
    for_packs(packs, [&](int64_t i, int slot) {
      const P value = in.at(i, slot), dy = upstream.at(i, slot), w = weight[i];
      P out, sum = slot < kHeld ? held_sums[slot] : sums[i];
      for (int k = 0; k < kLanes; ++k) {
        const T u = value.lane[k] * scale;
        out.lane[k] = (dy.lane[k] * w.lane[k] - u * mean) * scale;
        sum.lane[k] += dy.lane[k] * u;
      }
      grad_x[row * packs + i] = out;
      (slot < kHeld ? held_sums[slot] : sums[i]) = sum;
    });
  }
  for_packs(packs, [&](int64_t i, int slot) {
    if (slot < kHeld) sums[i] = held_sums[slot];
  });
}

constexpr int kStripes = 16;

// A block takes kWarp columns, and each of its warps a stripe of the rows.
template <class T>
__global__ void sum_columns(const T* sums, int64_t rows, ol::Out<T> total) {
  __shared__ T of_stripe[kStripes][kWarp];
  const int64_t n = total.size(), column = int64_t(blockIdx.x) * kWarp + threadIdx.x;
  T sum = 0;
  if (column < n) {
    for (int64_t row = threadIdx.y; row < rows; row += kStripes) sum += sums[row * n + column];
  }
  of_stripe[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || column >= n) return;
  for (int stripe = 1; stripe < kStripes; ++stripe) sum += of_stripe[stripe][threadIdx.x];
  total[column] = sum;
}

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Enough threads for each to have the knob's number of packs. Warps go four to a block.
dim3 block_for(int64_t packs) {
  const int64_t warps = divide_up(packs, kWarp * ol::knob("packs"));
  return warps == 1 ? dim3(kWarp, 4) : dim3(std::min<int64_t>(warps * kWarp, kMostThreads));
}

// A tensor is aligned only to its element: x[1:] is dense too.
template <class T, class... Views>
bool fits_wide_packs(int64_t n, Views... views) {
  return n * sizeof(T) % 16 == 0 && ((reinterpret_cast<uintptr_t>(views.data()) % 16 == 0) && ...);
}

template <class T, int kLanes = 16 / sizeof(T)>
void rms_norm(ol::In<T> x, ol::In<T> weight, double eps, ol::Out<T> y) {
  using P = Pack<T, kLanes>;
  if (kLanes > 1 && !fits_wide_packs<T>(x.dim(-1), x, weight, y)) {
    return rms_norm<T, 1>(x, weight, eps, y);
  }
  const int64_t rows = x.rows(), packs = x.dim(-1) / kLanes;
  const dim3 block = block_for(packs);
  ol::launch(forward<T, kLanes>, std::min<int64_t>(divide_up(rows, block.y), INT32_MAX), block, 0,
             (const P*)x.data(), (const P*)weight.data(), T(eps), rows, packs, (P*)y.data());
}

template <class T, int kLanes = 16 / sizeof(T)>
void rms_norm_grad(ol::In<T> x, ol::In<T> weight, ol::In<T> grad_y, double eps, ol::Out<T> grad_x,
                   ol::Out<T> grad_weight) {
  using P = Pack<T, kLanes>;
  const int64_t rows = x.rows(), n = x.dim(-1), packs = n / kLanes;
  if (kLanes > 1 && !fits_wide_packs<T>(n, x, weight, grad_y, grad_x)) {
    return rms_norm_grad<T, 1>(x, weight, grad_y, eps, grad_x, grad_weight);
  }
  // About as many threads as an H100's 132 multiprocessors hold of this kernel at once.
  constexpr int64_t kThreads = 132 * 512;
  const dim3 block = block_for(packs);
  const int64_t blocks = std::min(divide_up(rows, block.y), kThreads / (block.x * block.y));
  ol::DeviceScratch<T> sums(blocks * block.y * n);
  ol::launch(backward<T, kLanes>, blocks, block, 0, (const P*)x.data(), (const P*)weight.data(),
             (const P*)grad_y.data(), T(eps), rows, packs, (P*)grad_x.data(), (P*)sums.data());
  ol::launch(sum_columns<T>, divide_up(n, kWarp), {kWarp, kStripes}, 0, sums.data(),
             blocks * block.y, grad_weight);
}

}  // namespace

OL_CUDA(rms_norm, rms_norm<float>, rms_norm<double>);
OL_KNOB(rms_norm, packs, 4, 2);
OL_CUDA(rms_norm_grad, rms_norm_grad<float>, rms_norm_grad<double>);
OL_KNOB(rms_norm_grad, packs, 4, 2);
