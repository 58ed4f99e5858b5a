// A block for each row, which reduces by shuffles and then through shared memory.
#include <oarlock/cuda.h>

template <class T>
__device__ T block_reduce(T value, T identity) {
  const auto combine = [=](T a, T b) { return identity == 0 ? a + b : max(a, b); };
  __shared__ T partial[32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  for (int step = 16; step; step /= 2) value = combine(value, __shfl_xor_sync(~0u, value, step));
  __syncthreads();  // the previous reduction has been read
  if (lane == 0) partial[warp] = value;
  __syncthreads();  // this one is written
  value = lane < blockDim.x / 32 ? partial[lane] : identity;
  for (int gap = 16; gap; gap /= 2) value = combine(value, __shfl_xor_sync(0xffffffff, value, gap));
  return value;
}

template <class T>
__global__ void __launch_bounds__(256) forward(const T* __restrict__ x, T* y, int64_t n) {
  x += blockIdx.x * n, y += blockIdx.x * n;
  T top = -INFINITY, sum = 0;
  for (int64_t j = threadIdx.x; j < n; j += blockDim.x) top = max(top, x[j]);
  top = block_reduce<T>(top, -INFINITY);
  for (int64_t j = threadIdx.x; j < n; j += blockDim.x) sum += exp(x[j] - top);
  sum = block_reduce<T>(sum, 0);
  for (int64_t j = threadIdx.x; j < n; j += blockDim.x) y[j] = exp(x[j] - top) / sum;
}

template <class T>
__global__ void backward(ol::In<T> y, ol::In<T> grad_y, ol::Out<T> grad_x) {
  const int64_t first = blockIdx.x * y.dim(-1), end = first + y.dim(-1);
  T dot = 0;
  for (int64_t i = first + threadIdx.x; i < end; i += blockDim.x) dot += y[i] * grad_y[i];
  dot = block_reduce<T>(dot, 0);
  for (int64_t i = first + threadIdx.x; i < end; i += blockDim.x) {
    grad_x[i] = y[i] * (grad_y[i] - dot);
  }
}

template <class T>
void softmax(ol::In<T> x, ol::Out<T> y) {
  ol::launch(forward<T>, x.rows(), ol::knob("threads"), 0, x.data(), y.data(), x.dim(-1));
}

template <class T>
void softmax_grad(ol::In<T> y, ol::In<T> grad_y, ol::Out<T> grad_x) {
  ol::launch(backward<T>, y.rows(), 128, 0, y, grad_y, grad_x);
}

OL_OP(softmax, "(x: T[..., n]) -> (y: T[..., n]) where n >= 1", softmax<float>, softmax<double>);
OL_KNOB(softmax, threads, 128, 64, 256);
OL_GRAD(softmax, "(y, grad_y) -> (grad_x)", softmax_grad<float>, softmax_grad<double>);
