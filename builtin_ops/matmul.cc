// Matrix multiplication.
#include <oarlock/op.h>

#include "detail/gemm/batch.h"
#ifdef BUILTIN_OPENBLAS
#include "detail/gemm/openblas.h"
#endif

namespace {

using namespace builtin;

// An operand as a batch of matrices, each with `outer` rows of a or columns of b.
struct Operand {
  ol::Dims batch;
  int64_t outer, depth;
  bool depth_is_last;

  // A vector is a single row or column, which transposing leaves as it is.
  Operand(ol::Shape x, bool depth_last)
      : batch(batch_of(x)), depth_is_last(depth_last || x.rank() == 1) {
    outer = x.rank() == 1 ? 1 : x.dim(depth_is_last ? -2 : -1);
    depth = x.dim(depth_is_last ? -1 : -2);
  }

  int64_t count() const { return count_of(batch); }
  int64_t stride() const { return depth_is_last ? depth : outer; }
};

ol::Dims product_dims(ol::Shape a, ol::Shape b, ol::Shape bias, ol::Shape residual,
                      bool transpose_a, bool transpose_b) {
  const Operand left(a, !transpose_a), right(b, transpose_b);
  OL_CHECK(left.depth == right.depth, "a has shape ", a, " and b has shape ", b, ", expected the ",
           left.depth, left.depth_is_last ? " columns" : " rows", " of a to match the ",
           right.depth, right.depth_is_last && b.rank() > 1 ? " columns" : " rows", " of b");
  ol::Dims dims;
  OL_CHECK(broadcast_into(dims, left.batch) && broadcast_into(dims, right.batch), "a has shape ", a,
           " and b has shape ", b, ", expected batch dims that broadcast");
  if (a.rank() > 1) dims.push_back(left.outer);
  if (b.rank() > 1) dims.push_back(right.outer);
  OL_CHECK(!bias || bias.size() == right.outer, "bias has shape ", bias, ", expected (",
           right.outer, ",), a value for each column of the product");
  check_residual(residual, dims);
  return dims;
}

void matmul_shape(ol::Shape a, ol::Shape b, ol::Shape bias, ol::Shape residual, bool transpose_a,
                  bool transpose_b, ol::Str, ol::Optional<double>, ol::Optional<double>,
                  ol::OutShape y) {
  y.set(product_dims(a, b, bias, residual, transpose_a, transpose_b));
}

// The variants differ in their Method.
template <class T, void (*Method)(const gemm::Batch<T>&)>
void matmul(ol::In<T> a, ol::In<T> b, ol::In<T> bias, ol::In<T> residual, bool transpose_a,
            bool transpose_b, ol::Str activation, ol::Optional<double> alpha,
            ol::Optional<double> beta, ol::Out<T> y) {
  OL_CHECK(std::is_floating_point_v<T> || activation == "none", "activation is '", activation,
           "', expected 'none' with integers");
  const Activation<T> function =
      std::is_floating_point_v<T> ? Activation<T>(activation, alpha, beta) : Activation<T>();
  Operand left(a, !transpose_a);
  const Operand right(b, transpose_b);
  ol::Dims batch = batch_of(y, (a.rank() > 1) + (b.rank() > 1));
  // Matrices that all meet the same b are the rows of one.
  if (right.count() == 1 && left.depth_is_last) {
    left.outer *= left.count();
    batch = left.batch = {};
  }
  const Broadcast<2> walk(batch, {left.batch, right.batch});
  Method({{walk.size(), left.outer, right.outer, left.depth},
          walk,
          {a.data(), left.stride(), !left.depth_is_last},
          {b.data(), right.stride(), right.depth_is_last},
          {y.data(), bias.data(), residual.data(), function.is_none() ? nullptr : &function}});
}

template <class T>
void by_shape(const gemm::Batch<T>& batch) {
  gemm::multiply(gemm::default_tile<T>(), batch);
}

void by_triple_tile(const gemm::Batch<float>& batch) {
  gemm::multiply(gemm::triple_tile<float>(), batch);
}

void pack_b(ol::In<float> b, bool transpose_b) {
  const Operand right(b, transpose_b);
  gemm::prepare<float>(right.count(), right.depth, right.outer, gemm::default_tile<float>().width(),
                       [&](int64_t index, int64_t column, const gemm::Panels<float>& panels) {
                         const gemm::Matrix<float> matrix{
                             b.data() + index * right.depth * right.outer, right.stride(),
                             right.depth_is_last};
                         gemm::pack(matrix.at(0, column), panels);
                       });
}

void by_packed_b(const gemm::Batch<float>& batch) {
  gemm::multiply(gemm::default_tile<float>(), batch, ol::prepared<float>());
}

}  // namespace

// `activation(a @ b + bias + residual)`. As with numpy's `@`, batch dims broadcast, and a 1-D
// operand is treated as a row or a column whose extra dim is dropped from the result. `transpose_a`
// and `transpose_b` first swap the last two dims of that operand. `bias` has one value for each
// column, and `residual` has the shape of the result. Integers wrap around on overflow, and can't
// have an activation. ONNX: MatMul, Gemm.
OL_OP(matmul,
      "(a: T[?], b: T[?], bias: T[n] | None = None, residual: T[?] | None = None,"
      " transpose_a: bool = False, transpose_b: bool = False, activation: str = 'none',"
      " alpha: float | None = None, beta: float | None = None) -> (y: T[?])"
      " where rank(a) >= 1, rank(b) >= 1, activation in " ACTIVATION_NAMES,
      matmul<float, by_shape>, matmul<double, by_shape>, matmul<int32_t, by_shape>,
      matmul<int64_t, by_shape>);
OL_SHAPE(matmul, matmul_shape);
OL_KNOB(matmul, depth, gemm::kDepth, gemm::kDepth / 2, gemm::kDepth / 4);
OL_KNOB(matmul, block_kib, gemm::kBlockKib, gemm::kBlockKib / 2, gemm::kBlockKib * 2);

OL_VARIANT(matmul, triple, matmul<float, by_triple_tile>);

// For a b that is a constant of a graph, and so is packed once. An eager call gains nothing.
OL_VARIANT(matmul, packed, matmul<float, by_packed_b>);
OL_PREPARE(matmul, packed, "(b, transpose_b)", pack_b);

#ifdef BUILTIN_OPENBLAS
OL_VARIANT(matmul, openblas, matmul<float, gemm::multiply_by_openblas>);
#endif

#ifndef OL_INFERENCE_ONLY
#include "gradients/matmul.h"
#endif
