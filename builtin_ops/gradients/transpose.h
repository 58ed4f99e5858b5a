// The gradient of a transpose is the inverse one. It follows `permute` in transpose.cc.
#pragma once

namespace {

void transpose_grad(ol::In<ol::Any> grad_y, Perm perm, ol::Out<ol::Any> grad_x) {
  const ol::Dims axes = source_axes(grad_x, perm);
  ol::Dims inverse = axes;
  for (int i = 0; i < axes.rank(); ++i) {
    OL_CHECK(grad_y.rank() == axes.rank() && grad_y.dim(i) == grad_x.dim(axes[i]),
             "grad_y has shape ", ol::Shape(grad_y), ", expected that of the transpose");
    inverse[axes[i]] = i;
  }
  OL_CHECK(grad_y.rank() == axes.rank(), "grad_y has more dims than x");
  permute(grad_y, Perm({inverse.begin(), inverse.end()}), grad_x);
}

}  // namespace

OL_GRAD(transpose, "(grad_y, perm) -> (grad_x)", transpose_grad);
OL_KNOB(transpose_grad, block_rows, 16, 64, 256);
OL_KNOB(transpose_grad, block_columns, 256, 64, 1024);
