#include "core/evaluate.h"

#include <charconv>
#include <functional>

namespace oarlock::core {
namespace {

struct Value {
  enum Type { kAbsent, kInt, kFloat, kStr } type = kAbsent;
  int64_t integer = 0;
  double real = 0;  // an int has it too
  std::string_view text;

  Value() = default;
  Value(int64_t value) : type(kInt), integer(value), real(static_cast<double>(value)) {}
  Value(bool value) : Value(int64_t{value}) {}
  Value(double value) : type(kFloat), real(value) {}
  Value(std::string_view value) : type(kStr), text(value) {}
};

template <class Compare>
bool compare(const Value& a, const Value& b, Compare holds) {
  if (a.type == Value::kStr) return holds(a.text, b.text);
  return a.type == Value::kInt && b.type == Value::kInt ? holds(a.integer, b.integer)
                                                        : holds(a.real, b.real);
}

std::string_view text_of(const Call& call, int param) {
  const Span<const char> bytes = call.list<char>(param);
  return {bytes.items, bytes.size()};
}

class Evaluator {
 public:
  explicit Evaluator(const Call& call) : call_(call) {}

  Value operator()(const Expr& expr) const {
    switch (expr.op) {
      case Expr::kConst:
        if (auto* text = std::get_if<std::string>(&expr.constant)) return std::string_view(*text);
        if (auto* real = std::get_if<double>(&expr.constant)) return *real;
        return std::get<int64_t>(expr.constant);
      case Expr::kDim:
        return call_.dims[expr.index].source < 0 ? Value() : call_.dims[expr.index].dims[0];
      case Expr::kItem:
        return item(expr);
      case Expr::kIsNone:
        return call_.slots[expr.index] == nullptr;
      case Expr::kAnd:
        return logic(expr, /*decisive=*/0);
      case Expr::kOr:
        return logic(expr, /*decisive=*/1);
      case Expr::kIn:
        return membership(expr);
      default:
        if (expr.reads_input()) return call_.slots[expr.index] ? input(expr) : Value();
        return fold(expr);
    }
  }

 private:
  Value input(const Expr& expr) const {
    const Kind kind = call_.schema.params[expr.index].kind;
    switch (expr.op) {
      case Expr::kLen:
        return call_.value<oarlock_list>(expr.index).count;
      case Expr::kRank:
        return int64_t{call_.value<Tensor>(expr.index).rank};
      case Expr::kIndex: {
        const Value index = (*this)(expr.args[0]);
        if (index.type == Value::kAbsent) return index;
        const int64_t at = place(expr, index, call_.value<oarlock_list>(expr.index).count);
        if (kind == Kind::kFloat) return call_.list<double>(expr.index)[at];
        return call_.list<int64_t>(expr.index)[at];
      }
      default:
        if (kind == Kind::kStr) return text_of(call_, expr.index);
        if (kind == Kind::kFloat) return call_.value<double>(expr.index);
        return call_.value<int64_t>(expr.index);
    }
  }

  Value item(const Expr& expr) const {
    const Binding& group = call_.groups[expr.args[0].index];
    const Value index = (*this)(expr.args[1]);
    if (group.source < 0 || index.type == Value::kAbsent) return {};
    return group.dims[place(expr, index, group.dims.count)];
  }

  int64_t place(const Expr& expr, const Value& index, int64_t count) const {
    if (index.integer < -count || index.integer >= count) refuse(expr, "is out of range");
    return index.integer + (index.integer < 0 ? count : 0);
  }

  // One decisive operand settles it, even if the other is absent.
  Value logic(const Expr& expr, int64_t decisive) const {
    Value result = !decisive;
    for (const Expr& arg : expr.args) {
      const Value value = (*this)(arg);
      if (value.type == Value::kAbsent) {
        result = value;
      } else if (value.integer == decisive) {
        return value;
      }
    }
    return result;
  }

  Value membership(const Expr& expr) const {
    const Value value = (*this)(expr.args[0]);
    if (value.type == Value::kAbsent) return value;
    Value result = false;
    for (size_t i = 1; i < expr.args.size(); ++i) {
      const Value option = (*this)(expr.args[i]);
      if (option.type == Value::kAbsent) {
        result = option;
      } else if (compare(value, option, std::equal_to())) {
        return true;
      }
    }
    return result;
  }

  Value fold(const Expr& expr) const {
    Value result = (*this)(expr.args[0]);
    if (result.type == Value::kAbsent) return result;
    if (expr.op == Expr::kNot) return !result.integer;
    if (expr.op == Expr::kNeg) return arithmetic(expr, Expr::kSub, int64_t{0}, result);
    for (size_t i = 1; i < expr.args.size(); ++i) {
      const Value next = (*this)(expr.args[i]);
      if (next.type == Value::kAbsent) return next;
      result = binary(expr, result, next);
    }
    return result;
  }

  Value binary(const Expr& expr, const Value& a, const Value& b) const {
    switch (expr.op) {
      case Expr::kLt:
        return compare(a, b, std::less());
      case Expr::kLe:
        return compare(a, b, std::less_equal());
      case Expr::kGt:
        return compare(a, b, std::greater());
      case Expr::kGe:
        return compare(a, b, std::greater_equal());
      case Expr::kEq:
        return compare(a, b, std::equal_to());
      case Expr::kNe:
        return compare(a, b, std::not_equal_to());
      case Expr::kMin:
        return compare(b, a, std::less()) ? b : a;
      case Expr::kMax:
        return compare(b, a, std::greater()) ? b : a;
      case Expr::kDiv:
      case Expr::kMod:
        return division(expr, a.integer, b.integer);
      default:
        return arithmetic(expr, expr.op, a, b);
    }
  }

