// Reductions over any axes on CUDA, for float32.
#include "detail/axes.h"
#include "detail/cuda/arithmetic.h"
#include "detail/cuda/grid.h"

namespace builtin::cuda {

// Each result is folded in `parts`, and each of those by `lanes` threads of a block.
struct Folding {
  const float* x;
  float* y;  // [results, parts]
  Walk<1> kept, reduced;
  int64_t results, n, parts;
  int lanes;
  bool lanes_are_neighbours;  // as the elements that they read are
  float divisor;
};

template <class How>
__global__ void fold_kernel(Folding folding) {
  float* const partial = ol::dynamic_shared<float>();
  const int lanes = folding.lanes, groups = blockDim.x / lanes;
  const int lane = folding.lanes_are_neighbours ? threadIdx.x % lanes : threadIdx.x / groups;
  const int group = folding.lanes_are_neighbours ? threadIdx.x / lanes : threadIdx.x % groups;
  const int next_lane = folding.lanes_are_neighbours ? 1 : groups;
  const int64_t tasks = folding.results * folding.parts, step = int64_t{gridDim.x} * groups;
  for (int64_t first = int64_t{blockIdx.x} * groups; first < tasks; first += step) {
    const int64_t task = first + group;
    const int64_t result = task % folding.results, part = task / folding.results;
    float value = How::template identity<float>;
    if (task < tasks) {
      const int64_t start = folding.kept(result).of[0];
      for (int64_t i = part * lanes + lane; i < folding.n; i += folding.parts * lanes) {
        value = How()(value, folding.x[start + folding.reduced(i).of[0]]);
      }
    }
    for (int half = lanes / 2; half; half /= 2) {
      if (lane >= half && lane < 2 * half) partial[threadIdx.x] = value;
      __syncthreads();
      if (lane < half) value = How()(value, partial[threadIdx.x + half * next_lane]);
    }
    if (lane == 0 && task < tasks)
      folding.y[result * folding.parts + part] = value / folding.divisor;
    __syncthreads();
  }
}

// No thread folds more than kMostEach in a row, which fills the card and keeps sums accurate.
template <class How>
void fold(const float* x, const Walk<1>& kept, const Walk<1>& reduced, float divisor, float* y) {
  constexpr int64_t kLeastEach = 8, kMostEach = 64;
  const int64_t block = ol::knob("block"), results = kept.size(), n = reduced.size();
  const bool neighbours = reduced.rank > 0 && reduced.strides[reduced.rank - 1][0] == 1;
  int lanes = 1;
  while (lanes * kLeastEach < n && lanes * (neighbours ? 1 : kWarp) < block) lanes *= 2;
  const int64_t parts = n ? ceil_div(n, lanes * kMostEach) : 1;
  const auto launch = [&](float* to, float by) {
    ol::launch(fold_kernel<How>, blocks_for(results * parts, block / lanes), block,
               block * sizeof(float),
               Folding{x, to, kept, reduced, results, n, parts, lanes, neighbours, by});
  };
  if (parts == 1) return launch(y, divisor);
  const ol::DeviceScratch<float> partial(results * parts);
  launch(partial.data(), 1);
  Walk<1> rows, row;
  rows.add(results, {parts}), row.add(parts, {1});
  fold<How>(partial.data(), rows, row, divisor, y);
}

template <class How, bool kMean = false>
void reduce(ol::In<float> x, ol::Optional<ol::List<int64_t>> axes, bool, ol::Out<float> y) {
  const uint64_t mask = mask_of(x, axes);
  const ol::Dims strides = dense_strides(x);
  Walk<1> kept, reduced;
  for (int axis = 0; axis < x.rank(); ++axis) {
    (mask >> axis & 1 ? reduced : kept).add(x.dim(axis), {strides[axis]});
  }
  fold<How>(x.data(), kept, reduced, kMean ? float(reduced.size()) : 1, y.data());
}
CUDA_FORM(sum, reduce<Sum>);
CUDA_FORM(wrapping_sum, reduce<Sum>);

void mean(ol::In<float> x, ol::Optional<ol::List<int64_t>> axes, bool keepdims, bool zero_if_empty,
          ol::Out<float> y) {
  (zero_if_empty && !x.size() ? reduce<Sum> : reduce<Sum, true>)(x, axes, keepdims, y);
}
CUDA_FORM(mean, mean);
CUDA_FORM(max, reduce<Max>);
CUDA_FORM(min, reduce<Min>);

}  // namespace builtin::cuda
