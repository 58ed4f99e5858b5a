// The gradient of a transpose is the inverse one. It follows `permute` in transpose.cc.
#pragma once

namespace {

void transpose_grad(ol::In<ol::Any> grad_y, Perm perm, ol::Out<ol::Any> grad_x) {
  check_shape("grad_y", grad_y, transposed_dims(grad_x, perm));
  const ol::Dims axes = source_axes(grad_x, perm);
  ol::Dims inverse = axes;
  for (int i = 0; i < axes.rank(); ++i) inverse[axes[i]] = i;
  permute(grad_y, Perm({inverse.begin(), inverse.end()}), grad_x);
}

}  // namespace

OL_GRAD(transpose, "(grad_y, perm) -> (grad_x)", transpose_grad);
OL_KNOB(transpose_grad, block_rows, 16, 64, 256);
OL_KNOB(transpose_grad, block_columns, 256, 64, 1024);
