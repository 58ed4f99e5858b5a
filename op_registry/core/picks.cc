#include "core/picks.h"

#include <algorithm>

#include "core/lexer.h"

namespace oarlock::core {
namespace {

constexpr std::string_view kGradPrefix = "grad_";

// A parameter of the gradient op.
struct Pick {
  std::string name;
  Role role;
  const Param* source;
  bool optional = false;
};

// Writes the gradient's schema as text, so that the one parser checks it like any other.
class Deriver {
 public:
  Deriver(const Schema& forward, std::string_view picks) : forward_(forward), lexer_(picks) {}

  GradientSchema derive() {
    lexer_.expect("(");
    lexer_.items(")", [&] { inputs_.push_back(checked(&Deriver::input)); });
    lexer_.expect("->");
    lexer_.expect("(");
    lexer_.items(")", [&] { outputs_.push_back(checked(&Deriver::output)); });
    lexer_.expect_end();
    if (outputs_.empty()) lexer_.fail_at(0, "a gradient yields at least one grad_<input>");

    const size_t picked = inputs_.size();
    for (const Pick& output : outputs_) require_output(*output.source);
    for (size_t i = 0; i < inputs_.size(); ++i) require_dims(*inputs_[i].source);

    GradientSchema result{parse_schema(text(), /*derived=*/true), {}};
    for (size_t i = 0; i < result.schema.params.size(); ++i) {
      const bool is_input = i < inputs_.size();
      const Pick& pick = is_input ? inputs_[i] : outputs_[i - inputs_.size()];
      Param& param = result.schema.params[i];
      param.role = pick.role;
      param.source = pick.source->name;
      if (!is_input) param.like = find_shaped(*pick.source);
      if (i < picked || !is_input) result.passed.push_back(static_cast<int>(i));
    }
    return result;
  }

 private:
  Pick checked(Pick (Deriver::*rule)()) {
    const size_t offset = lexer_.peek().offset;
    Pick pick = (this->*rule)();
    if (pick.source->mut && pick.role != Role::kShape) {
      lexer_.fail_at(offset,
                     concat(pick.source->name, " is mut, so the forward op has changed it"));
    }
    if (is_taken(pick.name)) lexer_.fail_at(offset, concat(pick.name, " is named twice"));
    return pick;
  }

  Pick input() {
    const Token& name = lexer_.expect_name("a name");
    if (name.text == "shape" && lexer_.accept("(")) {
      const Token& of = lexer_.expect_name("a tensor");
      lexer_.expect(")");
      const int index = forward_.find(of.text);
      if (index < 0 || !forward_.params[index].shaped()) {
        lexer_.fail_at(of.offset, concat("the forward op has no tensor ", of.text));
      }
      return {concat("shape_", of.text), Role::kShape, &forward_.params[index]};
    }
    if (const int index = forward_.find(name.text); index >= 0) {
      const Role role = forward_.find_input(name.text) >= 0 ? Role::kInput : Role::kOutput;
      return {std::string(name.text), role, &forward_.params[index]};
    }
    const Param* output = differentiated(name, /*input=*/false);
    if (!output || output->saved) {
      lexer_.fail_at(name.offset, concat(name.text, " is neither a parameter of the forward op",
                                         " nor grad_<output> of an output that it returns"));
    }
    return {std::string(name.text), Role::kGradOutput, output};
  }

  Pick output() {
    const Token& name = lexer_.expect_name("grad_<input>");
    const Param* input = differentiated(name, /*input=*/true);
    if (!input) lexer_.fail_at(name.offset, concat(name.text, " is not grad_<input> of a tensor"));
    const bool optional = lexer_.accept("|");
    if (optional) lexer_.expect("None");
    // A gradient op may read both y and grad_y, and its own gradient then yields another grad_y.
    const bool is_read = find([&](const Pick& pick) { return pick.name == name.text; }) >= 0;
    return {is_read ? concat("grad_of_", input->name) : std::string(name.text), Role::kGradInput,
            input, optional};
  }

  // The x of grad_x, if it is a tensor on that side of the forward op.
  const Param* differentiated(const Token& name, bool input) const {
    if (name.text.substr(0, kGradPrefix.size()) != kGradPrefix) return nullptr;
    const int index = forward_.find(name.text.substr(kGradPrefix.size()));
    if (index < 0 || (index < static_cast<int>(forward_.input_count)) != input) return nullptr;
    const Param& param = forward_.params[index];
    if (param.kind != Kind::kTensor) return nullptr;
    if (param.variable < 0 && !is_float(param.dtype)) {
      lexer_.fail_at(name.offset, concat(param.name, " is not floating-point: it has no gradient"));
    }
    return &param;
  }

  template <class Test>
  int find(Test test) const {
    const auto found = std::find_if(inputs_.begin(), inputs_.end(), test);
    return found == inputs_.end() ? -1 : static_cast<int>(found - inputs_.begin());
  }

  // The input that carries the value or the shape of a forward parameter, or -1.
  int find_shaped(const Param& source) const {
    return find(
        [&](const Pick& pick) { return pick.source == &source && pick.role != Role::kDType; });
  }

