#include "core/expr_parser.h"

#include <algorithm>
#include <initializer_list>
#include <limits>

namespace oarlock::core {
namespace {

struct Operator {
  std::string_view text;
  Expr::Op op;
};
using Operators = std::initializer_list<Operator>;

const Operators kComparisons = {{"<", Expr::kLt},  {"<=", Expr::kLe}, {">", Expr::kGt},
                                {">=", Expr::kGe}, {"==", Expr::kEq}, {"!=", Expr::kNe}};
const Operators kFunctions = {
    {"min", Expr::kMin}, {"max", Expr::kMax}, {"len", Expr::kLen}, {"rank", Expr::kRank}};

template <class... Args>
std::vector<Expr> list_of(Args... args) {
  std::vector<Expr> list;
  (list.push_back(std::move(args)), ...);
  return list;
}

class ExprParser {
 public:
  explicit ExprParser(Lexer& lexer) : lexer_(lexer) {}

  // As after `where`, a comma means `and`.
  Expr conditions() { return chain({{",", Expr::kAnd}}, &ExprParser::disjunction); }

  Expr disjunction() { return chain({{"or", Expr::kOr}}, &ExprParser::conjunction); }

  Expr dim() {
    const size_t start = lexer_.peek().offset;
    if (lexer_.peek().type == Token::kGroup) return group();
    if (!lexer_.at("broadcast") || !lexer_.at("(", 1)) return sum();
    lexer_.next(), lexer_.next();
    std::vector<Expr> groups;
    lexer_.items(")", [&] { groups.push_back(group()); });
    return variadic(Expr::kBroadcast, start, std::move(groups));
  }

 private:
  using Rule = Expr (ExprParser::*)();

  Expr conjunction() { return chain({{"and", Expr::kAnd}}, &ExprParser::negation); }

  Expr negation() {
    const size_t start = lexer_.peek().offset;
    if (!lexer_.accept("not")) return comparison();
    return node(Expr::kNot, start, list_of(nested(&ExprParser::negation)));
  }

  Expr comparison() {
    const size_t start = lexer_.peek().offset;
    Expr left = sum();
    if (lexer_.at("is")) return none_test(left);
    if (lexer_.at("in") || lexer_.at("not")) return membership(std::move(left));
    // a < b < c means a < b and b < c.
    std::optional<Expr> all;
    while (const Operator* found = accept(kComparisons)) {
      Expr right = sum();
      const size_t offset = left.offset;
      Expr test = node(found->op, offset, list_of(std::move(left), right));
      all = all ? node(Expr::kAnd, start, list_of(std::move(*all), std::move(test))) : test;
      left = std::move(right);
    }
    return all ? std::move(*all) : std::move(left);
  }

  Expr none_test(const Expr& name) {
    if (name.op != Expr::kDim) lexer_.fail_at(name.offset, "'is None' tests a parameter");
    lexer_.expect("is");
    const bool negated = lexer_.accept("not");
    lexer_.expect("None");
    return negate_if(negated, named(Expr::kIsNone, name.offset, name.name));
  }

  Expr membership(Expr value) {
    const size_t start = value.offset;
    const bool negated = lexer_.accept("not");
    lexer_.expect("in");
    const bool square = lexer_.accept("[");
    if (!square) lexer_.expect("(");
    std::vector<Expr> args = list_of(std::move(value));
    lexer_.items(square ? "]" : ")", [&] { args.push_back(nested(&ExprParser::sum)); });
    if (args.size() < 2) lexer_.fail_at(start, "'in' needs at least one option");
    return negate_if(negated, node(Expr::kIn, start, std::move(args)));
  }

  Expr sum() { return chain({{"+", Expr::kAdd}, {"-", Expr::kSub}}, &ExprParser::product); }

  Expr product() {
    return chain({{"*", Expr::kMul}, {"//", Expr::kDiv}, {"%", Expr::kMod}}, &ExprParser::unary);
  }

  Expr unary() {
    const size_t start = lexer_.peek().offset;
    if (!lexer_.accept("-")) return atom();
    if (lexer_.peek().type == Token::kNumber) return constant(start, lexer_.literal(true));
    return node(Expr::kNeg, start, list_of(nested(&ExprParser::unary)));
  }

