// A sparse matrix, in compressed rows, times a vector.
#include <oarlock/op.h>

void product(ol::In<int32_t> starts, ol::In<int32_t> columns, ol::In<float> values, ol::In<float> x,
             ol::Out<float> y) {
  for (int64_t i = 0; i < y.size(); ++i) {
    float sum = 0;
    for (int32_t k = starts[i]; k < starts[i + 1]; ++k) sum += values[k] * x[columns[k]];
    y[i] = sum;
  }
}

void product_grad(ol::In<int32_t> starts, ol::In<int32_t> columns, ol::In<float> x, ol::In<float> g,
                  ol::Out<float> dv) {
  for (int64_t i = 0; i < g.size(); ++i) {
    for (int32_t p = starts[i]; p < starts[i + 1]; ++p) dv[p] = g[i] * x[columns[p]];
  }
}

OL_OP(csr_product,
      "(starts: i32[r], columns: i32[nnz], values: f32[nnz], x: f32[n]) -> (y: f32[r - 1])",
      product);
OL_GRAD(csr_product, "(starts, columns, x, grad_y) -> (grad_values)", product_grad);
