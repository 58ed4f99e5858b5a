#include "core/definition.h"

#include <algorithm>
#include <deque>
#include <map>
#include <numeric>
#include <set>

#include "core/derived_schema.h"
#include "core/dtype_lists.h"
#include "core/lexer.h"
#include "core/signature.h"

namespace oarlock::core {
namespace {

using Record = oarlock_record;

// In the order of the ABI's OARLOCK_RECORD_ kinds, from 1.
constexpr std::string_view kMacros[] = {"OL_OP",   "OL_GRAD",    "OL_VARIANT",
                                        "OL_KNOB", "OL_PREPARE", "OL_SHAPE"};

// An ol::Any kernel cannot have reckoned with later ones, such as elements of 16 bytes.
constexpr DTypeSet kDTypesOfAbi1 = (set_of(DType::kBool) << 1) - 1;

// The first variable for which the function takes a dtype that the schema doesn't allow, or -1.
int excluded_by(const Schema& schema, const Function& function) {
  for (size_t i = 0; i < schema.allowed.size(); ++i) {
    if (!(schema.allowed[i] & set_of(function.dtypes[i]))) return static_cast<int>(i);
  }
  return -1;
}

Definition make_definition(std::string name, Schema schema, std::vector<int> passed) {
  Definition op;
  op.name = std::move(name);
  op.dtypes.assign(schema.variables.size(), 0);
  op.schema = std::move(schema);
  op.passed = std::move(passed);
  return op;
}

// OL_CUDA's record is that of a variant named `default`.
bool is_cuda_form(const Record& record) {
  return record.kind == OARLOCK_RECORD_VARIANT && record.device_type == OARLOCK_DEVICE_CUDA &&
         record.variant == std::string_view("default");
}

// By kind, so that a record comes after those that it refers to; then as the sources have them.
std::vector<const Record*> sorted_records(const oarlock_library& library) {
  std::vector<const Record*> records(library.records_begin, library.records_end);
  std::map<std::string_view, size_t> units;
  for (const Record* record : records) units.emplace(record->unit, units.size());
  const auto key = [&](const Record* r) {
    return std::tuple(r->kind, !is_cuda_form(*r), units[r->unit], r->order);
  };
  std::sort(records.begin(), records.end(), [&](auto a, auto b) { return key(a) < key(b); });
  return records;
}

void require_identifier(std::string_view name) {
  if (!is_identifier(name)) fail(Fault::kSchema, name, " is not a name: write one without quotes");
}

class Reader {
 public:
  Reader(const std::string& target, const std::vector<Definition>& declared)
      : target_(target), device_(kind_of_target(target)) {
    for (const Definition& op : declared) {
      if (op.device != DeviceKind::kCpu) continue;
      Definition& form = ops_.emplace_back(make_definition(op.name, op.schema, op.passed));
      form.shape = op.shape;
      form.gradient = op.gradient;
      form.device = device_;
    }
  }

  std::vector<Definition> read(const oarlock_library& library) {
    using Step = void (Reader::*)(const Record&);
    static constexpr Step kSteps[] = {&Reader::op,   &Reader::grad,    &Reader::variant,
                                      &Reader::knob, &Reader::prepare, &Reader::shape};
    if (library.abi_version < 2) known_ = kDTypesOfAbi1;
    const std::vector<const Record*> records = sorted_records(library);
    for (const Record* record : records) {
      const bool is_cuda = record->device_type == OARLOCK_DEVICE_CUDA;
      if (record->kind < 1 || record->kind > static_cast<int>(std::size(kSteps)) ||
          (record->device_type != OARLOCK_DEVICE_CPU && !is_cuda)) {
        fail(Fault::kLibrary, record->file, ":", record->line, ": this needs a newer Oarlock");
      }
      if (is_cuda == (device_ == DeviceKind::kCpu)) {
        fail(Fault::kLibrary, record->file, " was built for ", is_cuda ? "CUDA" : "the CPU",
             ", not for the target ", target_);
      }
      apply(kSteps[record->kind - 1], *record);
    }
    for (const Record* record : records) {
      if (record->kind == OARLOCK_RECORD_OP) apply(&Reader::require_shapes, *record);
    }
    std::vector<Definition> implemented;
    for (Definition& op : ops_) {
      if (!op.variants.empty()) implemented.push_back(std::move(op));
    }
    return implemented;
  }

