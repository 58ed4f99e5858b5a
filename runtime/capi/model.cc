#include "runtime/capi/model.h"

#include <algorithm>
#include <limits>
#include <set>

#include "core/tuning_file.h"
#include "runtime/capi/libraries.h"
#include "runtime/capi/model_file.h"
#include "runtime/capi/status.h"

namespace oarlock::capi {
namespace {

using core::Constant;
using core::DType;
using core::Kind;
using core::Param;

template <class... Parts>
[[noreturn]] void invalid(Parts... parts) {
  refuse(OARLOCK_ERROR_MODEL, parts...);
}

void read_spec(const Json& fields, Spec& spec) {
  spec.struct_size = sizeof(oarlock_spec);
  spec.own_name = fields.field("name", Json::kString).text;
  spec.name = spec.own_name.c_str();
  if (fields["dtype"].kind != Json::kNull) {
    spec.type = type_of(dtype_named(fields.field("dtype", Json::kString).text));
    if (!spec.type) throw Malformed(concat(spec.name, " has the dtype ", fields["dtype"].text));
  }
  spec.rank = -1;
  if (fields["shape"].kind == Json::kNull) return;
  for (const Json& dim : fields.field("shape", Json::kList).items) {
    const bool is_dynamic = dim.kind == Json::kNull || dim.kind == Json::kString;
    if (!is_dynamic && dim.as(Json::kInt, "a dim").integer < 0) {
      invalid(spec.name, " has a negative dim");
    }
    spec.own_shape.push_back(is_dynamic ? -1 : dim.integer);
    spec.own_dim_names.push_back(dim.text);
  }
  if (spec.own_shape.size() > OARLOCK_MAX_RANK) {
    invalid(spec.name, " has ", spec.own_shape.size(), " dims, expected at most ",
            OARLOCK_MAX_RANK);
  }
  for (const std::string& name : spec.own_dim_names) spec.dim_name_pointers.push_back(name.c_str());
  spec.rank = static_cast<int32_t>(spec.own_shape.size());
  spec.shape = spec.own_shape.data();
  spec.dim_names = spec.dim_name_pointers.data();
}

// Each of these gives nothing for a value of another type.
std::optional<int64_t> to_int(const Json& value, Kind kind) {
  const bool fits = value.kind == (kind == Kind::kBool ? Json::kBool : Json::kInt);
  return fits ? std::optional(value.integer) : std::nullopt;
}

std::optional<double> to_float(const Json& value, Kind) {
  using Limits = std::numeric_limits<double>;
  if (value.kind == Json::kInt || value.kind == Json::kFloat) return value.number;
  const std::string& word = value["float"].text;
  if (word == "nan") return Limits::quiet_NaN();
  if (word == "inf") return Limits::infinity();
  if (word == "-inf") return -Limits::infinity();
  return std::nullopt;
}

template <class T>
std::optional<Constant> to_numbers(const Param& param, const Json& value,
                                   std::optional<T> (*convert)(const Json&, Kind)) {
  const bool is_list = param.is_list || param.kind == Kind::kShape;
  if (!is_list || value.kind != Json::kList) {
    const std::optional<T> number = convert(value, param.kind);
    if (!number) return std::nullopt;
    // As in a call, one number stands for a list of one.
    return is_list ? Constant(std::vector<T>{*number}) : Constant(*number);
  }
  std::vector<T> numbers;
  for (const Json& item : value.items) {
    const std::optional<T> number = convert(item, param.kind);
    if (!number) return std::nullopt;
    numbers.push_back(*number);
  }
  return numbers;
}

std::optional<Constant> to_attribute(const Param& param, const Json& value) {
  if (value.kind == Json::kNull && param.optional) return Constant();
  if (param.kind == Kind::kFloat) return to_numbers(param, value, to_float);
  if (param.kind != Kind::kStr && param.kind != Kind::kDType) {
    return to_numbers(param, value, to_int);
  }
  if (value.kind != Json::kString || value.text.find('\0') != value.text.npos) return std::nullopt;
  if (param.kind == Kind::kStr) return value.text;
  const DType dtype = dtype_named(value.text);
  return dtype == DType::kAny ? std::nullopt : std::optional<Constant>(dtype);
}

// A node's op, by its name in the registry. runtime/formats/model_file.py has the same table.
std::string op_of(const Json& node) {
  const std::string& stored = node.field("op", Json::kString).text;
  if (stored == "oarlock.sum") return "oarlock.wrapping_sum";
  return stored == "oarlock.widening_sum" ? "oarlock.sum" : stored;
}

void require_ops(const Json& nodes) {
  std::set<std::string> missing;
  for (const Json& node : nodes.items) {
    const std::string name = op_of(node);
    if (!core::find_op(name)) missing.insert(name);
  }
  if (missing.empty()) return;
  for (const std::string& name : missing) {
    const std::string reason = why_absent(name);
    if (!reason.empty()) refuse(OARLOCK_ERROR_LIBRARY, name, " ", reason);
  }
  refuse(OARLOCK_ERROR_LIBRARY, "this library lacks ", core::join(missing),
         ": use the one that was exported with this model, or call oarlock_load_ops");
}

// Numbers the values, and holds each node against its schema.
class Lowering {
 public:
  Lowering(const Bytes& bytes, Model& model) : file_(read_model_file(bytes.view)), model_(model) {
    model.storage.push_back(bytes);
  }

