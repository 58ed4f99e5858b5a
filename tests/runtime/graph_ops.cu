// CUDA forms for some of graph_ops.cc. The others have none, so that graphs mix the two sides.
#include <oarlock/cuda.h>

namespace {

using In = ol::In<float>;
using Out = ol::Out<float>;
using Int = ol::Out<int64_t>;

// y = k * a * factors + b, where the last two may be absent.
__global__ void combine(In a, float k, const float* factors, int64_t n, In b, Out y) {
  for (int64_t i = threadIdx.x; i < y.size(); i += blockDim.x) {
    const float product = k * a[i] * (factors ? factors[i % n] : 1);
    y[i] = b ? product + b[i] : product;
  }
}

__global__ void twice(In x, float* y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = 2 * x[i];
}

__global__ void keep_positives(In x, float* kept, int64_t* count) {
  *count = 0;
  for (int64_t i = 0; i < x.size(); ++i) {
    if (kept && x[i] > 0) kept[*count] = x[i];
    *count += x[i] > 0;
  }
}

__global__ void count_up(Out y) {
  for (int64_t i = 0; i < y.size(); ++i) y[i] = i;
}

__global__ void set_to(int64_t value, Int y) { y[0] = value; }

void scale(In x, double k, Out y) { ol::launch(combine, 1, 4, 0, x, k, nullptr, 0, In(), y); }
void add(In a, In b, Out y) { ol::launch(combine, 1, 4, 0, a, 1, nullptr, 0, b, y); }

void double_weight(In weight) {
  ol::launch(twice, 1, 1, 0, weight, ol::allocate_prepared<float>(weight.size()));
}

void weigh(In x, In weight, Out y) {
  ol::launch(combine, 1, 4, 0, x, 1, ol::prepared<float>(), weight.size(), In(), y);
}

void count_positives(In x, Int y) { ol::launch(keep_positives, 1, 1, 0, x, nullptr, y.data()); }

void positives(In x, Out y) {
  const ol::DeviceScratch<int64_t> count(1);
  ol::launch(keep_positives, 1, 1, 0, x, y.data(), count.data());
  int64_t length = -1;
  cudaMemcpyAsync(&length, count.data(), sizeof length, cudaMemcpyDeviceToHost, ol::stream());
  cudaStreamSynchronize(ol::stream());
  y.shrink(length);
}

void ramp(ol::In<int64_t> length, Out y) {
  OL_CHECK(length[0] == y.size(), "the length is not in host memory");
  ol::launch(count_up, 1, 1, 0, y);
}

void address(In x, Int y) { ol::launch(set_to, 1, 1, 0, reinterpret_cast<intptr_t>(x.data()), y); }

}  // namespace

OL_CUDA(scale, scale);
OL_CUDA(add, add);
OL_CUDA(weigh, weigh);
OL_PREPARE(weigh, default, "(weight)", double_weight);
OL_CUDA(count_positives, count_positives);
OL_CUDA(positives, positives);
OL_CUDA(ramp, ramp);
OL_CUDA(address, address);
