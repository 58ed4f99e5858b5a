#include "core/signature.h"

#include "core/error.h"

namespace oarlock::core {
namespace {

// In the order of the ABI's OARLOCK_PARAM_ kinds.
constexpr std::string_view kSpellings[] = {"",          "ol::In",       "ol::Out",  "ol::InOut",
                                           "ol::Shape", "ol::OutShape", "int64_t",  "double",
                                           "bool",      "ol::Str",      "ol::DType"};

bool has_elements(int kind) { return kind >= OARLOCK_PARAM_IN && kind <= OARLOCK_PARAM_INOUT; }

std::string spell(int kind, int flags, std::string_view element) {
  std::string text(kSpellings[kind]);
  if (has_elements(kind)) text = concat(text, "<", element, ">");
  if (flags & OARLOCK_PARAM_IS_LIST) {
    text = kind == OARLOCK_PARAM_OUT_SHAPE ? "ol::OutShapes" : concat("ol::List<", text, ">");
  }
  return flags & OARLOCK_PARAM_IS_OPTIONAL ? concat("ol::Optional<", text, ">") : text;
}

std::string_view element_name(DType dtype) {
  return dtype == DType::kAny ? "ol::Any" : info(dtype).cpp_name;
}

bool is_supported(const oarlock_param& given) {
  if (given.kind == OARLOCK_PARAM_UNKNOWN || given.kind >= std::size(kSpellings)) return false;
  if (!has_elements(given.kind)) return true;
  return given.dtype.lanes == 1 && (!given.dtype.bits || find_dtype(given.dtype) != DType::kAny);
}

int expected_kind(const Param& param, bool is_output, Purpose purpose) {
  switch (param.kind) {
    case Kind::kTensor:
      if (purpose == Purpose::kKernel) {
        return is_output ? OARLOCK_PARAM_OUT : param.mut ? OARLOCK_PARAM_INOUT : OARLOCK_PARAM_IN;
      }
      if (is_output) return OARLOCK_PARAM_OUT_SHAPE;
      return param.host ? OARLOCK_PARAM_IN : OARLOCK_PARAM_SHAPE;
    case Kind::kShape:
      return OARLOCK_PARAM_SHAPE;
    case Kind::kInt:
      return OARLOCK_PARAM_INT;
    case Kind::kFloat:
      return OARLOCK_PARAM_FLOAT;
    case Kind::kBool:
      return OARLOCK_PARAM_BOOL;
    case Kind::kStr:
      return OARLOCK_PARAM_STR;
    default:
      return OARLOCK_PARAM_DTYPE;
  }
}

}  // namespace

Function match_function(const oarlock_function& function, const Schema& schema,
                        const std::vector<int>& passed, Purpose purpose) {
  Function result{function.invoke, passed, {schema.variables.size(), DType::kAny}, nullptr};
  std::vector<const Param*> deduced_from(schema.variables.size());
  const std::string names = join(passed, [&](int index) { return schema.params[index].name; });

  for (size_t i = 0; i < passed.size(); ++i) {
    const Param& param = schema.params[passed[i]];
    if (i >= function.param_count) {
      fail(Fault::kSchema, "the function has no parameter for ", param.name, ": it takes ",
           function.param_count, ", expected ", passed.size(), " (", names, ")");
    }
    const oarlock_param& given = *function.params[i];
    const bool is_output = passed[i] >= static_cast<int>(schema.input_count);
    int kind = expected_kind(param, is_output, purpose);
    if (purpose == Purpose::kKernel && kind == OARLOCK_PARAM_IN &&
        given.kind == OARLOCK_PARAM_SHAPE) {
      kind = OARLOCK_PARAM_SHAPE;
      result.unread |= uint64_t{1} << passed[i];
    }
    const int flags = (param.is_list ? OARLOCK_PARAM_IS_LIST : 0) |
                      (param.optional && !param.shaped() ? OARLOCK_PARAM_IS_OPTIONAL : 0);
    const DType element = find_dtype(given.dtype);
    const Param* earlier = param.variable >= 0 ? deduced_from[param.variable] : nullptr;
    // One shape function serves every dtype, so it reads a variable's elements as ol::Any.
    const bool open = param.variable >= 0 && !earlier && purpose == Purpose::kKernel;
    const DType wanted = earlier ? param.dtype_given(result.dtypes.data()) : param.dtype;

    if (!is_supported(given) || given.kind != kind || given.flags != flags ||
        (has_elements(kind) && !open && element != wanted)) {
      const std::string_view name = open ? schema.variables[param.variable] : element_name(wanted);
      fail(Fault::kSchema, "the function's parameter ", i + 1, " is ",
           is_supported(given) ? spell(given.kind, given.flags, element_name(element))
                               : "of a type that cannot be passed",
           ", expected ", spell(kind, flags, name), " for ", param.name, ": ", param.text,
           earlier && has_elements(kind)
               ? concat(" with ", schema.variables[param.variable], " from ", earlier->name)
               : "",
           "\n  its parameters are, in order: ", names);
    }
    if (has_elements(kind) && open) {
      result.dtypes[param.variable] = element;
      deduced_from[param.variable] = &param;
    }
  }
  if (function.param_count > passed.size()) {
    fail(Fault::kSchema, "the function takes ", function.param_count, " parameters, expected ",
         passed.size(), " (", names, ")");
  }
  return result;
}

}  // namespace oarlock::core
