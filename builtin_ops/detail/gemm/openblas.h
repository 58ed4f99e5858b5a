// Matrix products by OpenBLAS, as the scipy-openblas32 package builds it.
#pragma once

#include <cblas.h>

#include "batch.h"

namespace builtin::gemm {

inline void call_openblas(const Task<float>& task, int k, int y_stride) {
  scipy_cblas_sgemm(CblasRowMajor, task.a.transposed ? CblasTrans : CblasNoTrans,
                    task.b.transposed ? CblasTrans : CblasNoTrans, task.rows, task.columns, k, 1,
                    task.a.data, task.a.stride, task.b.data, task.b.stride, 0, task.store.y,
                    y_stride);
}

// OpenBLAS is held to one thread, and called from each of ours. Its own pool would spin against
// ours, and has one size for the whole process, so it could not follow a call's thread cap.
inline void multiply_by_openblas(const Batch<float>& batch) {
  const Sizes& sizes = batch.sizes;
  // Its sizes are 32 bits wide, it refuses the stride of an empty matrix, and it sums in float32
  // however deep a product is.
  if (sizes.k == 0 || sizes.k > kDeepProduct || most(sizes.m, sizes.n) > INT32_MAX) {
    return multiply(default_tile<float>(), batch);
  }
  if (scipy_openblas_get_num_threads() != 1) scipy_openblas_set_num_threads(1);
  const Plan plan = share_out(default_tile<float>(), sizes);
  share(sizes.count * plan.tasks_per_product(), plan.threads, [&](int64_t begin, int64_t end) {
    for_tasks(batch, plan, begin, end, [&](const Task<float>& task) {
      call_openblas(task, sizes.k, sizes.n);
      complete(task.store, task.rows, task.columns, sizes.n);
    });
  });
}

}  // namespace builtin::gemm
