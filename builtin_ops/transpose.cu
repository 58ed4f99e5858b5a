// Permuting axes on CUDA.
#include "detail/axes.h"
#include "detail/cuda/copy.h"

namespace builtin::cuda {

// A batch of matrices whose rows are dense in x, and whose columns are dense in y.
struct Matrices {
  Walk<2> batch;  // of y, then x
  int64_t count, rows, columns;
  int64_t x_row_stride, y_column_stride;
};

// A tile passes through shared memory, so that a warp both reads and writes neighbours.
template <class T>
__global__ void transpose_kernel(const T* x, T* y, Matrices matrices) {
  __shared__ T tile[kWarp][kWarp + 1];  // the padding puts a column's elements in different banks
  const int64_t high = ceil_div(matrices.rows, kWarp);
  const int64_t wide = ceil_div(matrices.columns, kWarp);
  for (int64_t task = blockIdx.x; task < matrices.count * high * wide; task += gridDim.x) {
    const auto start = matrices.batch(task / wide / high);
    const int64_t top = task / wide % high * kWarp, left = task % wide * kWarp;
    for (int i = threadIdx.y; i < kWarp; i += blockDim.y) {
      const int64_t row = top + i, column = left + threadIdx.x;
      if (row >= matrices.rows || column >= matrices.columns) continue;
      tile[i][threadIdx.x] = x[start.of[1] + row * matrices.x_row_stride + column];
    }
    __syncthreads();
    for (int i = threadIdx.y; i < kWarp; i += blockDim.y) {
      const int64_t row = top + threadIdx.x, column = left + i;
      if (row >= matrices.rows || column >= matrices.columns) continue;
      y[start.of[0] + column * matrices.y_column_stride + row] = tile[threadIdx.x][i];
    }
    __syncthreads();
  }
}

void transpose(ol::In<ol::Any> x, ol::Optional<ol::List<int64_t>> perm, ol::Out<ol::Any> y) {
  constexpr int64_t kLeastSide = 8;  // below it, most of a tile would be empty
  const ol::Dims axes = source_axes(x, perm), from = dense_strides(x), to = dense_strides(y);
  Walk<2> walk;
  for (int i = 0; i < y.rank(); ++i) walk.add(y.dim(i), {to[i], from[axes[i]]});
  const int last = walk.rank - 1;
  int dense = 0;  // in x
  while (dense < last && walk.strides[dense][1] != 1) ++dense;
  if (dense >= last || least(walk.dims[dense], walk.dims[last]) < kLeastSide) {
    return copy_strided(y.data(), x.data(), walk, x.itemsize());
  }
  Matrices matrices{
      {}, 0, walk.dims[last], walk.dims[dense], walk.strides[last][1], walk.strides[dense][0]};
  for (int axis = 0; axis < last; ++axis) {
    if (axis != dense) matrices.batch.add(walk.dims[axis], walk.strides[axis]);
  }
  matrices.count = matrices.batch.size();
  const int64_t tiles =
      matrices.count * ceil_div(matrices.rows, kWarp) * ceil_div(matrices.columns, kWarp);
  with_itemsize(x.itemsize(), [&](auto item) {
    using T = decltype(item);
    ol::launch(transpose_kernel<T>, blocks_for(tiles), dim3(kWarp, ol::knob("block") / kWarp), 0,
               reinterpret_cast<const T*>(x.data()), reinterpret_cast<T*>(y.data()), matrices);
  });
}
CUDA_FORM(transpose, transpose);

}  // namespace builtin::cuda