 private:
  void apply(void (Reader::*step)(const Record&), const Record& record) {
    try {
      (this->*step)(record);
    } catch (const Error& error) {
      fail(error.fault, record.file, ":", record.line, ": ",
           is_cuda_form(record) ? "OL_CUDA" : kMacros[record.kind - 1], "(", record.op,
           "): ", error.what());
    }
  }

  void op(const Record& record) {
    require_identifier(record.op);
    Schema schema = parse_schema(record.text);
    if (!schema.name.empty() && schema.name != record.op) {
      fail(Fault::kSchema, "the schema names another op, ", schema.name);
    }
    add(define_op(record.op, std::move(schema)), record);
  }

  void grad(const Record& record) { add(define_gradient(find(record), record.text), record); }

  void add(Definition op, const Record& record) {
    for (const Definition& other : ops_) {
      if (other.name != op.name) continue;
      fail(Fault::kSchema, "the op ", op.name, " is declared twice",
           other.variants.empty()
               ? concat("; give it its CUDA form with OL_CUDA(", op.name, ", ...)")
               : "");
    }
    op.device = device_;
    add_variant(ops_.emplace_back(std::move(op)), "default", record);
  }

  void variant(const Record& record) {
    Definition& op = is_cuda_form(record) ? find(record) : find_implemented(record);
    require_identifier(record.variant);
    for (const Variant& other : op.variants) {
      if (other.name == record.variant) {
        fail(Fault::kSchema, "there already is a variant ", other.name);
      }
    }
    Variant& added = add_variant(op, record.variant, record);
    if (record.text) added.condition = parse_condition(op.schema, record.text);
  }

  Variant& add_variant(Definition& op, const char* name, const Record& record) {
    const auto outputs = op.schema.params.begin() + op.schema.input_count;
    const auto is_view = [](const Param& param) { return param.view >= 0; };
    Variant& added = op.variants.emplace_back();
    added.name = name;
    added.target = target_;
    if (std::any_of(outputs, op.schema.params.end(), is_view)) {
      if (record.function_count || !std::all_of(outputs, op.schema.params.end(), is_view)) {
        fail(Fault::kSchema, "an op with a view has no kernel, and only views as outputs");
      }
      op.dtypes = op.schema.allowed;
      return added;
    }
    added.kernels = allowed_kernels(record, op);
    added.known = known_;
    for (const Function& kernel : added.kernels) {
      for (size_t i = 0; i < op.dtypes.size(); ++i) {
        op.dtypes[i] |= set_of(kernel.dtypes[i]) & op.schema.allowed[i] & known_;
      }
    }
    return added;
  }

  static std::vector<Function> allowed_kernels(const Record& record, const Definition& op) {
    std::vector<Function> kernels;
    int variable = -1;
    for (Function& kernel : functions(record, op.schema, op.passed, Purpose::kKernel)) {
      variable = excluded_by(op.schema, kernel);
      if (variable < 0) kernels.push_back(std::move(kernel));
    }
    if (!kernels.empty()) return kernels;
    const std::string problem =
        concat(dtype_list_text(op.schema, variable), " leaves none of the functions");
    if (record.kind != OARLOCK_RECORD_OP) fail(Fault::kSchema, problem);
    Lexer(record.text).fail_at(op.schema.list_offsets[variable], problem);
  }

  void knob(const Record& record) {
    require_identifier(record.text);
    const std::vector<int64_t> values(record.values, record.values + record.value_count);
    if (values.empty()) fail(Fault::kSchema, "the knob ", record.text, " has no values");
    for (int64_t value : values) {
      if (std::count(values.begin(), values.end(), value) > 1) {
        fail(Fault::kSchema, "the knob ", record.text, " lists ", value, " twice");
      }
    }
    const std::string key = concat(record.op, " ", record.variant ? record.variant : "", " ");
    if (!knobs_.insert(key + record.text).second) {
      fail(Fault::kSchema, "the knob ", record.text, " is declared twice");
    }
    if (record.variant) return set_knob(find_variant(record), record.text, values, true);
    for (Variant& each : find_implemented(record).variants) {
      set_knob(each, record.text, values, false);
    }
  }

