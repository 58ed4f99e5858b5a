// Shows what each thread gets from the functions of CUDA, for tests to hold against the guide.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <oarlock/cuda.h>

#include <cassert>

__global__ void index_kernel(int* y) {
  const unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  const unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  int* own = y + 2 * (block * 60 + thread);
  own[0] = __shfl_sync(0xffffffff, thread, 0) + 100 * block;
  own[1] = __syncthreads_count(threadIdx.z == 1);
}

void indices(ol::Out<int> y) { ol::launch(index_kernel, {2, 3, 4}, {5, 4, 3}, 0, y.data()); }

__global__ void shuffle_kernel(int operand, int width, double* y) {
  const double own = threadIdx.x;
  y += threadIdx.x;
  y[0] = __shfl_sync(~0u, own, operand, width);
  y[32] = __shfl_up_sync(~0u, own, operand, width);
  y[64] = __shfl_down_sync(~0u, own, operand, width);
  y[96] = __shfl_xor_sync(~0u, own, operand, width);
}

void shuffles(int64_t operand, int64_t width, ol::Out<double> y) {
  ol::launch(shuffle_kernel, 1, 32, 0, operand, width, y.data());
}

// Odd and even lanes go different ways, and the last four have left.
__global__ void vote_kernel(int64_t* y) {
  const int lane = threadIdx.x;
  if (lane >= 28) return;
  y += 8 * lane;
  const unsigned side = lane % 2 ? 0xaaaaaaaa : 0x55555555;
  int alike;
  y[0] = __ballot_sync(side, lane < 8);
  y[1] = __all_sync(side, lane != 3) + 2 * __any_sync(side, lane == 3);
  y[2] = __match_any_sync(side, lane / 4);
  y[3] = __match_all_sync(0x0fffffff, 1.5f, &alike) + alike;
  y[4] = __reduce_add_sync(side, lane);
  y[5] = __reduce_min_sync(side, -lane);
  if (lane % 2) {
    y[6] = __activemask();
  } else {
    y[6] = -int64_t(__activemask());
  }
  y[7] = __syncthreads_and(lane < 28) + 2 * __syncthreads_or(lane == 30);
}

void votes(ol::Out<int64_t> y) { ol::launch(vote_kernel, 1, 32, 0, y.data()); }

__global__ void atomic_kernel(int* y, double* sum) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  unsigned* words = reinterpret_cast<unsigned*>(y);
  atomicAdd(y, i), atomicSub(y + 1, 2), atomicMax(y + 2, i), atomicMin(y + 3, -i);
  atomicInc(words + 4, 6), atomicDec(words + 5, 6), atomicOr(y + 6, i), atomicXor(y + 7, i + 1);
  atomicAdd(sum, 0.5);
}

void atomics(ol::InOut<int> y, ol::InOut<double> sum) {
  ol::launch(atomic_kernel, 256, 128, 0, y.data(), sum.data());
}

__global__ void maths_kernel(const float* x, double* y) {
  const float v = x[blockIdx.x];
  const double results[] = {rsqrtf(v),
                            __expf(v),
                            sinpif(v),
                            cospi(double(v)),
                            normcdff(v),
                            erfinvf(v),
                            erfcinv(double(v)),
                            erfcxf(v),
                            __saturatef(v),
                            min(v, 0.5),
                            double(__float2int_rn(v)),
                            double(__float2uint_rd(v)),
                            __half2float(__float2half(v)),
                            __half2float(__float2half_rd(v)),
                            __half2float(__float2half_ru(v)),
                            __bfloat162float(__hadd(__float2bfloat16(v), __nv_bfloat16(1.0f))),
                            double(__popc(__float_as_int(v))),
                            double(__clz(__brev(__float_as_uint(v))))};
  for (int i = 0; i < 18; ++i) y[18 * blockIdx.x + i] = results[i];
}

void maths(ol::In<float> x, ol::Out<double> y) {
  ol::launch(maths_kernel, x.size(), 1, 0, x.data(), y.data());
}

__global__ void fault_kernel(int fault) {
  assert(fault != 1);
  if (fault == 2 && threadIdx.x == 3) __trap();
  if (fault == 3 && threadIdx.x == 0) __syncwarp();
  __syncthreads();
}

void faults(int64_t fault, int64_t rows, int64_t threads, int64_t shared_bytes) {
  ol::launch(fault_kernel, {1, rows}, threads, shared_bytes, fault);
}

OL_OP(indices, "() -> (y: i32[24, 60, 2])", indices);
OL_OP(shuffles, "(operand: int, width: int) -> (y: f64[4, 32])", shuffles);
OL_OP(votes, "() -> (y: i64[28, 8])", votes);
OL_OP(atomics, "(y: mut i32[8], sum: mut f64[]) -> ()", atomics);
OL_OP(maths, "(x: f32[n]) -> (y: f64[n, 18])", maths);
OL_OP(faults, "(fault: int = 0, rows: int = 1, threads: int = 32, shared_bytes: int = 0) -> ()",
      faults);
