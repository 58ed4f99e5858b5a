// Matrix products on CUDA, for float32.
#include "detail/cuda/gemm.h"

#if defined(__CUDACC__) && __has_include(<cublas_v2.h>)
#define BUILTIN_CUBLAS
#include "detail/cuda/cublas.h"
#endif

namespace builtin::cuda {

struct Broadcasting {
  Walk<2> walk;  // with strides in elements
  int64_t rows;

  __device__ Origin operator()(int64_t index) const {
    const auto at = walk(index);
    return {at.of[0], at.of[1], index * rows, 0};
  }
};
using MatrixProducts = Products<Matrix, Broadcasting>;

// A vector is a single row or column, which transposing leaves as it is.
Matrix matrix_of(ol::In<float> x, bool depth_is_last) {
  const int64_t lines = x.rank() > 1 ? x.dim(-2) : 1, length = x.dim(-1);
  if (depth_is_last || x.rank() == 1) return {x.data(), lines, length, length, true};
  return {x.data(), length, lines, length, false};
}

template <void (*Method)(const MatrixProducts&)>
void matmul(ol::In<float> a, ol::In<float> b, ol::In<float> bias, ol::In<float> residual,
            bool transpose_a, bool transpose_b, ol::Str activation, ol::Optional<double> alpha,
            ol::Optional<double> beta, ol::Out<float> y) {
  Matrix left = matrix_of(a, !transpose_a);
  const Matrix right = matrix_of(b, transpose_b);
  Walk<2> walk =
      Broadcast<2>(batch_of(y, (a.rank() > 1) + (b.rank() > 1)), {batch_of(a), batch_of(b)});
  // Matrices that all meet the same b are the rows of one.
  if (walk.rank == 1 && walk.strides[0][1] == 0 && left.along_depth) {
    left.outer *= walk.size();
    walk = {};
  }
  for (auto& strides : walk.strides) {
    strides[0] *= left.outer * left.depth, strides[1] *= right.outer * right.depth;
  }
  Method({walk.size(),
          left,
          right,
          {walk, left.outer},
          {y.data(), bias.data(), residual.data(), right.outer,
           Activation(activation.c_str(), alpha, beta)}});
}

void by_tiles(const MatrixProducts& products) { multiply(products, ol::knob("tile")); }
OL_CUDA(matmul, matmul<by_tiles>);
TILE_KNOB(matmul);

#ifdef BUILTIN_CUBLAS
void by_cublas(const MatrixProducts& products) {
  multiply_by_cublas(products, products.batch.walk);
}
OL_VARIANT(matmul, cublas, matmul<by_cublas>);
OL_VARIANT_KNOB(matmul, cublas, block, 256, 128, 512);
#endif

}  // namespace builtin::cuda
