// Resolves an expression's names and checks its types, so that evaluating it can trust both.
#include <algorithm>

#include "core/expr_parser.h"

namespace oarlock::core {
namespace {

class Resolver {
 public:
  Resolver(const Schema& schema, const Lexer& lexer) : schema_(schema), lexer_(lexer) {}

  // The type of the expression: kInt, kFloat, kBool or kStr.
  Kind resolve(Expr& expr) const {
    switch (expr.op) {
      case Expr::kConst:
        if (std::holds_alternative<std::string>(expr.constant)) return Kind::kStr;
        return std::holds_alternative<double>(expr.constant) ? Kind::kFloat : Kind::kInt;
      case Expr::kDim:
      case Expr::kAttribute:
        return bare_name(expr);
      case Expr::kGroup:
        return bound_name(expr, schema_.groups);
      case Expr::kIndex: {
        if (names_group(expr)) return item(expr);
        const Param& list = input(expr);
        require(list.is_list && !list.shaped(), expr, "only a list of numbers can be indexed");
        integer(expr.args[0]);
        return list.kind;
      }
      case Expr::kLen:
        require(input(expr).is_list, expr, "len() takes a list");
        return Kind::kInt;
      case Expr::kRank:
        require(input(expr).shaped() && !input(expr).is_list, expr, "rank() takes a tensor");
        return Kind::kInt;
      case Expr::kIsNone:
        require(input(expr).optional, expr, concat(expr.name, " is never None"));
        return Kind::kBool;
      case Expr::kBroadcast:
      case Expr::kDiv:
      case Expr::kMod:
        for (Expr& arg : expr.args) integer(arg);
        return Kind::kInt;
      case Expr::kEq:
      case Expr::kNe:
      case Expr::kIn:
        return equality(expr);
      case Expr::kAnd:
      case Expr::kOr:
      case Expr::kNot:
        for (Expr& arg : expr.args) truth(arg);
        return Kind::kBool;
      default: {
        const Kind kind = numbers(expr);
        return expr.op >= Expr::kLt ? Kind::kBool : kind;
      }
    }
  }

  void integer(Expr& expr) const {
    const Kind kind = resolve(expr);
    require(kind == Kind::kInt || kind == Kind::kBool, expr, concat(expr.text, " is not an int"));
  }

  void truth(Expr& expr) const {
    require(resolve(expr) == Kind::kBool, expr, concat(expr.text, " is not a condition"));
  }

 private:
  // Tensors and dims don't share names, so `v: T[n, v]` is fine. An attribute hides a dim.
  Kind bare_name(Expr& expr) const {
    const int index = schema_.find_input(expr.name);
    if (index < 0 || schema_.params[index].shaped()) return bound_name(expr, schema_.dims);
    const Param& param = input(expr);
    require(!param.is_list, expr, concat(expr.name, " is a list: index it, or take its len()"));
    require(param.kind != Kind::kDType, expr, concat(expr.name, " is a dtype, not a value"));
    expr.op = Expr::kAttribute;
    return param.kind;
  }

  // As with a dim, an attribute hides a group.
  bool names_group(const Expr& expr) const {
    const int index = schema_.find_input(expr.name);
    return (index < 0 || schema_.params[index].shaped()) &&
           std::count(schema_.groups.begin(), schema_.groups.end(), "..." + expr.name);
  }

  // `k[0]` is a dim of the group `...k`.
  Kind item(Expr& expr) const {
    integer(expr.args[0]);
    Expr group;
    group.op = Expr::kGroup;
    group.name = group.text = "..." + expr.name;
    expr.op = Expr::kItem;
    expr.args.insert(expr.args.begin(), std::move(group));
    return resolve(expr.args[0]);
  }

  Kind bound_name(Expr& expr, const std::vector<std::string>& names) const {
    const auto found = std::find(names.begin(), names.end(), expr.name);
    const std::vector<std::string>& variables = schema_.variables;
    require(found != names.end() || !std::count(variables.begin(), variables.end(), expr.name),
            expr,
            concat(expr.name, " is a dtype variable, not a value: list its dtypes in a clause of",
                   " their own, as in: where ", expr.name, " in (f32, f16)"));
    require(found != names.end(), expr,
            concat("nothing gives ", expr.name, " a value: it must stand bare in an input's shape",
                   expr.op == Expr::kDim ? ", or be an attribute" : ", as its only group"));
    expr.index = static_cast<int>(found - names.begin());
    return Kind::kInt;
  }

  const Param& input(Expr& expr) const {
    expr.index = schema_.find_input(expr.name);
    require(expr.index >= 0, expr, concat("there is no parameter ", expr.name));
    return schema_.params[expr.index];
  }

  Kind numbers(Expr& expr) const {
    Kind result = Kind::kInt;
    for (Expr& arg : expr.args) {
      const Kind kind = resolve(arg);
      require(kind != Kind::kStr, arg, concat(arg.text, " is not a number"));
      if (kind == Kind::kFloat) result = kind;
    }
    return result;
  }

  Kind equality(Expr& expr) const {
    size_t strings = 0;
    for (Expr& arg : expr.args) strings += resolve(arg) == Kind::kStr;
    require(strings == 0 || strings == expr.args.size(), expr, "this compares a str with a number");
    return Kind::kBool;
  }

  void require(bool holds, const Expr& expr, const std::string& message) const {
    if (!holds) lexer_.fail_at(expr.offset, message);
  }

  const Schema& schema_;
  const Lexer& lexer_;
};

}  // namespace

void resolve_dim(Expr& dim, const Schema& schema, const Lexer& lexer) {
  Resolver(schema, lexer).integer(dim);
}

void resolve_condition(Expr& condition, const Schema& schema, const Lexer& lexer) {
  Resolver(schema, lexer).truth(condition);
}

}  // namespace oarlock::core
