#include "binding/describe.h"

#include <pybind11/stl.h>

namespace oarlock::binding {
namespace {

using namespace pybind11::literals;

// In the order of Expr::Op, Kind and Role.
constexpr const char* kOps[] = {
    "const", "dim", "group", "attribute", "index", "len", "rank", "is_none", "broadcast", "item",
    "+",     "-",   "*",     "//",        "%",     "neg", "min",  "max",     "<",         "<=",
    ">",     ">=",  "==",    "!=",        "in",    "and", "or",   "not"};
static_assert(std::size(kOps) == Expr::kNot + 1);
constexpr const char* kKinds[] = {"tensor", "shape", "int", "float", "bool", "str", "dtype"};
constexpr const char* kRoles[] = {"",      "input", "output",    "grad_output",
                                  "shape", "dtype", "grad_input"};

template <class Items, class Convert>
py::tuple tuple_of(const Items& items, Convert convert) {
  py::list list;
  for (const auto& item : items) list.append(convert(item));
  return list;
}

py::object name_of(DType dtype) {
  return dtype == DType::kAny ? py::object(py::none()) : py::str(info(dtype).name);
}

py::object describe_constant(const Constant& constant) {
  return std::visit(
      [](const auto& value) -> py::object {
        if constexpr (std::is_same_v<decltype(value), const DType&>) {
          return helper("dtypes", "to_numpy")(name_of(value));
        } else {
          return py::cast(value);
        }
      },
      constant);
}

py::object describe_expr(const Expr& expr) {
  const py::object value =
      expr.name.empty() ? describe_constant(expr.constant) : py::str(expr.name);
  return helper("schema", "Expr")(kOps[expr.op], value, tuple_of(expr.args, describe_expr),
                                  expr.text);
}

py::object describe_param(const Param& param, const Schema& schema) {
  const auto only_if = [](bool present, auto make) {
    return present ? py::object(make()) : py::none();
  };
  const auto input = [&](int index) {
    return only_if(index >= 0, [&] { return py::str(schema.params[index].name); });
  };
  py::object fallback = describe_constant(param.default_value);
  if (param.kind == Kind::kBool && !fallback.is_none()) fallback = py::bool_(fallback);
  return helper("schema", "Param")(
      "name"_a = param.name, "text"_a = param.text, "kind"_a = kKinds[static_cast<int>(param.kind)],
      "is_list"_a = param.is_list, "optional"_a = param.optional,
      "has_default"_a = param.has_default(), "default"_a = fallback,
      "dtype"_a = name_of(param.dtype),
      "variable"_a =
          only_if(param.variable >= 0, [&] { return py::str(schema.variables[param.variable]); }),
      "dims"_a = only_if(param.shaped() && !param.any_shape,
                         [&] { return tuple_of(param.dims, describe_expr); }),
      "wide"_a = param.wide, "mut"_a = param.mut, "host"_a = param.host, "saved"_a = param.saved,
      "strided"_a =
          only_if(param.strided != Strided::kNo,
                  [&] { return py::str(param.strided == Strided::kAll ? "all" : "rows"); }),
      "alignment"_a = param.alignment, "bounded"_a = param.bounded, "view"_a = input(param.view),
      "reuses"_a = input(param.reuses),
      "source"_a = only_if(param.role != Role::kNone, [&] {
        return py::make_tuple(kRoles[static_cast<int>(param.role)], param.source);
      }));
}

py::object describe_trait(const Trait& trait) {
  return helper("schema", "Trait")(trait.name, py::tuple(py::cast(trait.args)),
                                   trait.condition ? describe_expr(*trait.condition) : py::none());
}

// Adds a dict for each way to go on from `bound`, which has the kernel's first variables. Where it
// takes any dtype and all are allowed, one None stands for them.
void add_bindings(const Schema& schema, const Variant& variant, const Function* kernel,
                  const py::dict& bound, py::list& all) {
  const size_t i = bound.size();
  if (i == schema.variables.size()) return all.append(bound);
  const DTypeSet set =
      set_of(kernel ? kernel->dtypes[i] : DType::kAny) & schema.allowed[i] & variant.known;
  const bool is_open = set == set_of(DType::kAny) && !schema.is_listed(i);
  for (DType dtype : is_open ? std::vector{DType::kAny} : members(set)) {
    py::dict next = bound.attr("copy")();
    next[py::str(schema.variables[i])] = name_of(dtype);
    add_bindings(schema, variant, kernel, next, all);
  }
}

}  // namespace

py::object describe(const Schema& schema) {
  const py::tuple params =
      tuple_of(schema.params, [&](const Param& param) { return describe_param(param, schema); });
  const auto inputs = static_cast<py::ssize_t>(schema.input_count);
  py::dict listed;
  for (size_t i = 0; i < schema.variables.size(); ++i) {
    if (!schema.is_listed(i)) continue;
    listed[py::str(schema.variables[i])] = tuple_of(members(schema.allowed[i]), name_of);
  }
  return helper("schema", "Schema")(
      schema.text, params[py::slice(0, inputs, 1)], params[py::slice(inputs, params.size(), 1)],
      tuple_of(schema.conditions, describe_expr), py::tuple(py::cast(schema.variables)),
      tuple_of(schema.traits, describe_trait), listed);
}

py::object describe(const Variant& variant, const Schema& schema) {
  py::dict knobs;
  for (size_t i = 0; i < variant.knob_names.size(); ++i) {
    knobs[variant.knob_names[i]] = py::tuple(py::cast(variant.knob_values[i]));
  }
  py::list dtypes;
  for (const Function& kernel : variant.kernels) add_bindings(schema, variant, &kernel, {}, dtypes);
  if (variant.kernels.empty()) add_bindings(schema, variant, nullptr, {}, dtypes);
  return helper("schema", "Variant")(
      variant.name, variant.target,
      variant.condition ? describe_expr(*variant.condition) : py::none(), knobs, py::tuple(dtypes));
}

}  // namespace oarlock::binding