  static void set_knob(Variant& variant, const char* name, const std::vector<int64_t>& values,
                       bool overrides) {
    const int index = variant.find_knob(name);
    if (index < 0) {
      variant.knob_names.push_back(name);
      variant.knob_values.push_back(values);
      variant.knob_defaults.push_back(values[0]);
    } else if (overrides) {
      variant.knob_values[index] = values;
      variant.knob_defaults[index] = values[0];
    }
  }

  void prepare(const Record& record) {
    const Schema& schema = find(record).schema;
    Variant& prepared = find_variant(record);
    if (!prepared.prepares.empty()) fail(Fault::kSchema, prepared.name, " is prepared twice");
    prepared.prepares =
        functions(record, schema, selected_inputs(schema, record.text), Purpose::kKernel);
  }

  void shape(const Record& record) {
    Definition& op = find(record);
    if (op.shape || record.function_count != 1)
      fail(Fault::kSchema, "an op has one shape function");
    op.shape = functions(record, op.schema, shape_params(op.schema), Purpose::kShape)[0];
  }

  void require_shapes(const Record& record) {
    const Definition& op = find(record);
    const std::vector<int> passed = shape_params(op.schema);
    if (!op.shape && passed.size() > op.schema.input_count) {
      fail(Fault::kSchema, "the shape of ", op.schema.params[passed.back()].name,
           " is [?], so the op needs OL_SHAPE");
    }
  }

  static std::vector<Function> functions(const Record& record, const Schema& schema,
                                         const std::vector<int>& passed, Purpose purpose) {
    if (!record.function_count) fail(Fault::kSchema, "no function is listed");
    std::vector<Function> result;
    for (int64_t i = 0; i < record.function_count; ++i) {
      Function function = match_function(*record.functions[i], schema, passed, purpose);
      for (size_t other = 0; other < result.size(); ++other) {
        if (result[other].dtypes == function.dtypes) {
          fail(Fault::kSchema, "functions ", other + 1, " and ", i + 1, " have the same dtypes");
        }
      }
      result.push_back(std::move(function));
    }
    return result;
  }

  Definition& find(const Record& record) {
    for (Definition& op : ops_) {
      if (op.name == record.op) return op;
    }
    fail(Fault::kSchema, "no OL_OP or OL_GRAD declares the op ", record.op);
  }

  Definition& find_implemented(const Record& record) {
    Definition& op = find(record);
    if (op.variants.empty()) {
      fail(Fault::kSchema, "the op has no CUDA form yet: give it one with OL_CUDA(", op.name,
           ", ...)");
    }
    return op;
  }

  Variant& find_variant(const Record& record) {
    for (Variant& each : find_implemented(record).variants) {
      if (each.name == record.variant) return each;
    }
    fail(Fault::kSchema, "the op has no variant ", record.variant);
  }

  const std::string& target_;
  const DeviceKind device_;
  DTypeSet known_ = set_of(DType::kAny);
  std::deque<Definition> ops_;
  std::set<std::string> knobs_;
};

}  // namespace

int Variant::find_knob(std::string_view knob) const {
  const auto found = std::find(knob_names.begin(), knob_names.end(), knob);
  return found == knob_names.end() ? -1 : static_cast<int>(found - knob_names.begin());
}

std::vector<int> shape_params(const Schema& schema) {
  std::vector<int> passed;
  for (size_t i = 0; i < schema.params.size(); ++i) {
    if (i < schema.input_count || schema.params[i].asks_shape()) passed.push_back(int(i));
  }
  return passed;
}

Definition define_op(std::string name, Schema schema) {
  std::vector<int> passed(schema.params.size());
  std::iota(passed.begin(), passed.end(), 0);
  return make_definition(std::move(name), std::move(schema), std::move(passed));
}

Definition define_gradient(Definition& forward, std::string_view selection) {
  GradientSchema derived = derive_gradient(forward.schema, selection);
  forward.gradient = forward.name + "_grad";
  return make_definition(forward.gradient, std::move(derived.schema), std::move(derived.passed));
}

std::vector<Definition> read_definitions(const oarlock_library& library, const std::string& target,
                                         const std::vector<Definition>& declared) {
  return Reader(target, declared).read(library);
}

}  // namespace oarlock::core
