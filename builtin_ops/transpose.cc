// Permuting axes.
#include <oarlock/op.h>

#include "detail/axes.h"
#include "detail/movement/transposed.h"

namespace {

using namespace builtin;
using Perm = ol::Optional<ol::List<int64_t>>;

ol::Dims transposed_dims(ol::Shape x, Perm perm) {
  ol::Dims dims;
  for (int64_t axis : source_axes(x, perm)) dims.push_back(x.dim(axis));
  return dims;
}

void transpose_shape(ol::Shape x, Perm perm, ol::OutShape y) { y.set(transposed_dims(x, perm)); }

void permute(ol::In<ol::Any> x, Perm perm, ol::Out<ol::Any> y) {
  const ol::Dims axes = source_axes(x, perm);
  const ol::Dims from = dense_strides(x, x.itemsize()), to = dense_strides(y, y.itemsize());
  CopyNest nest(x.itemsize());
  for (int i = 0; i < y.rank(); ++i) nest.add({y.dim(i), to[i], from[axes[i]]});
  copy_transposed(y.data(), x.data(), nest, ol::knob("block_rows"), ol::knob("block_columns"));
}

}  // namespace

// Permutes the axes: axis `i` of `y` is axis `perm[i]` of `x`. Without `perm`, the axes are
// reversed. The result is a contiguous copy. ONNX: Transpose.
OL_OP(transpose, "(x: T[?], perm: list[int] | None = None) -> (y: T[?])", permute);
OL_SHAPE(transpose, transpose_shape);
OL_KNOB(transpose, block_rows, 16, 64, 256);
OL_KNOB(transpose, block_columns, 256, 64, 1024);

#ifndef OL_INFERENCE_ONLY
#include "gradients/transpose.h"
#endif