  Expr atom() {
    const Token& token = lexer_.peek();
    const size_t start = token.offset;
    if (token.type == Token::kNumber || token.type == Token::kString) {
      return constant(start, lexer_.literal());
    }
    if (lexer_.accept("True")) return constant(start, int64_t{1});
    if (lexer_.accept("False")) return constant(start, int64_t{0});
    if (lexer_.accept("inf")) return constant(start, std::numeric_limits<double>::infinity());
    if (lexer_.accept("(")) {
      Expr inner = nested(&ExprParser::disjunction);
      lexer_.expect(")");
      inner.offset = start;
      inner.text = lexer_.since(start);
      return inner;
    }
    if (token.type == Token::kName && lexer_.at("(", 1)) return call();
    lexer_.expect_name("a name or a number");
    if (!lexer_.accept("[")) return named(Expr::kDim, start, token.text);
    Expr index = nested(&ExprParser::sum);
    lexer_.expect("]");
    return named(Expr::kIndex, start, token.text, list_of(std::move(index)));
  }

  Expr call() {
    const size_t start = lexer_.peek().offset;
    const Operator* function = accept(kFunctions);
    if (!function) lexer_.expected("min, max, len or rank");
    lexer_.expect("(");
    if (function->op == Expr::kLen || function->op == Expr::kRank) {
      const std::string_view name = lexer_.expect_name("a parameter").text;
      lexer_.expect(")");
      return named(function->op, start, name);
    }
    std::vector<Expr> args;
    lexer_.items(")", [&] { args.push_back(nested(&ExprParser::sum)); });
    return variadic(function->op, start, std::move(args));
  }

  Expr group() {
    if (lexer_.peek().type != Token::kGroup) lexer_.expected("a group, such as '...a'");
    const Token& token = lexer_.next();
    return named(Expr::kGroup, token.offset, token.text);
  }

  // Operands joined from the left.
  Expr chain(Operators operators, Rule operand) {
    const size_t start = lexer_.peek().offset;
    Expr left = (this->*operand)();
    while (const Operator* found = accept(operators)) {
      Expr right = (this->*operand)();
      left = node(found->op, start, list_of(std::move(left), std::move(right)));
    }
    return left;
  }

  const Operator* accept(Operators operators) {
    for (const Operator& candidate : operators) {
      if (lexer_.accept(candidate.text)) return &candidate;
    }
    return nullptr;
  }

  Expr nested(Rule rule) {
    limit(++nesting_, lexer_.peek().offset);
    Expr expr = (this->*rule)();
    --nesting_;
    return expr;
  }

  void limit(int depth, size_t offset) const {
    if (depth > kMaxNesting) {
      lexer_.fail_at(offset, concat("an expression nests at most ", kMaxNesting, " deep"));
    }
  }

  Expr node(Expr::Op op, size_t start, std::vector<Expr> args) const {
    Expr expr;
    expr.op = op;
    expr.offset = start;
    expr.text = lexer_.since(start);
    for (const Expr& arg : args) expr.depth = std::max(expr.depth, arg.depth + 1);
    limit(expr.depth, start);
    expr.args = std::move(args);
    return expr;
  }

  Expr variadic(Expr::Op op, size_t start, std::vector<Expr> args) const {
    if (args.size() < 2) lexer_.fail_at(start, "this takes two or more arguments");
    return node(op, start, std::move(args));
  }

  Expr named(Expr::Op op, size_t start, std::string_view name, std::vector<Expr> args = {}) const {
    Expr expr = node(op, start, std::move(args));
    expr.name = name;
    return expr;
  }

  Expr constant(size_t start, Constant value) const {
    Expr expr = node(Expr::kConst, start, {});
    expr.constant = std::move(value);
    return expr;
  }

  Expr negate_if(bool negated, Expr test) const {
    const size_t start = test.offset;
    return negated ? node(Expr::kNot, start, list_of(std::move(test))) : test;
  }

  Lexer& lexer_;
  int nesting_ = 0;
};

}  // namespace

Expr parse_expr(Lexer& lexer) { return ExprParser(lexer).disjunction(); }
Expr parse_dim(Lexer& lexer) { return ExprParser(lexer).dim(); }

Expr parse_condition(const Schema& schema, std::string_view text) {
  Lexer lexer(text);
  Expr condition = ExprParser(lexer).conditions();
  lexer.expect_end();
  resolve_condition(condition, schema, lexer);
  return condition;
}

}  // namespace oarlock::core
