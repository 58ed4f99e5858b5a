#include "core/schema.h"

#include <algorithm>
#include <limits>

#include "core/dtype_lists.h"
#include "core/expr_parser.h"
#include "core/lexer.h"
#include "core/traits.h"

namespace oarlock::core {
namespace {

struct AttributeType {
  std::string_view name;
  Kind kind;
};
constexpr AttributeType kAttributeTypes[] = {
    {"int", Kind::kInt}, {"float", Kind::kFloat}, {"bool", Kind::kBool}, {"str", Kind::kStr}};

// A reference takes its arguments by name, so Python's keywords can't be names.
constexpr std::string_view kReserved =
    " False None True and as assert async await break class continue def del elif else except"
    " finally for from global if import in inf is lambda nonlocal not or pass raise return try"
    " while with yield ";

constexpr std::string_view kModifiers = " mut host strided aligned saved view reuses ";

int intern(std::vector<std::string>& names, std::string_view name) {
  const auto found = std::find(names.begin(), names.end(), name);
  const int index = static_cast<int>(found - names.begin());
  if (found == names.end()) names.emplace_back(name);
  return index;
}

class SchemaParser {
 public:
  SchemaParser(std::string_view text, bool derived) : lexer_(text), derived_(derived) {}

  Schema parse() {
    if (lexer_.peek().type == Token::kName) schema_.name = lexer_.next().text;
    const size_t start = lexer_.peek().offset;
    lexer_.expect("(");
    lexer_.items(")", [&] { add(input()); });
    schema_.input_count = schema_.params.size();
    resolve_inputs();
    lexer_.expect("->");
    if (!lexer_.accept("(")) lexer_.expected("the outputs in parentheses, such as (y: T[n])");
    lexer_.items(")", [&] { add(output()); });
    schema_.allowed.assign(schema_.variables.size(), set_of(DType::kAny));
    schema_.list_offsets.assign(schema_.variables.size(), 0);
    parse_traits(lexer_, schema_);
    if (lexer_.accept("where")) {
      do {
        if (accept_dtype_list(lexer_, schema_)) continue;
        schema_.conditions.push_back(parse_expr(lexer_));
        resolve_condition(schema_.conditions.back(), schema_, lexer_);
      } while (lexer_.accept(",") && lexer_.peek().type != Token::kEnd);
    }
    lexer_.expect_end();
    check_trait_conditions(lexer_, schema_);
    schema_.text = lexer_.since(start);
    return std::move(schema_);
  }

 private:
  void add(Param param) {
    require(schema_.params.size() < kMaxParams, param,
            concat("an op has at most ", kMaxParams, " parameters and outputs"));
    schema_.has_layouts |= param.has_layout();
    schema_.params.push_back(std::move(param));
  }

  Param declaration() {
    Param param;
    param.offset = lexer_.peek().offset;
    param.name = lexer_.expect_name("a name").text;
    require(kReserved.find(concat(" ", param.name, " ")) == kReserved.npos, param,
            concat(param.name, " is a reserved word"));
    require(schema_.find(param.name) < 0, param, concat(param.name, " is declared twice"));
    lexer_.expect(":");
    return param;
  }

  Param input() {
    Param param = declaration();
    const size_t start = lexer_.peek().offset;
    param.mut = lexer_.accept("mut");
    param.host = lexer_.accept("host");
    const Token& layout = lexer_.peek();
    param.strided = strided();
    param.alignment = alignment();
    type(param);
    param.text = lexer_.since(start);
    if (param.has_layout() && (param.kind != Kind::kTensor || param.host)) {
      lexer_.fail_at(
          layout.offset,
          concat(param.host ? "a host tensor cannot" : "only a tensor can", " be ", layout.text));
    }
    require(param.kind == Kind::kTensor || !(param.mut || param.host), param,
            "only a tensor can be mut or host");
    require(!param.bounded, param, "only an output can be bounded");
    require(!param.wide, param, "only an output can be wide");
    if (lexer_.accept("=")) {
      const size_t offset = lexer_.peek().offset;
      param.default_value = default_value(param);
      param.default_text = lexer_.since(offset);
    }
    return param;
  }

  Param output() {
    Param param = declaration();
    const size_t start = lexer_.peek().offset;
    param.saved = lexer_.accept("saved");
    if (lexer_.accept("view")) {
      param.view = aliased_input();
    } else if (lexer_.accept("reuses")) {
      param.reuses = aliased_input();
    }
    const size_t layout = lexer_.peek().offset;
    param.alignment = alignment();
    if (lexer_.at("strided")) {
      lexer_.fail_at(
          lexer_.peek().offset,
          "an output is dense: to write into a strided tensor, take it as 'mut strided'");
    }
    if (param.view >= 0 && (param.alignment || schema_.params[param.view].has_layout())) {
      lexer_.fail_at(param.alignment ? layout : start,
                     "a view has no kernel, so neither it nor its input can be strided or aligned");
    }
    type(param);
    param.text = lexer_.since(start);
    for (Expr& dim : param.dims) resolve_dim(dim, schema_, lexer_);
    check_output(param);
    return param;
  }