  runtime::Graph run() && {
    const auto signature = std::make_shared<Signature>();
    for (const Json& fields : list("inputs")) add_input(fields, signature->inputs.emplace_back());
    for (const Json& key : file_.graph.field("constants", Json::kObject).items) add_weight(key);
    require_ops(file_.graph["nodes"]);
    for (const Json& fields : list("nodes")) add_node(fields);
    std::set<std::string> listed;
    for (const Json& fields : list("outputs")) {
      Spec& spec = signature->outputs.emplace_back();
      read_spec(fields, spec);
      if (!listed.insert(spec.own_name).second) invalid("the output ", spec.name, " is repeated");
      graph_.outputs.push_back(find(spec.own_name));
    }
    model_.signature = signature;
    return std::move(graph_);
  }

 private:
  const std::vector<Json>& list(std::string_view name) const {
    return file_.graph.field(name, Json::kList).items;
  }

  int define(const std::string& name) {
    if (!numbers_.emplace(name, graph_.value_count).second) {
      invalid("the value ", name, " is defined twice");
    }
    return graph_.value_count++;
  }

  int find(const std::string& name) {
    const auto found = numbers_.find(name);
    if (found == numbers_.end()) invalid("nothing defines ", name, " before it is read");
    return found->second;
  }

  void add_input(const Json& fields, Spec& spec) {
    read_spec(fields, spec);
    runtime::Input& input = graph_.inputs.emplace_back();
    input.name = spec.own_name;
    input.value = define(spec.own_name);
    input.dtype = dtype_of(spec.type);
    if (spec.rank >= 0) input.shape = spec.own_shape;
    input.shape_text = spec.shape_text();
  }

  void add_weight(const Json& key) {
    const auto found = file_.tensors.find(key.as(Json::kString, "a tensor's name").text);
    if (found == file_.tensors.end()) throw Malformed(concat("it lacks the tensor ", key.text));
    runtime::Array& array = found->second;
    if (reinterpret_cast<uintptr_t>(array.data) % core::itemsize(array.dtype)) {
      const auto size = static_cast<size_t>(bytes_of(array.dtype, dims_of(array.shape)));
      model_.storage.push_back(copy_bytes({static_cast<char*>(array.data), size}));
      array.data = model_.storage.back().owner.get();
      copied_.insert(array.data);
    }
    const bool mapped = model_.storage[0].mapped && !copied_.count(array.data);
    graph_.weights.push_back({define(key.key), array, mapped});
  }

  void add_node(const Json& fields) {
    runtime::Node node{
        core::find_op(op_of(fields)).value(), fields.field("name", Json::kString).text, {}};
    if (node.name.empty()) node.name = concat("#", graph_.nodes.size());
    node.arguments.resize(node.schema().params.size());
    try {
      connect(node, fields.field("inputs", Json::kObject), false);
      set_attributes(node, fields.field("attributes", Json::kObject));
      connect(node, fields.field("outputs", Json::kObject), true);
      complete(node);
    } catch (const Refusal& error) {
      invalid("node ", node.name, " (", op_of(fields), "): ", error.what());
    }
    graph_.nodes.push_back(std::move(node));
  }

