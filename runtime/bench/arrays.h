// Arrays that own their data: from and to .npy files, or made up.
#pragma once

#include <string>

#include "runtime/core/graph.h"

namespace oarlock::bench {

using core::DType;

struct HostArray {
  DType dtype = DType::kAny;
  std::vector<int64_t> shape;
  std::vector<char> data;
};

// In either byte order and either memory order.
HostArray read_npy(const std::string& path);
// The contents of a file. bfloat16 and the 8-bit floats, which the format lacks, are written as
// float32.
std::string to_npy(const runtime::Array& array);

// Seeded normal floats or complex numbers, or zeros, which any index may be.
HostArray made_up(DType dtype, std::vector<int64_t> shape);

// The dtype of a complex number's two parts. Any other stays as it is.
DType part_of(DType dtype);

// An element of an array of floats.
double float_at(DType dtype, const void* data, size_t index);

}  // namespace oarlock::bench