  Strided strided() {
    if (!lexer_.accept("strided")) return Strided::kNo;
    if (!lexer_.accept("(")) return Strided::kRows;
    lexer_.expect("all");
    lexer_.expect(")");
    return Strided::kAll;
  }

  int alignment() {
    if (!lexer_.accept("aligned")) return 0;
    if (!lexer_.accept("(")) lexer_.expected("a number of bytes, as in aligned(16)");
    const size_t offset = lexer_.peek().offset;
    const Constant value = lexer_.peek().type == Token::kNumber ? lexer_.literal() : Constant();
    const int64_t* bytes = std::get_if<int64_t>(&value);
    if (!bytes || *bytes < 1 || *bytes > kMaxAlignment || *bytes & (*bytes - 1)) {
      lexer_.fail_at(offset, concat("an alignment is a power of two, from 1 to ", kMaxAlignment));
    }
    lexer_.expect(")");
    return static_cast<int>(*bytes);
  }

  int aliased_input() {
    lexer_.expect("(");
    const Token& name = lexer_.expect_name("an input");
    lexer_.expect(")");
    const int index = schema_.find_input(name.text);
    const Param* input = index < 0 ? nullptr : &schema_.params[index];
    if (!input || input->kind != Kind::kTensor || input->is_list || input->optional || input->mut) {
      lexer_.fail_at(name.offset, concat(name.text, " is not a plain, required tensor input"));
    }
    return index;
  }

  void type(Param& param) {
    param.is_list = lexer_.accept("list");
    if (param.is_list) lexer_.expect("[");
    element_type(param);
    if (param.is_list) {
      require(param.shaped() || param.kind == Kind::kInt || param.kind == Kind::kFloat, param,
              "a list holds tensors, ints or floats");
      lexer_.expect("]");
    }
    param.optional = lexer_.accept("|");
    if (param.optional) lexer_.expect("None");
  }

  void element_type(Param& param) {
    const Token& name = lexer_.expect_name("a type");
    if (kModifiers.find(concat(" ", name.text, " ")) != kModifiers.npos) {
      lexer_.fail_at(name.offset,
                     concat(name.text, " is out of place: before its whole type, an input may have",
                            " mut, then host or strided, then aligned(N); and an output saved,",
                            " view(x) or reuses(x), then aligned(N)"));
    }
    for (const AttributeType& type : kAttributeTypes) {
      if (name.text == type.name && !lexer_.at("[")) {
        param.kind = type.kind;
        return;
      }
    }
    if (name.text == "dtype") {
      param.kind = Kind::kDType;
      lexer_.expect("[");
      param.variable = variable(lexer_.expect_name("a dtype variable"));
      lexer_.expect("]");
      return;
    }
    if (name.text == "shape") {
      param.kind = Kind::kShape;
    } else if (name.text == "wide") {
      param.wide = true;
      lexer_.expect("(");
      param.variable = variable(lexer_.expect_name("a dtype variable"));
      lexer_.expect(")");
    } else if ((param.dtype = find_dtype(name.text)) == DType::kAny) {
      param.variable = variable(name);
    }
    shape(param);
  }

  int variable(const Token& name) {
    if (name.text[0] < 'A' || name.text[0] > 'Z') {
      lexer_.fail_at(
          name.offset,
          concat("unknown type ", name.text, ": an attribute is int, float, bool or str,",
                 " and a tensor's dtype is a capitalised variable or one of ",
                 join(kDTypes, [](const DTypeInfo& dtype) { return dtype.name; })));
    }
    return intern(schema_.variables, name.text);
  }

  void shape(Param& param) {
    if (!lexer_.accept("[")) lexer_.expected("a shape, such as [m, n], [...] or []");
    param.any_shape = lexer_.accept("?");
    if (param.any_shape) return lexer_.expect("]");
    param.bounded = lexer_.accept("<=");
    if (param.bounded && lexer_.at("]")) lexer_.expected("a bound");
    int groups = 0;
    lexer_.items("]", [&] {
      if (lexer_.at("<="))
        lexer_.fail_at(lexer_.peek().offset, "only the first dim can be bounded");
      const Expr& dim = param.dims.emplace_back(parse_dim(lexer_));
      groups += dim.op == Expr::kGroup ? 1 : dim.op == Expr::kBroadcast ? 2 : 0;
      require(!(param.bounded && param.dims.size() == 1 && groups), param, "a bound is one dim");
      require(param.dims.size() <= OARLOCK_MAX_RANK, param,
              concat("a shape has at most ", OARLOCK_MAX_RANK, " dims"));
    });
    param.has_group = groups > 0;
    param.binds = groups <= 1;
  }

  Constant default_value(const Param& param) {
    if (lexer_.accept("None")) {
      require(param.optional, param, "a default of None needs '| None' after the type");
      return {};
    }
    require(!param.shaped(), param, "a tensor's only default is None");
    if (!param.is_list) return scalar(param.kind);
    return param.kind == Kind::kInt ? Constant(list<int64_t>(param.kind))
                                    : list<double>(param.kind);
  }

