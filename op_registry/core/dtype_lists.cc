#include "core/dtype_lists.h"

#include <algorithm>

namespace oarlock::core {
namespace {

bool names_value(const Schema& schema, std::string_view name) {
  const int input = schema.find_input(name);
  return (input >= 0 && !schema.params[input].shaped()) ||
         std::count(schema.dims.begin(), schema.dims.end(), name);
}

std::vector<std::string_view> dtype_names(DTypeSet set) {
  std::vector<std::string_view> names;
  for (DType dtype : members(set)) names.push_back(info(dtype).name);
  return names;
}

DTypeSet parse_dtypes(Lexer& lexer) {
  const bool square = lexer.accept("[");
  if (!square) lexer.expect("(");
  DTypeSet set = 0;
  lexer.items(square ? "]" : ")", [&] {
    const Token& item = lexer.peek();
    const DType dtype = find_dtype(item.text);
    if (dtype == DType::kAny) {
      lexer.expected(concat("a dtype (", join(dtype_names(set_of(DType::kAny))), ")"));
    }
    if (set & set_of(dtype)) lexer.fail_at(item.offset, concat(item.text, " is listed twice"));
    set |= set_of(dtype);
    lexer.next();
  });
  return set;
}

}  // namespace

bool accept_dtype_list(Lexer& lexer, Schema& schema) {
  const Token& name = lexer.peek();
  if (name.type != Token::kName || !lexer.at("in", 1)) return false;
  const auto found = std::find(schema.variables.begin(), schema.variables.end(), name.text);
  const bool is_variable = found != schema.variables.end();
  const std::string_view first = lexer.peek(3).text;
  const bool lists_dtypes = find_dtype(first) != DType::kAny && !names_value(schema, first);
  if (!lists_dtypes && (!is_variable || names_value(schema, name.text))) return false;

  const auto require = [&](bool holds, const auto&... problem) {
    if (!holds) lexer.fail_at(name.offset, concat(problem...));
  };
  require(is_variable, name.text, " is not a dtype variable of this schema",
          schema.variables.empty() ? "" : ", which has ", join(schema.variables));
  const size_t variable = found - schema.variables.begin();
  require(!schema.is_listed(variable), "the dtypes of ", name.text, " are listed twice");
  lexer.next();
  lexer.expect("in");
  const DTypeSet set = parse_dtypes(lexer);
  require(set, name.text, " needs at least one dtype");
  if (!lexer.at(",") && lexer.peek().type != Token::kEnd) {
    lexer.expected("',' or the end after a list of dtypes");
  }
  schema.allowed[variable] = set;
  schema.list_offsets[variable] = name.offset;

  size_t combinations = 1;
  for (size_t i = 0; i < schema.variables.size(); ++i) {
    if (schema.is_listed(i)) combinations *= members(schema.allowed[i]).size();
  }
  require(combinations <= kMaxDTypeCombinations, "the lists of dtypes allow at most ",
          kMaxDTypeCombinations, " combinations");
  for (const Param& param : schema.params) {
    const DType* fallback = std::get_if<DType>(&param.default_value);
    if (!fallback || param.variable != static_cast<int>(variable)) continue;
    require(set & set_of(*fallback), "this list lacks ", info(*fallback).name, ", the default of ",
            param.name);
  }
  return true;
}

std::string dtype_list_text(const Schema& schema, size_t variable) {
  return concat(schema.variables[variable], " in (", join(dtype_names(schema.allowed[variable])),
                ")");
}

}  // namespace oarlock::core
