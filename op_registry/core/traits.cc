#include "core/traits.h"

#include <algorithm>

#include "core/expr_parser.h"

namespace oarlock::core {
namespace {

bool is_scalar(const Param& param) { return !param.any_shape && param.dims.empty(); }

// A shape that can hold any permutation of itself: one group, groups broadcast, or distinct names.
bool is_permutable(const Param& param) {
  if (param.any_shape || param.bounded) return false;
  if (param.dims.size() == 1 && param.has_group) return true;
  for (auto dim = param.dims.begin(); dim != param.dims.end(); ++dim) {
    const auto is_same = [&](const Expr& other) { return other.name == dim->name; };
    const bool is_name = dim->op == Expr::kDim || dim->op == Expr::kGroup;
    if (!is_name || std::any_of(param.dims.begin(), dim, is_same)) return false;
  }
  return param.binds;
}

bool is_same_dim(const Expr& a, const Expr& b) {
  return a.op == b.op && a.name == b.name &&
         std::is_permutation(a.args.begin(), a.args.end(), b.args.begin(), b.args.end(),
                             is_same_dim);
}

bool has_dims_of(const Param& param, const Param& model) {
  return !param.any_shape && !param.bounded &&
         std::equal(param.dims.begin(), param.dims.end(), model.dims.begin(), model.dims.end(),
                    is_same_dim);
}

bool is_broadcast_into(const Param& param, const Param& model) {
  if (param.dims.size() != 1 || model.dims.size() != 1) return false;
  const std::vector<Expr>& groups = model.dims[0].args;
  return std::any_of(groups.begin(), groups.end(),
                     [&](const Expr& group) { return is_same_dim(group, param.dims[0]); });
}

bool reads_shapes(const Expr& expr) {
  bool reads = false;
  expr.walk([&](const Expr& node) {
    reads |= node.op == Expr::kDim || node.op == Expr::kGroup || node.op == Expr::kRank;
  });
  return reads;
}

class TraitParser {
 public:
  TraitParser(Lexer& lexer, Schema& schema) : lexer_(lexer), schema_(schema) {}

  void parse() {
    const Token& name = lexer_.next();
    trait_.name = name.text;
    trait_.offset = name.offset;
    for (const Trait& earlier : schema_.traits) {
      require(earlier.name != trait_.name, "is declared twice");
    }
    if (name.text == "elementwise") {
      elementwise();
    } else if (name.text == "along") {
      along();
    } else if (name.text == "channels_last") {
      require(first_result() && (first_result()->any_shape || first_result()->has_group ||
                                 first_result()->dims.size() >= 3),
              "needs an output with a batch, spatial dims and channels");
    } else {
      lexer_.fail_at(name.offset, concat("expected 'where' or a trait (elementwise, along or",
                                         " channels_last), found '", name.text, "'"));
    }
    if (lexer_.accept("if")) {
      Expr& condition = trait_.condition.emplace(parse_expr(lexer_));
      resolve_condition(condition, schema_, lexer_);
      require(!reads_shapes(condition), "can depend on attributes, but not on shapes");
    }
    schema_.traits.push_back(std::move(trait_));
  }

 private:
  // An op without outputs gives its results in `mut` inputs.
  const Param* first_result() const {
    const std::vector<Param>& params = schema_.params;
    if (params.size() > schema_.input_count) return &params[schema_.input_count];
    const auto mut = std::find_if(params.begin(), params.end(), [](auto& x) { return x.mut; });
    return mut == params.end() ? nullptr : &*mut;
  }

  void elementwise() const {
    const Param* model = first_result();
    require(model, "needs an output");
    require(is_permutable(*model) && !is_scalar(*model), "needs a shape such as [...] or",
            " [broadcast(...a, ...b)], but ", model->name, " is ", model->text);
    for (size_t i = 0; i < schema_.params.size(); ++i) {
      const Param& param = schema_.params[i];
      const bool is_read = i < schema_.input_count && !param.mut;
      if (!param.shaped() || (is_read && is_scalar(param))) continue;
      require(param.kind == Kind::kTensor && !param.host, "cannot take ", param.name, ": ",
              param.text);
      require(has_dims_of(param, *model) || (is_read && is_broadcast_into(param, *model)), "needs ",
              param.name, " to have the shape of ", model->name,
              is_read ? ", to be one of the groups that it broadcasts, or to be a scalar" : "");
    }
  }

  void along() {
    lexer_.expect("(");
    const Param& x = argument("a tensor");
    require(x.kind == Kind::kTensor && !x.optional && !x.mut && !x.host,
            "takes a plain, required tensor first, but ", x.name, " is ", x.text);
    require(x.any_shape || (x.dims.size() == 1 && x.dims[0].op == Expr::kGroup), "needs ", x.name,
            " to have the shape [...] or [?]");
    if (lexer_.accept(",")) {
      const Param& axes = argument("an axis");
      const bool is_vector = axes.host && axes.dtype == DType::kI64 && axes.dims.size() == 1 &&
                             !axes.has_group && !axes.is_list;
      require(axes.kind == Kind::kInt || is_vector,
              "takes its axes as an int, a list[int] or a host i64[k], but ", axes.name, " is ",
              axes.text);
    }
    lexer_.expect(")");
    require(schema_.params.size() > schema_.input_count, "needs an output");
    for (size_t i = 0; i < schema_.params.size(); ++i) {
      const Param& param = schema_.params[i];
      if (i >= schema_.input_count) {
        require(param.any_shape || is_scalar(param) || has_dims_of(param, x), "needs ", param.name,
                " to have the shape of ", x.name, ", [?] or []");
      } else if (&param != &x && !x.any_shape) {
        bool shares = false;
        for (const Expr& dim : param.dims) {
          dim.walk([&](const Expr& node) { shares |= node.name == x.dims[0].name; });
        }
        require(!shares && !param.mut, "moves only ", x.name, ", so ", param.name,
                " can neither be mut nor share its dims");
      }
    }
  }

  const Param& argument(std::string_view what) {
    const Token& name = lexer_.expect_name(what);
    const int index = schema_.find_input(name.text);
    if (index < 0) lexer_.fail_at(name.offset, concat("there is no parameter ", name.text));
    trait_.args.emplace_back(name.text);
    return schema_.params[index];
  }

  template <class... Parts>
  void require(bool holds, const Parts&... parts) const {
    if (!holds) lexer_.fail_at(trait_.offset, concat(trait_.name, " ", parts...));
  }

  Lexer& lexer_;
  Schema& schema_;
  Trait trait_;
};

}  // namespace

void parse_traits(Lexer& lexer, Schema& schema) {
  while (lexer.peek().type == Token::kName && !lexer.at("where")) {
    TraitParser(lexer, schema).parse();
    lexer.accept(",");
  }
}

void check_trait_conditions(const Lexer& lexer, const Schema& schema) {
  for (const Trait& trait : schema.traits) {
    for (const Expr& condition : schema.conditions) {
      if (trait.name == "elementwise" && reads_shapes(condition)) {
        lexer.fail_at(trait.offset, concat("an elementwise op takes tensors of any shape, but ",
                                           condition.text, " restricts them"));
      }
    }
  }
}

}  // namespace oarlock::core
