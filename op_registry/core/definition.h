// An op as one target's shared object defines it, after its records have been checked.
#pragma once

#include <oarlock/abi.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/device.h"
#include "core/schema.h"

namespace oarlock::core {

// A kernel, a prepare function or a shape function.
struct Function {
  oarlock_invoke invoke = nullptr;
  std::vector<int> passed;      // the schema's parameters that it takes, in its order
  std::vector<DType> dtypes;    // for each variable; kAny takes all
  std::shared_ptr<void> state;  // for a function that the host itself defines
  uint64_t unread = 0;          // a bit for each tensor that a kernel takes as an ol::Shape

  // Whether it serves a call whose variables are so bound.
  bool accepts(const DType* bound) const {
    for (size_t i = 0; i < dtypes.size(); ++i) {
      if (dtypes[i] != bound[i] && dtypes[i] != DType::kAny && bound[i] != DType::kAny)
        return false;
    }
    return true;
  }
};

struct Variant {
  std::string name;
  std::string target;
  std::optional<Expr> condition;
  std::vector<Function> kernels;  // none for an op of views
  std::vector<Function> prepares;
  DTypeSet known = set_of(DType::kAny);  // the dtypes that there were when it was built
  // The next three run in step; a context points into the first and the last.
  std::vector<const char*> knob_names;
  std::vector<std::vector<int64_t>> knob_values;
  std::vector<int64_t> knob_defaults;

  std::string label() const { return name + "@" + target; }
  int find_knob(std::string_view knob) const;  // its index, or -1
};

struct Definition {
  std::string name;
  Schema schema;
  std::vector<int> passed;        // the parameters that its kernels take
  std::vector<Variant> variants;  // `default` first, then in the order of the source
  std::optional<Function> shape;
  std::vector<DTypeSet> dtypes;          // for each variable, what is allowed and has a kernel
  std::string gradient;                  // the name of its gradient op, or empty
  DeviceKind device = DeviceKind::kCpu;  // where its variants run

  bool is_view() const { return variants[0].kernels.empty(); }
};

// Throws Fault::kSchema, with the file and line of the record at fault. The records of a device's
// target may give their kernels to the CPU's ops among `declared`.
std::vector<Definition> read_definitions(const oarlock_library& library, const std::string& target,
                                         const std::vector<Definition>& declared = {});

// The parameters that a shape function takes: the inputs, then the `T[?]` outputs.
std::vector<int> shape_params(const Schema& schema);

// Definitions without a variant yet, for ops that the host itself implements.
Definition define_op(std::string name, Schema schema);
Definition define_gradient(Definition& forward, std::string_view selection);

}  // namespace oarlock::core
