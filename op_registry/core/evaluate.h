// The values of dims and conditions in one call.
#pragma once

#include <optional>

#include "core/call.h"

namespace oarlock::core {

// Both give nothing if the expression reads something absent; a condition's value is 0 or 1.
// Overflow, division by zero and shapes that don't broadcast are Fault::kValue.
std::optional<int64_t> evaluate(const Expr& expr, const Call& call);
std::optional<Dims> evaluate_shape(const Param& param, Call& call);

// " with n = 128 from x, k = 2": the values that the expressions read, for an error. A value that
// came from the parameter `except` is left out.
std::string describe_values(Span<const Expr> exprs, const Call& call, int except = -1);

}  // namespace oarlock::core
