// An op for each thing that a call on a device must get right.
#include <oarlock/cuda.h>

#include <ctime>

namespace {

__device__ int64_t thread_index() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }

template <class Kernel, class... Arguments>
void launch_over(int64_t count, Kernel kernel, Arguments... arguments) {
  ol::launch(kernel, (count + 31) / 32, 32, 0, arguments...);
}

template <class T>
__global__ void scale_kernel(ol::In<T> x, const T* weight, int rounds, float error, ol::Out<T> y) {
  const int64_t i = thread_index();
  if (i >= x.size()) return;
  float product = float(x[i]) * float(weight[i % x.dim(-1)]);
  // No compiler knows that `error` is 0 here, so none can drop the loop.
  for (int round = 0; round < rounds; ++round) product += product * error;
  y[i] = product + error;
}

// The default knob value wastes time, and the variant `hasty` is wrong.
template <class T, int kError>
void scale(ol::In<T> x, ol::In<T> weight, ol::Out<T> y) {
  const int rounds = kError ? 0 : int(ol::knob("waste"));
  launch_over(x.size(), scale_kernel<T>, x, weight.data(), rounds, float(kError), y);
}

void keep_weight(ol::In<float> weight) {
  cudaMemcpyAsync(ol::allocate_prepared<float>(weight.size()), weight.data(), weight.size() * 4,
                  cudaMemcpyDeviceToDevice, ol::stream());
}

void scale_prepared(ol::In<float> x, ol::Shape, ol::Out<float> y) {
  launch_over(x.size(), scale_kernel<float>, x, ol::prepared<float>(), 20000, 0.f, y);
}

void scale_grad(ol::In<float> weight, ol::In<float> grad_y, ol::Out<float> grad_x) {
  launch_over(grad_y.size(), scale_kernel<float>, grad_y, weight.data(), 0, 0.f, grad_x);
}

__global__ void report_kernel(ol::In<float> x, int64_t stream, int64_t* scratch, int64_t* seen) {
  *scratch = stream;
  seen[0] = *scratch;
  seen[1] = reinterpret_cast<int64_t>(x.data());
}

void report(ol::In<float> x, ol::Out<int64_t> seen) {
  ol::DeviceScratch<int64_t> scratch(1);
  ol::launch(report_kernel, 1, 1, 0, x, reinterpret_cast<int64_t>(ol::stream()), scratch.data(),
             seen.data());
}

__global__ void outline_kernel(ol::In<float> x, ol::In<float> absent, ol::Out<int64_t> facts) {
  const int64_t all[] = {x.rank(), x.size(),  x.rows(), x.dim(0),
                         x.dim(4), x.dim(-1), bool(x),  bool(absent)};
  facts[threadIdx.x] = all[threadIdx.x];
}

void outline(ol::In<float> x, ol::In<float> absent, ol::Out<int64_t> facts) {
  ol::launch(outline_kernel, 1, 8, 0, x, absent, facts);
}

__global__ void add_reversed_kernel(ol::InOut<float> y, ol::In<float> x, float factor) {
  const int64_t i = thread_index();
  if (i < x.size()) y[i] += factor * x[x.size() - 1 - i];
}

void add_reversed(ol::InOut<float> y, ol::In<float> x, ol::In<int64_t> factor) {
  launch_over(x.size(), add_reversed_kernel, y, x, float(factor[0]));
}

__global__ void positive_kernel(ol::In<float> x, float* kept, int64_t* count) {
  *count = 0;
  for (int64_t i = 0; i < x.size(); ++i) {
    if (x[i] > 0) kept[(*count)++] = x[i];
  }
}

void positive(ol::In<float> x, ol::Out<float> kept) {
  ol::DeviceScratch<int64_t> found(1);
  ol::launch(positive_kernel, 1, 1, 0, x, kept.data(), found.data());
  int64_t count = 0;
  cudaMemcpyAsync(&count, found.data(), sizeof count, cudaMemcpyDeviceToHost, ol::stream());
  cudaStreamSynchronize(ol::stream());
  kept.shrink(count);
}

__global__ void swap_kernel(ol::InOut<float> a, ol::InOut<float> b, ol::Out<int64_t> seen) {
  const int64_t i = thread_index(), n = a.dim(-1);
  if (i == 0) {
    seen[0] = reinterpret_cast<int64_t>(a.data()), seen[1] = a.stride(-2);
    seen[2] = reinterpret_cast<int64_t>(b.data()), seen[3] = b.stride(-1);
    seen[4] = reinterpret_cast<int64_t>(seen.data()), seen[5] = seen.stride(0);
  }
  if (i >= a.size()) return;
  float &x = a.row(i / n)[i % n], &y = b.row(i / n)[i % n * b.stride(-1)];
  const float kept = x;
  x = y, y = kept;
}