  Value arithmetic(const Expr& expr, Expr::Op op, const Value& a, const Value& b) const {
    if (a.type == Value::kFloat || b.type == Value::kFloat) {
      return op == Expr::kAdd   ? a.real + b.real
             : op == Expr::kSub ? a.real - b.real
                                : a.real * b.real;
    }
    int64_t result;
    const bool overflows = op == Expr::kAdd ? __builtin_add_overflow(a.integer, b.integer, &result)
                           : op == Expr::kSub
                               ? __builtin_sub_overflow(a.integer, b.integer, &result)
                               : __builtin_mul_overflow(a.integer, b.integer, &result);
    if (overflows) refuse(expr, "overflows");
    return result;
  }

  // Rounds down, as Python does.
  Value division(const Expr& expr, int64_t a, int64_t b) const {
    if (b == 0) refuse(expr, "divides by zero");
    if (b == -1) return expr.op == Expr::kMod ? int64_t{0} : arithmetic(expr, Expr::kMul, a, b);
    const bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
    return expr.op == Expr::kDiv ? a / b - rounded_up : a % b + (rounded_up ? b : 0);
  }

  [[noreturn]] void refuse(const Expr& expr, const char* problem) const {
    call_.refuse(Fault::kValue, expr.text, " ", problem, describe_values({&expr, 1}, call_));
  }

  const Call& call_;
};

std::optional<Dims> broadcast(const Expr& expr, Call& call) {
  int64_t rank = 0;
  for (const Expr& group : expr.args) {
    if (call.groups[group.index].source < 0) return std::nullopt;
    rank = std::max(rank, call.groups[group.index].dims.count);
  }
  int64_t* result = call.arena.filled<int64_t>(rank, 1);
  for (const Expr& group : expr.args) {
    const Dims dims = call.groups[group.index].dims;
    int64_t* merged = result + rank - dims.count;
    for (int64_t i = 0; i < dims.count; ++i) {
      if (dims[i] != 1 && merged[i] != 1 && dims[i] != merged[i]) {
        call.refuse(Fault::kValue, "cannot ", expr.text, describe_values({&expr, 1}, call));
      }
      if (dims[i] != 1) merged[i] = dims[i];
    }
  }
  return Dims{result, rank};
}

std::string format_float(double value) {
  char digits[32];
  return {digits, std::to_chars(digits, digits + sizeof digits, value).ptr};
}

std::string describe_input(const Call& call, int index) {
  const Param& param = call.schema.params[index];
  if (!call.slots[index]) return param.name + " = None";
  if (param.shaped()) {
    if (param.is_list) return concat("len(", param.name, ") = ", call.tensors(index).count);
    return concat(param.name, " of shape ", format_shape(call.value<Tensor>(index).dims()));
  }
  std::string value;
  if (param.is_list) {
    value = concat("[",
                   param.kind == Kind::kInt ? join(call.list<int64_t>(index))
                                            : join(call.list<double>(index), format_float),
                   "]");
  } else if (param.kind == Kind::kStr) {
    value = concat("\"", text_of(call, index), "\"");
  } else if (param.kind == Kind::kFloat) {
    value = format_float(call.value<double>(index));
  } else {
    const int64_t number = call.value<int64_t>(index);
    value = param.kind == Kind::kInt ? concat(number) : number ? "True" : "False";
  }
  return concat(param.name, " = ", value);
}

}  // namespace

std::optional<int64_t> evaluate(const Expr& expr, const Call& call) {
  const Value value = Evaluator(call)(expr);
  return value.type == Value::kAbsent ? std::nullopt : std::optional(value.integer);
}

std::optional<Dims> evaluate_shape(const Param& param, Call& call) {
  const size_t count = param.dims.size();
  Dims* pieces = call.arena.array<Dims>(count);
  int64_t rank = 0;
  for (size_t i = 0; i < count; ++i) {
    const Expr& dim = param.dims[i];
    if (dim.op == Expr::kDim || dim.op == Expr::kGroup) {
      const Binding& bound = (dim.op == Expr::kDim ? call.dims : call.groups)[dim.index];
      if (bound.source < 0) return std::nullopt;
      pieces[i] = bound.dims;
    } else if (dim.op == Expr::kBroadcast) {
      const std::optional<Dims> merged = broadcast(dim, call);
      if (!merged) return std::nullopt;
      pieces[i] = *merged;
    } else {
      const std::optional<int64_t> value = evaluate(dim, call);
      if (!value) return std::nullopt;
      pieces[i] = {call.arena.make(*value), 1};
    }
    rank += pieces[i].count;
  }
  int64_t* shape = call.arena.array<int64_t>(rank);
  int64_t* next = shape;
  for (size_t i = 0; i < count; ++i) {
    for (int64_t dim : pieces[i]) *next++ = dim;
  }
  return Dims{shape, rank};
}

std::string describe_values(Span<const Expr> exprs, const Call& call, int except) {
  std::vector<std::string> parts;
  const auto describe = [&](const Expr& node) {
    std::string part;
    if (node.reads_input()) {
      part = describe_input(call, node.index);
    } else if (node.op == Expr::kDim || node.op == Expr::kGroup) {
      const Binding& bound = (node.op == Expr::kDim ? call.dims : call.groups)[node.index];
      if (bound.source < 0 || bound.source == except) return;
      part = concat(node.name, " = ",
                    node.op == Expr::kDim ? concat(bound.dims[0]) : format_shape(bound.dims),
                    " from ", call.schema.params[bound.source].name);
    }
    if (!part.empty() && !std::count(parts.begin(), parts.end(), part)) parts.push_back(part);
  };
  for (const Expr& expr : exprs) expr.walk(describe);
  return parts.empty() ? "" : " with " + join(parts);
}

}  // namespace oarlock::core
