// The entry point that register_custom_ops_library calls, and each op in ONNX Runtime's terms.

#include <utility>

#include "core/locks.h"
#include "node.h"

namespace oarlock::ort {
namespace {

struct Port {
  int element_type;
  Presence presence;
};

// ONNX Runtime types a node's outputs after the first overload that takes its inputs. So there is
// one for each choice of the outputs' dtypes, and it names an input's only where that decides among
// them. The core checks the rest, with better messages.
struct Overload : CustomOp {
  const Signature* signature;
  std::vector<Port> inputs{}, outputs{};
  int least_in_tail = 0;  // of a variadic output
};

const Overload& overload_of(const CustomOp* op) { return static_cast<const Overload&>(*op); }

// No exception may reach ONNX Runtime.
template <class Body>
Status guarded(Body body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const core::Error& error) {
    const bool argument = error.fault == Fault::kType || error.fault == Fault::kValue;
    return CreateStatus(argument ? kInvalidArgument : kFail, error.what());
  } catch (const std::exception& error) {
    return CreateStatus(kFail, error.what());
  }
}

CustomOp callbacks() {
  using Self = const CustomOp*;
  CustomOp op{};
  op.version = kCustomOpVersion;
  op.GetName = [](Self self) { return overload_of(self).signature->op.definition().name.c_str(); };
  op.GetExecutionProviderType = [](Self) -> const char* { return nullptr; };  // the CPU's
  op.GetInputTypeCount = [](Self self) { return overload_of(self).inputs.size(); };
  op.GetOutputTypeCount = [](Self self) { return overload_of(self).outputs.size(); };
  op.GetInputType = [](Self self, size_t i) { return overload_of(self).inputs[i].element_type; };
  op.GetOutputType = [](Self self, size_t i) { return overload_of(self).outputs[i].element_type; };
  op.GetInputCharacteristic = [](Self self, size_t i) -> int {
    return overload_of(self).inputs[i].presence;
  };
  op.GetOutputCharacteristic = [](Self self, size_t i) -> int {
    return overload_of(self).outputs[i].presence;
  };
  op.GetInputMemoryType = [](Self, size_t) { return kDefaultMemory; };
  op.GetVariadicInputMinArity = op.GetVariadicInputHomogeneity = [](Self) { return 0; };
  op.GetVariadicOutputMinArity = [](Self self) { return overload_of(self).least_in_tail; };
  op.GetVariadicOutputHomogeneity = [](Self self) -> int {
    return overload_of(self).outputs.back().element_type != kAnyElementType;
  };
  op.CreateKernelV2 = [](Self self, const Function*, const OrtKernelInfo* node, void** kernel) {
    return guarded([&] { *kernel = create_kernel(*overload_of(self).signature, node); });
  };
  op.KernelComputeV2 = [](void* kernel, OrtKernelContext* context) {
    return guarded([&] { run_kernel(kernel, context); });
  };
  op.KernelDestroy = destroy_kernel;
  // What is wrong with a node is reported when its kernel is made or run, in every version.
  op.InferOutputShapeFn = [](Self self, OrtShapeInferContext* node) -> Status {
    succeeded(guarded([&] { infer_shapes(*overload_of(self).signature, node); }));
    return nullptr;
  };
  return op;
}

// Saved outputs come last, where a node can leave them out. After a list, it couldn't.
Signature signature_of(const core::Op& op) {
  Signature signature{op, {}, {}};
  const core::Schema& schema = signature.schema();
  std::vector<int> saved;
  bool has_list = false;
  for (int i = 0; i < static_cast<int>(schema.params.size()); ++i) {
    const Param& param = schema.params[i];
    if (i >= static_cast<int>(schema.input_count)) {
      (param.saved ? saved : signature.outputs).push_back(i);
      has_list |= param.is_list;
    } else if (param.shaped()) {
      signature.inputs.push_back(i);
    }
  }
  if (!has_list) signature.outputs.insert(signature.outputs.end(), saved.begin(), saved.end());
  return signature;
}

using Choices = std::vector<std::vector<DType>>;

// Whether every node has an input of this dtype variable at a place that doesn't vary.
bool has_port(const Signature& signature, int variable) {
  for (int index : signature.inputs) {
    const Param& param = signature.schema().params[index];
    if (param.variable == variable && !param.optional) return true;
    if (param.is_list) break;
  }
  return false;
}

// Each binding that some kernel takes, of the outputs' variables that have a port.
Choices output_dtypes(const Signature& signature) {
  const core::Definition& op = signature.op.definition();
  const auto is_served = [&](const std::vector<DType>& bound) {
    return std::any_of(op.variants.begin(), op.variants.end(), [&](const core::Variant& variant) {
      const auto accepts = [&](const core::Function& f) { return f.accepts(bound.data()); };
      return variant.kernels.empty() ||
             std::any_of(variant.kernels.begin(), variant.kernels.end(), accepts);
    });
  };
  Choices choices{std::vector(op.schema.variables.size(), DType::kAny)};
  for (int param : signature.outputs) {
    const int variable = op.schema.params[param].variable;
    if (variable < 0 || choices[0][variable] != DType::kAny || !has_port(signature, variable)) {
      continue;
    }
    Choices wider;
    for (std::vector<DType> bound : choices) {
      for (int dtype = 0; dtype < core::kDTypeCount; ++dtype) {
        bound[variable] = static_cast<DType>(dtype);
        // ONNX Runtime has no complex tensors, and fails any session whose ops mention one.
        if (is_served(bound) && !core::is_complex(bound[variable])) wider.push_back(bound);
      }
    }
    choices = std::move(wider);
    if (choices.empty()) break;
  }
  return choices;
}

// Only the last port can be variadic, so that one takes a list's tail and all that follows.
void add_inputs(Overload& overload, std::vector<DType> bound) {
  for (int index : overload.signature->inputs) {
    const Param& param = overload.signature->schema().params[index];
    if (!param.optional && param.variable >= 0 && bound[param.variable] != DType::kAny) {
      const DType decisive = std::exchange(bound[param.variable], DType::kAny);
      overload.inputs.push_back({element_type(decisive), kRequired});
    } else if (!param.is_list) {
      overload.inputs.push_back({kAnyElementType, param.optional ? kOptional : kRequired});
    }
    if (param.is_list) return overload.inputs.push_back({kAnyElementType, kVariadic});
  }
}

// Where no overload can tell an output's dtype, as when an attribute gives it, the rest become one
// untyped variadic port. ONNX Runtime then takes the word of shape inference, or else the model's.
void add_outputs(Overload& overload, const std::vector<DType>& bound) {
  const std::vector<int>& outputs = overload.signature->outputs;
  const std::vector<Param>& params = overload.signature->schema().params;
  const auto dtype = [&](int i) { return params[i].dtype_given(bound.data()); };
  const auto required = [&](int i) { return !params[i].saved && !params[i].optional; };
  for (auto next = outputs.begin(); next != outputs.end(); ++next) {
    const bool typed = dtype(*next) != DType::kAny;
    if (typed && !params[*next].is_list) {
      const Presence presence = required(*next) ? kRequired : kOptional;
      overload.outputs.push_back({element_type(dtype(*next)), presence});
      continue;
    }
    const auto alike = [&](int i) { return dtype(i) == dtype(*next); };
    const bool uniform = typed && std::all_of(next, outputs.end(), alike);
    overload.outputs.push_back({uniform ? element_type(dtype(*next)) : kAnyElementType, kVariadic});
    const auto end = std::find_if(outputs.rbegin(), outputs.rend(), required).base();
    overload.least_in_tail = static_cast<int>(std::max<ptrdiff_t>(end - next, 0));
    return;
  }
}

bool has_optional_input(const Signature& signature) {
  const auto is_optional = [&](int i) { return signature.schema().params[i].optional; };
  return std::any_of(signature.inputs.begin(), signature.inputs.end(), is_optional);
}

// Never destroyed, nor is this code unloaded: a session may outlive the options that hold it.
OrtCustomOpDomain* make_domain(bool infers_with_absent_inputs) {
  const EmbeddedLibrary embedded = open_embedded_library();
  auto* domain =
      get<OrtCustomOpDomain*>(CreateCustomOpDomain, embedded.library->identity().name.c_str());
  for (size_t index = 0; index < embedded.library->ops().size(); ++index) {
    const core::Op op{embedded.library, index};
    if (!std::count(embedded.ops.begin(), embedded.ops.end(), op.definition().name)) continue;
    const Signature& signature = *new Signature(signature_of(op));
    for (const std::vector<DType>& bound : output_dtypes(signature)) {
      Overload& overload = *new Overload{callbacks(), &signature};
      add_inputs(overload, bound);
      add_outputs(overload, bound);
      if (!infers_with_absent_inputs && has_optional_input(signature)) {
        overload.InferOutputShapeFn = nullptr;
      }
      check(CustomOpDomain_Add(domain, &overload));
    }
  }
  return domain;
}

}  // namespace

extern "C" [[gnu::visibility("default")]] Status RegisterCustomOps(OrtSessionOptions* options,
                                                                   const ApiBase* base) {
  const std::lock_guard lock(core::lazy_static([] { return core::WorkMutex(); }));
  const bool recent = core::lazy_static([&] {
    api_table = base->GetApi(kApiVersion);
    if (api_table) return true;
    api_table = base->GetApi(1);
    return false;
  });
  return guarded([&] {
    if (!recent) {
      core::fail(Fault::kLibrary, "Oarlock's ops need ONNX Runtime 1.", kApiVersion,
                 " or later, and this is ", base->GetVersionString());
    }
    const auto make = [&] { return make_domain(base->GetApi(kInfersWithAbsentInputs)); };
    check(AddCustomOpDomain(options, core::lazy_static(make)));
  });
}

}  // namespace oarlock::ort