  void connect(runtime::Node& node, const Json& connections, bool as_outputs) {
    const core::Schema& schema = node.schema();
    const auto number = [&](const Json& name) {
      const std::string& text = name.as(Json::kString, "a value's name").text;
      return as_outputs ? define(text) : find(text);
    };
    for (const Json& names : connections.items) {
      size_t index = as_outputs ? schema.input_count : 0;
      const size_t end = as_outputs ? schema.params.size() : schema.input_count;
      while (index < end && schema.params[index].name != names.key) ++index;
      if (index == end || !schema.params[index].shaped()) {
        invalid("there is no ", as_outputs ? "output " : "tensor input ", names.key);
      }
      const bool is_list = schema.params[index].is_list;
      if (is_list != (names.kind == Json::kList) || node.arguments[index].values) {
        invalid(names.key, " takes ", is_list ? "one list of names" : "one name");
      }
      std::vector<int>& values = node.arguments[index].values.emplace();
      if (!is_list) values.push_back(number(names));
      for (const Json& name : names.items) values.push_back(number(name));
    }
  }

  static void set_attributes(runtime::Node& node, const Json& attributes) {
    for (const Json& value : attributes.items) {
      const int index = node.schema().find_input(value.key);
      const Param* param = index < 0 ? nullptr : &node.schema().params[index];
      if (!param || param->kind == Kind::kTensor || (param->shaped() && param->is_list)) {
        invalid("there is no attribute ", value.key, ": ", node.schema().text);
      }
      node.arguments[index].attribute = to_attribute(*param, value);
      if (!node.arguments[index].attribute) invalid(value.key, " is not of type ", param->text);
    }
  }

  void complete(runtime::Node& node) {
    for (size_t i = 0; i < node.arguments.size(); ++i) {
      const Param& param = node.schema().params[i];
      runtime::Argument& argument = node.arguments[i];
      if (param.mut) invalid("it changes ", param.name, " in place, which no node of a graph may");
      if (argument.values || argument.attribute) continue;
      if (param.has_default() || param.optional || param.saved) continue;
      if (i < node.schema().input_count || param.is_list) {
        invalid(param.name, " is missing, expected ", param.text);
      }
      // The kernel writes it, though nothing reads it.
      argument.values = std::vector<int>{graph_.value_count++};
    }
  }

  ModelFile file_;
  Model& model_;
  runtime::Graph graph_;
  std::map<std::string, int> numbers_;
  std::set<void*> copied_;
};

}  // namespace

oarlock_type type_of(DType dtype) {
  if (dtype == DType::kAny) return OARLOCK_ANY_TYPE;
  return core::info(dtype).abi.code << 8 | core::info(dtype).abi.bits;
}

DType dtype_of(oarlock_type type) {
  const DType dtype = core::find_dtype({uint8_t(type >> 8), uint8_t(type), 1});
  return type_of(dtype) == type ? dtype : DType::kAny;
}

std::string Spec::shape_text() const {
  if (rank < 0) return "(...)";
  std::vector<std::string> dims = own_dim_names;
  for (int i = 0; i < rank; ++i) {
    if (dims[i].empty()) dims[i] = shape[i] < 0 ? "?" : concat(shape[i]);
  }
  return concat("(", core::join(dims), rank == 1 ? ",)" : ")");
}

std::string Spec::text() const {
  return concat(own_name, ": ", oarlock_type_name(type), " ", shape_text());
}

std::shared_ptr<const Model> open_model(const Bytes& bytes, const std::string& label, int threads) {
  register_linked_libraries();
  core::num_threads();  // A bad setting is not the model's fault.
  core::refresh_tuning();
  auto model = std::make_shared<Model>();
  try {
    runtime::Graph graph = Lowering(bytes, *model).run();
    model->executor = std::make_unique<runtime::Executor>(core::engine(), std::move(graph),
                                                          threads ? threads : core::kMaxThreads);
  } catch (const Malformed& error) {
    invalid(label, ": it is damaged: ", error.what());
  } catch (const Refusal& error) {
    refuse(error.status, label, ": ", error.what());
  } catch (const core::Error& error) {
    if (error.fault == core::Fault::kMemory) throw;
    invalid(label, ": ", error.what());
  }
  return model;
}

}  // namespace oarlock::capi
