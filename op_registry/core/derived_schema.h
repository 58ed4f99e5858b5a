// The strings of OL_GRAD and OL_PREPARE, which select from an op's parameters.
#pragma once

#include <string_view>
#include <vector>

#include "core/schema.h"

namespace oarlock::core {

struct GradientSchema {
  Schema schema;
  // The parameters that its functions take. The schema may have more inputs: the shapes, attributes
  // and dtypes that it needs to check the selected ones and to allocate the gradients.
  std::vector<int> passed;
};

GradientSchema derive_gradient(const Schema& forward, std::string_view selection);

// The indices of the inputs that "(weight, groups)" names.
std::vector<int> selected_inputs(const Schema& schema, std::string_view selection);

}  // namespace oarlock::core
