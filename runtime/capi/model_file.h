// The container of a .oarlock file, which docs/model-format.md describes.
#pragma once

#include <map>

#include "runtime/capi/json.h"
#include "runtime/core/graph.h"

namespace oarlock::capi {

using runtime::dims_of;

struct ModelFile {
  Json graph;
  std::map<std::string, runtime::Array> tensors;  // their data is in the file, maybe misaligned
};

// Throws Malformed, or refuses with OARLOCK_ERROR_MODEL.
ModelFile read_model_file(std::string_view bytes);

// By numpy's name or a schema's; kAny if there is none.
core::DType dtype_named(std::string_view name);

// What a tensor takes, or -1 if a dim is negative or the product of the others overflows.
int64_t bytes_of(core::DType dtype, core::Dims shape);

}  // namespace oarlock::capi
