// An op as an ONNX node: which of its parameters the node's inputs, outputs and attributes are.
#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "api.h"
#include "core/call.h"
#include "core/library.h"

namespace oarlock::ort {

using core::Call;
using core::DType;
using core::Fault;
using core::Kind;
using core::Param;

// Each side has at most one list, and nothing optional after it: onnx_nodes.py sees to that.
struct Signature {
  core::Op op;
  std::vector<int> inputs, outputs;  // parameters, in the node's order

  const core::Schema& schema() const { return op.definition().schema; }

  // Calls visit(param, first, count) with the share of each in a node's `total` inputs or outputs.
  template <class Visit>
  void spread(const std::vector<int>& params, size_t total, Visit visit) const {
    size_t first = 0;
    for (int param : params) {
      const size_t singles = params.size() - 1;
      const size_t count =
          schema().params[param].is_list ? total - std::min(total, singles) : size_t{first < total};
      visit(param, first, count);
      first += count;
    }
  }
};

// For each of the schema's inputs, what the node says; None where it says nothing.
using Attributes = std::vector<core::Constant>;
Attributes read_attributes(const core::Definition& op, const OrtKernelInfo* node);
Attributes read_attributes(const core::Definition& op, const OrtShapeInferContext* node);
// Whatever its type.
bool has_attribute(const OrtKernelInfo* node, const std::string& name);
// Fails if the node has an attribute that the op lacks, as far as that can be found out.
void refuse_misspelt(const core::Definition& op, const OrtKernelInfo* node);
// Gives the call these, which it borrows, and the defaults of the rest.
void set_attributes(Call& call, const Attributes& attributes);

// The callbacks of a custom op. A kernel is what create_kernel() gave.
void* create_kernel(const Signature& signature, const OrtKernelInfo* node);
void run_kernel(void* kernel, OrtKernelContext* context);
void destroy_kernel(void* kernel);
void infer_shapes(const Signature& signature, OrtShapeInferContext* node);

// What the file that this code was loaded from carries after its ELF part.
struct EmbeddedLibrary {
  std::shared_ptr<const core::Library> library;
  std::vector<std::string> ops;  // those to offer
};
EmbeddedLibrary open_embedded_library();

inline void check(Status status) {
  if (!status) return;
  const std::unique_ptr<OrtStatus, decltype(ReleaseStatus)> owner(status);
  core::fail(Fault::kLibrary, GetErrorMessage(status));
}

inline bool succeeded(Status status) {
  if (status) ReleaseStatus(status);
  return !status;
}

// Calls a function whose last parameter is its result.
template <class T, class Callee, class... Arguments>
T get(Callee callee, Arguments... arguments) {
  T result{};
  check(callee(arguments..., &result));
  return result;
}

using OwnedTensorInfo = std::unique_ptr<TensorInfo, decltype(ReleaseTensorTypeAndShapeInfo)>;

inline int element_type(DType dtype) { return core::info(dtype).onnx; }

// kAny where there is no such dtype.
inline DType dtype_of(int64_t element_type) {
  return core::find_dtype_if([&](const auto& known) { return known.onnx == element_type; });
}

// For those that no op takes, as ONNX's TensorProto.DataType names them.
inline std::string name_of_element_type(int type) {
  constexpr std::pair<int, const char*> kNames[] = {
      {8, "string"},      {18, "float8e4m3fnuz"}, {20, "float8e5m2fnuz"},
      {21, "uint4"},      {22, "int4"},           {23, "float4e2m1"},
      {24, "float8e8m0"}, {25, "uint2"},          {26, "int2"}};
  for (const auto& [number, name] : kNames) {
    if (number == type) return name;
  }
  return core::concat("number ", type, " of ONNX");
}

// The dtype that a call's tensor has for this input.
inline DType input_dtype(const Call& call, int param, const TensorInfo* info) {
  if (call.schema.params[param].kind == Kind::kShape) return DType::kAny;
  const int type = get<int>(GetTensorElementType, info);
  if (dtype_of(type) == DType::kAny) {
    call.refuse(Fault::kType, call.schema.params[param].name, " has dtype ",
                name_of_element_type(type), ", expected ", call.expected_dtypes(param));
  }
  return dtype_of(type);
}

// In the call's arena. While shapes are inferred, a dim that isn't known is negative.
inline core::Span<int64_t> dims_of(Call& call, const TensorInfo* info) {
  const size_t rank = get<size_t>(GetDimensionsCount, info);
  int64_t* dims = call.arena.array<int64_t>(rank);
  check(GetDimensions(info, dims, rank));
  return {dims, static_cast<int64_t>(rank)};
}

// Gives the call its tensors: make(param, index) is the node's input there, or null without one.
template <class Make>
void set_inputs(Call& call, const Signature& signature, size_t total, Make make) {
  signature.spread(signature.inputs, total, [&](int param, size_t first, size_t count) {
    const Param& declared = call.schema.params[param];
    core::Tensor** tensors = call.arena.array<core::Tensor*>(count);
    for (size_t i = 0; i < count; ++i) {
      tensors[i] = make(param, first + i);
      if (!tensors[i] && declared.is_list) {
        call.refuse(Fault::kType, call.name_of(param, i), " is absent, expected a tensor");
      }
    }
    if (count || (declared.is_list && !declared.optional)) {
      call.set_tensors(param, {tensors, static_cast<int64_t>(count)});
    }
  });
}

}  // namespace oarlock::ort