  template <class T>
  std::vector<T> list(Kind kind) {
    const bool round = lexer_.accept("(");
    if (!round) lexer_.expect("[");
    std::vector<T> items;
    lexer_.items(round ? ")" : "]", [&] { items.push_back(std::get<T>(scalar(kind))); });
    return items;
  }

  Constant scalar(Kind kind) {
    const Token& token = lexer_.peek();
    switch (kind) {
      case Kind::kBool:
        if (lexer_.accept("True") || lexer_.accept("true")) return int64_t{1};
        if (lexer_.accept("False") || lexer_.accept("false")) return int64_t{0};
        lexer_.expected("True or False");
      case Kind::kStr:
        if (token.type != Token::kString) lexer_.expected("a string");
        return lexer_.literal();
      case Kind::kDType:
        if (find_dtype(token.text) == DType::kAny) lexer_.expected("a dtype, such as f32");
        return find_dtype(lexer_.next().text);
      default:
        return number(kind);
    }
  }

  Constant number(Kind kind) {
    const size_t start = lexer_.peek().offset;
    const bool negated = lexer_.accept("-");
    if (kind == Kind::kFloat && lexer_.accept("inf")) {
      return (negated ? -1 : 1) * std::numeric_limits<double>::infinity();
    }
    if (lexer_.peek().type != Token::kNumber) lexer_.expected("a number");
    const Constant value = lexer_.literal(negated);
    const int64_t* whole = std::get_if<int64_t>(&value);
    if (kind == Kind::kInt && !whole) lexer_.fail_at(start, "an int's default is a whole number");
    return kind == Kind::kFloat && whole ? Constant(static_cast<double>(*whole)) : value;
  }

  void resolve_inputs() {
    for (const Param& param : schema_.params) {
      if (!param.binds) continue;
      for (const Expr& dim : param.dims) {
        const int other = schema_.find_input(dim.name);
        const bool attribute = other >= 0 && !schema_.params[other].shaped();
        if (dim.op == Expr::kGroup) intern(schema_.groups, dim.name);
        if (dim.op == Expr::kDim && !attribute) intern(schema_.dims, dim.name);
      }
    }
    for (Param& param : schema_.params) {
      for (Expr& dim : param.dims) {
        resolve_dim(dim, schema_, lexer_);
        param.has_arithmetic |= !param.binds || (dim.op != Expr::kDim && dim.op != Expr::kGroup);
      }
    }
  }

  template <class Test>
  bool any_required_input(Test test) const {
    return std::any_of(schema_.params.begin(), schema_.params.begin() + schema_.input_count,
                       [&](const Param& input) { return !input.optional && test(input); });
  }

  // Whatever a call leaves out, each output must still have a dtype and a shape.
  void check_output(const Param& param) const {
    require(param.kind == Kind::kTensor, param, "an output is a tensor, or a list of them");
    if (derived_) return;
    require(!param.optional, param, "only a gradient's output can be optional");
    require(!param.is_list || param.any_shape, param,
            "a list output is list[T[?]]: its length and shapes come from OL_SHAPE");
    const int aliased = std::max(param.view, param.reuses);
    require(aliased < 0 || !(param.is_list || param.bounded || param.saved), param,
            "a view or reuses output cannot be a list, bounded or saved");
    require(aliased < 0 || !param.wide, param, "a view or reuses output cannot be wide");
    if (param.view >= 0) {
      const Param& input = schema_.params[param.view];
      require(input.variable == param.variable && input.dtype == param.dtype, param,
              concat("a view has the dtype of ", input.name));
    }
    if (param.variable >= 0) {
      require(any_required_input([&](const Param& in) { return in.variable == param.variable; }),
              param, concat("no required input has the dtype ", schema_.variables[param.variable]));
    }
    for (const Expr& dim : param.dims) {
      dim.walk([&](const Expr& node) {
        if (!always_known(node)) {
          lexer_.fail_at(node.offset, concat(node.name, " has no value when an optional parameter",
                                             " is None, so an output's shape cannot use it"));
        }
      });
    }
  }

  bool always_known(const Expr& node) const {
    if (node.op == Expr::kDim || node.op == Expr::kGroup) {
      return any_required_input([&](const Param& input) { return input.binds_name(node); });
    }
    return !node.reads_input() || node.op == Expr::kIsNone || !schema_.params[node.index].optional;
  }

  void require(bool holds, const Param& param, const std::string& message) const {
    if (!holds) lexer_.fail_at(param.offset, message);
  }

  Lexer lexer_;
  bool derived_;
  Schema schema_;
};

}  // namespace

bool Param::binds_name(const Expr& node) const {
  return binds && std::any_of(dims.begin() + bounded, dims.end(), [&](const Expr& dim) {
           return dim.op == node.op && dim.name == node.name;
         });
}

int Schema::find(std::string_view param) const {
  for (size_t i = 0; i < params.size(); ++i) {
    if (params[i].name == param) return static_cast<int>(i);
  }
  return -1;
}

int Schema::find_input(std::string_view param) const {
  const int index = find(param);
  return index < static_cast<int>(input_count) ? index : -1;
}

Schema parse_schema(std::string_view text, bool derived) {
  return SchemaParser(text, derived).parse();
}

}  // namespace oarlock::core
