// What attention returns for a query whose softmax is NaN: the values of its attribute `nan_rows`.
#pragma once

#include <oarlock/op.h>

namespace builtin {

enum class NanRows { kZeroIfMasked, kKeep, kZero };

inline NanRows nan_rows_named(ol::Str name) {
  return name == "keep" ? NanRows::kKeep : name == "zero" ? NanRows::kZero : NanRows::kZeroIfMasked;
}

}  // namespace builtin