void swap(ol::InOut<float> a, ol::InOut<float> b, ol::Out<int64_t> seen) {
  launch_over(a.size() + 1, swap_kernel, a, b, seen);
}

__global__ void copy_rows_kernel(ol::In<float> x, ol::Out<float> y) {
  const int64_t i = thread_index(), n = x.dim(1);
  if (i >= x.size()) return;
  const float* row = x.data() + i / n * x.stride(0);
  y[i] = reinterpret_cast<uintptr_t>(row) % 16 ? -1000 : row[i % n];
}

void copy_rows(ol::In<float> x, ol::Out<float> y) { launch_over(x.size(), copy_rows_kernel, x, y); }

__global__ void demand_kernel(int64_t shared_bytes, float* y) {
  if (threadIdx.x || blockIdx.x) return;
  char* last = ol::dynamic_shared<char>() + shared_bytes - 1;
  *last = 7;
  *y = *last;
}

void demand(int64_t blocks, int64_t threads, int64_t shared_bytes, int64_t scratch_bytes,
            ol::Out<float> y) {
  ol::DeviceScratch<char> scratch(scratch_bytes);
  ol::launch(demand_kernel, blocks, threads, shared_bytes, shared_bytes, y.data());
}

// Its first call takes as long as one that opens cuBLAS.
void demand_after_loading(int64_t blocks, int64_t threads, int64_t shared_bytes,
                          int64_t scratch_bytes, ol::Out<float> y) {
  static const std::clock_t loaded = std::clock() + CLOCKS_PER_SEC * 3 / 4;
  while (std::clock() < loaded) continue;
  demand(blocks, threads, shared_bytes, scratch_bytes, y);
}

void upload(ol::In<float>, ol::In<float> values, bool waits, ol::Out<float> y) {
  cudaMemcpyAsync(y.data(), values.data(), values.size() * 4, cudaMemcpyHostToDevice, ol::stream());
  if (waits) cudaStreamSynchronize(ol::stream());
}

void upload_sizes(ol::In<float>, ol::In<int64_t> sizes, ol::Out<int64_t> y) {
  cudaMemcpyAsync(y.data(), sizes.data(), sizes.size() * 8, cudaMemcpyHostToDevice, ol::stream());
}

void shape_of_sizes(ol::Shape, ol::In<int64_t> sizes, ol::OutShape y) { y.set(ol::Shape(sizes)); }

}  // namespace

OL_VARIANT(scale, hasty, scale<float, 1>);
OL_CUDA(scale, scale<float, 0>, scale<ol::f16, 0>, scale<ol::bf16, 0>);
OL_VARIANT_KNOB(scale, default, waste, 20000, 0);
OL_VARIANT(scale, prepared, scale_prepared);
OL_PREPARE(scale, prepared, "(weight)", keep_weight);
OL_GRAD(scale, "(weight, grad_y) -> (grad_x)", scale_grad);

OL_OP(report, "(x: f32[...]) -> (seen: i64[2])", report);
OL_OP(outline, "(x: f32[...], absent: f32[] | None = None) -> (facts: i64[8])", outline);
OL_OP(add_reversed, "(y: mut f32[...], x: f32[...], factor: host i64[]) -> ()", add_reversed);
OL_OP(swap,
      "(a: mut strided aligned(16) f32[..., m, n], b: mut strided(all) f32[..., m, n])"
      " -> (seen: aligned(2048) i64[6])",
      swap);
OL_CUDA(copy_rows, copy_rows);
OL_OP(positive, "(x: f32[n]) -> (kept: f32[<=n])", positive);
OL_OP(upload, "(x: f32[...], values: host f32[n], waits: bool = False) -> (y: f32[n])", upload);
OL_OP(upload_sizes, "(x: f32[...], sizes: host i64[n]) -> (y: i64[?])", upload_sizes);
OL_SHAPE(upload_sizes, shape_of_sizes);
OL_OP(demand,
      "(blocks: int = 1, threads: int = 1, shared_bytes: int = 1, scratch_bytes: int = 0)"
      " -> (y: f32[1])",
      demand);
OL_VARIANT(demand, loading, demand_after_loading);
