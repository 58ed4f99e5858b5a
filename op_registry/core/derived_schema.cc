#include "core/derived_schema.h"

#include <algorithm>

#include "core/dtype_lists.h"
#include "core/lexer.h"

namespace oarlock::core {
namespace {

constexpr std::string_view kGradPrefix = "grad_";

// A parameter of the gradient op.
struct Operand {
  std::string name;
  Role role;
  const Param* source;
  bool optional = false;
};

// Writes the gradient's schema as text, so that the one parser checks it like any other.
class Deriver {
 public:
  Deriver(const Schema& forward, std::string_view selection)
      : forward_(forward), lexer_(selection) {}

  GradientSchema derive() {
    lexer_.expect("(");
    lexer_.items(")", [&] { inputs_.push_back(checked(&Deriver::input)); });
    lexer_.expect("->");
    lexer_.expect("(");
    lexer_.items(")", [&] { outputs_.push_back(checked(&Deriver::output)); });
    lexer_.expect_end();
    if (outputs_.empty()) lexer_.fail_at(0, "a gradient yields at least one grad_<input>");

    const size_t declared = inputs_.size();
    for (const Operand& output : outputs_) require_output(*output.source);
    for (size_t i = 0; i < inputs_.size(); ++i) require_dims(*inputs_[i].source);

    GradientSchema result{parse_schema(text(), /*derived=*/true), {}};
    for (size_t i = 0; i < result.schema.params.size(); ++i) {
      const bool is_input = i < inputs_.size();
      const Operand& operand = is_input ? inputs_[i] : outputs_[i - inputs_.size()];
      Param& param = result.schema.params[i];
      param.role = operand.role;
      param.source = operand.source->name;
      if (!is_input) param.like = find_shaped(*operand.source);
      if (i < declared || !is_input) result.passed.push_back(static_cast<int>(i));
    }
    return result;
  }

 private:
  Operand checked(Operand (Deriver::*rule)()) {
    const size_t offset = lexer_.peek().offset;
    Operand operand = (this->*rule)();
    if (operand.source->mut && operand.role != Role::kShape) {
      lexer_.fail_at(offset,
                     concat(operand.source->name, " is mut, so the forward op has changed it"));
    }
    if (is_taken(operand.name)) lexer_.fail_at(offset, concat(operand.name, " is named twice"));
    return operand;
  }

  Operand input() {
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

  Operand output() {
    const Token& name = lexer_.expect_name("grad_<input>");
    const Param* input = differentiated(name, /*input=*/true);
    if (!input) lexer_.fail_at(name.offset, concat(name.text, " is not grad_<input> of a tensor"));
    const bool optional = lexer_.accept("|");
    if (optional) lexer_.expect("None");
    // A gradient op may read both y and grad_y, and its own gradient then yields another grad_y.
    const bool is_read =
        find([&](const Operand& operand) { return operand.name == name.text; }) >= 0;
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
    const std::vector<DType> dtypes =
        members(param.variable < 0 ? set_of(param.dtype) : forward_.allowed[param.variable]);
    if (std::none_of(dtypes.begin(), dtypes.end(), is_differentiable)) {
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
    return find([&](const Operand& operand) {
      return operand.source == &source && operand.role != Role::kDType;
    });
  }

  bool is_taken(const std::string& name) const {
    const auto named = [&](const Operand& operand) { return operand.name == name; };
    return find(named) >= 0 || std::any_of(outputs_.begin(), outputs_.end(), named);
  }

  bool is_known(const Expr& node, bool even_if_optional) const {
    if (node.reads_input()) {
      return find([&](const Operand& operand) { return operand.name == node.name; }) >= 0;
    }
    if (node.op != Expr::kDim && node.op != Expr::kGroup) return true;
    return find([&](const Operand& operand) {
             return operand.role != Role::kDType && operand.source->binds_name(node) &&
                    (even_if_optional || !operand.source->optional);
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
    const auto has_dtype = [&](const Operand& operand) {
      return operand.role != Role::kShape && operand.source->variable == input.variable &&
             (!operand.source->optional || operand.source == &input);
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

  // A forward input is passed on as it came. The others are outputs or their like, and so dense.
  static std::string layout_of(const Operand& operand) {
    const Param& source = *operand.source;
    if (operand.role == Role::kShape) return "";
    const Strided strided = operand.role == Role::kInput ? source.strided : Strided::kNo;
    constexpr const char* kSpellings[] = {"", "strided ", "strided(all) "};
    return concat(kSpellings[static_cast<int>(strided)],
                  source.alignment ? concat("aligned(", source.alignment, ") ") : "");
  }

  bool has_variable(int variable) const {
    const auto has = [&](const Operand& operand) {
      return operand.role != Role::kShape && operand.source->variable == variable;
    };
    return find(has) >= 0 || std::any_of(outputs_.begin(), outputs_.end(), has);
  }

  std::string declaration(const Operand& operand) const {
    const Param& source = *operand.source;
    const std::string_view dtype = source.variable >= 0 ? forward_.variables[source.variable]
                                   : source.kind == Kind::kTensor ? info(source.dtype).name
                                                                  : "shape";
    const bool is_output = operand.role == Role::kGradInput;
    const bool optional = is_output ? operand.optional : source.optional;
    std::string type = source.text;
    if (operand.role == Role::kDType) {
      type = concat("dtype[", dtype, "]", optional ? " | None" : "");
    } else if (source.shaped()) {
      const std::string dims = join(source.dims, [&](const Expr& dim) {
        return source.bounded && &dim == &source.dims[0] ? length_of(source) : dim.text;
      });
      type = concat(operand.role == Role::kShape ? "shape" : dtype, "[",
                    source.any_shape ? "?" : dims, "]");
      if (source.is_list) type = concat("list[", type, "]");
      type = layout_of(operand) + type;
      if (source.host && operand.role == Role::kInput) type = concat("host ", type);
      if (optional) type += " | None";
    }
    const bool keeps_default = source.has_default() && !is_output;
    return concat(operand.name, ": ", type, keeps_default ? " = " + source.default_text : "");
  }

  std::string text() const {
    std::vector<std::string> conditions;
    for (int i = 0; i < static_cast<int>(forward_.variables.size()); ++i) {
      if (forward_.is_listed(i) && has_variable(i))
        conditions.push_back(dtype_list_text(forward_, i));
    }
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
    const auto declare = [&](const Operand& operand) { return declaration(operand); };
    return concat("(", join(inputs_, declare), ") -> (", join(outputs_, declare), ")",
                  conditions.empty() ? "" : " where ", join(conditions));
  }

  const Schema& forward_;
  Lexer lexer_;
  std::vector<Operand> inputs_, outputs_;
};

}  // namespace

GradientSchema derive_gradient(const Schema& forward, std::string_view selection) {
  return Deriver(forward, selection).derive();
}

std::vector<int> selected_inputs(const Schema& schema, std::string_view selection) {
  Lexer lexer(selection);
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
