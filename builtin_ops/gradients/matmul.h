// The gradient of matmul. It follows `Operand` in matmul.cc.
#pragma once

#include "chain_rule.h"
#include "products.h"

namespace {

template <class T>
struct Factors : Factor<T> {
  ol::Dims batch;

  Factors transpose() const { return {Factor<T>::transpose(), batch}; }
};

template <class T>
void multiply_all(const Factors<T>& a, const Factors<T>& b, const ol::Dims& batch,
                  const gemm::Store<T>& store) {
  const Broadcast<2> walk(batch, {a.batch, b.batch});
  by_shape<T>({{walk.size(), a.rows, b.columns, a.columns}, walk, a.matrix(), b.matrix(), store});
}

// grad = a b, laid out as `operand` is, and summed over the batch dims that were broadcast.
template <class T>
void gradient_by(const Factors<T>& operand, const Factors<T>& a, const Factors<T>& b,
                 const ol::Dims& batch, ol::Out<T> grad) {
  if (operand.transposed) {
    return gradient_by(operand.transpose(), b.transpose(), a.transpose(), batch, grad);
  }
  if (!grad.size() || !a.columns) return set_to_zero(grad);
  ol::Dims dims = batch, grad_dims = operand.batch;
  dims.push_back(a.rows * b.columns), grad_dims.push_back(a.rows * b.columns);
  sum_terms(dims, grad.data(), grad_dims, [&](T* y) { multiply_all(a, b, batch, {y}); });
}

template <class T>
void matmul_grad(ol::In<T> a, ol::In<T> b, ol::In<T> bias, ol::In<T> residual, ol::In<T> grad_y,
                 bool transpose_a, bool transpose_b, ol::Str activation, ol::Optional<double> alpha,
                 ol::Optional<double> beta, ol::Out<T> grad_a, ol::Out<T> grad_b,
                 ol::Out<T> grad_bias, ol::Out<T> grad_residual) {
  const ol::Dims dims = product_dims(a, b, bias, residual, transpose_a, transpose_b);
  check_shape("grad_y", grad_y, dims);
  Operand left(a, !transpose_a);
  const Operand right(b, transpose_b);
  ol::Dims batch(dims.begin(), dims.end() - (a.rank() > 1) - (b.rank() > 1));
  Factors<T> y{{grad_y.data(), left.outer, right.outer}, batch};
  if (right.count() == 1 && left.depth_is_last) {
    y.rows = left.outer *= left.count();
    y.batch = batch = left.batch = {};
  }
  const Factors<T> p{{a.data(), left.outer, left.depth, !left.depth_is_last}, left.batch};
  const Factors<T> q{{b.data(), right.depth, right.outer, right.depth_is_last},
                     right.count() == 1 ? ol::Dims() : right.batch};

  // What went into a fused activation was never stored, so it is computed again.
  const ol::Scratch<T> inner(activation == "none" ? 0 : grad_y.size());
  if (inner.size()) {
    multiply_all(p, q, batch, {inner.data(), bias.data(), residual.data()});
    chain_through(activation, alpha, beta, inner.data(), grad_y.data(), inner.size());
    y.data = inner.data();
  }
  gradient_by(p, y, q.transpose(), batch, grad_a);
  gradient_by(q, p.transpose(), y, batch, grad_b);
  if (grad_bias.size()) {
    const int64_t n = right.outer;
    sum_to(y.data, {{grad_y.size() / n, n}}, grad_bias.data(), grad_bias);
  }
  if (grad_residual) sum_to(y.data, dims, grad_residual.data(), dims);
}

}  // namespace

OL_GRAD(matmul,
        "(a, b, bias, residual, grad_y, transpose_a, transpose_b, activation, alpha, beta)"
        " -> (grad_a | None, grad_b | None, grad_bias | None, grad_residual | None)",
        FLOATS(matmul_grad));
OL_KNOB(matmul_grad, depth, gemm::kDepth, gemm::kDepth / 4);
OL_KNOB(matmul_grad, block_kib, gemm::kBlockKib, gemm::kBlockKib / 2);