  bool is_taken(const std::string& name) const {
    const auto named = [&](const Pick& pick) { return pick.name == name; };
    return find(named) >= 0 || std::any_of(outputs_.begin(), outputs_.end(), named);
  }

  bool is_known(const Expr& node, bool even_if_optional) const {
    if (node.reads_input()) {
      return find([&](const Pick& pick) { return pick.name == node.name; }) >= 0;
    }
    if (node.op != Expr::kDim && node.op != Expr::kGroup) return true;
    return find([&](const Pick& pick) {
             return pick.role != Role::kDType && pick.source->binds_name(node) &&
                    (even_if_optional || !pick.source->optional);
           }) >= 0;
  }

  void append(const Param& source) {
    if (find_shaped(source) >= 0) return;
    if (source.shaped()) {
      inputs_.push_back({concat("shape_", source.name), Role::kShape, &source});
    } else {
      inputs_.push_back({source.name, Role::kInput, &source});
    }
  }

  void require_output(const Param& input) {
    bool derivable = !input.any_shape && !input.is_list;
    for (const Expr& dim : input.dims) {
      dim.walk([&](const Expr& node) { derivable &= is_known(node, /*even_if_optional=*/false); });
    }
    if (!derivable) append(input);
    const auto has_dtype = [&](const Pick& pick) {
      return pick.role != Role::kShape && pick.source->variable == input.variable &&
             (!pick.source->optional || pick.source == &input);
    };
    if (input.variable >= 0 && find(has_dtype) < 0) {
      inputs_.push_back({concat("dtype_", input.name), Role::kDType, &input});
    }
  }

  void require_dims(const Param& param) {
    const auto inputs_end = forward_.params.begin() + forward_.input_count;
    for (const Expr& dim : param.dims) {
      dim.walk([&](const Expr& node) {
        if (is_known(node, /*even_if_optional=*/true)) return;
        if (node.op == Expr::kDim || node.op == Expr::kGroup) {
          append(*std::find_if(forward_.params.begin(), inputs_end,
                               [&](const Param& input) { return input.binds_name(node); }));
        } else if (forward_.params[node.index].shaped()) {
          inputs_.push_back({node.name, Role::kInput, &forward_.params[node.index]});
        } else {
          append(forward_.params[node.index]);
        }
      });
    }
  }

  static std::string length_of(const Param& bounded) { return concat("length_", bounded.name); }

  std::string declaration(const Pick& pick) const {
    const Param& source = *pick.source;
    const std::string_view dtype = source.variable >= 0 ? forward_.variables[source.variable]
                                   : source.kind == Kind::kTensor ? info(source.dtype).name
                                                                  : "shape";
    const bool is_output = pick.role == Role::kGradInput;
    const bool optional = is_output ? pick.optional : source.optional;
    std::string type = source.text;
    if (pick.role == Role::kDType) {
      type = concat("dtype[", dtype, "]", optional ? " | None" : "");
    } else if (source.shaped()) {
      const std::string dims = join(source.dims, [&](const Expr& dim) {
        return source.bounded && &dim == &source.dims[0] ? length_of(source) : dim.text;
      });
      type = concat(pick.role == Role::kShape ? "shape" : dtype, "[", source.any_shape ? "?" : dims,
                    "]");
      if (source.is_list) type = concat("list[", type, "]");
      if (source.host && pick.role == Role::kInput) type = concat("host ", type);
      if (optional) type += " | None";
    }
    const bool keeps_default = source.has_default() && !is_output;
    return concat(pick.name, ": ", type, keeps_default ? " = " + source.default_text : "");
  }

  std::string text() const {
    std::vector<std::string> conditions;
    for (const Expr& condition : forward_.conditions) {
      bool known = true;
      condition.walk([&](const Expr& node) { known &= is_known(node, /*even_if_optional=*/true); });
      if (known) conditions.push_back(condition.text);
    }
    for (const Param& param : forward_.params) {
      if (param.bounded && find_shaped(param) >= 0) {
        conditions.push_back(concat(length_of(param), " <= ", param.dims[0].text));
      }
    }
    const auto declare = [&](const Pick& pick) { return declaration(pick); };
    return concat("(", join(inputs_, declare), ") -> (", join(outputs_, declare), ")",
                  conditions.empty() ? "" : " where ", join(conditions));
  }

  const Schema& forward_;
  Lexer lexer_;
  std::vector<Pick> inputs_, outputs_;
};

}  // namespace

GradientSchema derive_gradient(const Schema& forward, std::string_view picks) {
  return Deriver(forward, picks).derive();
}

std::vector<int> pick_inputs(const Schema& schema, std::string_view picks) {
  Lexer lexer(picks);
  std::vector<int> indices;
  lexer.expect("(");
  lexer.items(")", [&] {
    const Token& name = lexer.expect_name("an input");
    indices.push_back(schema.find_input(name.text));
    if (indices.back() < 0 || schema.params[indices.back()].mut) {
      lexer.fail_at(name.offset, concat(name.text, " is not an attribute or a read-only input"));
    }
  });
  lexer.expect_end();
  return indices;
}

}  // namespace oarlock::core
