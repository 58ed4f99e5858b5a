// A parsed schema. Everything that the core knows about an op's arguments comes from here.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "core/dtype.h"

namespace oarlock::core {

inline constexpr size_t kMaxSchemaBytes = 8192;
inline constexpr size_t kMaxParams = 64;
inline constexpr int kMaxNesting = 64;
inline constexpr int64_t kMaxAlignment = 4096;  // a page
inline constexpr size_t kMaxDTypeCombinations = 10000;

inline std::vector<DType> members(DTypeSet set) {
  std::vector<DType> dtypes;
  for (int i = 0; i < kDTypeCount; ++i) {
    if (set >> i & 1) dtypes.push_back(static_cast<DType>(i));
  }
  return dtypes;
}

// A literal. None is the monostate.
using Constant = std::variant<std::monostate, int64_t, double, std::string, std::vector<int64_t>,
                              std::vector<double>, DType>;

// A dim or a condition.
struct Expr {
  // clang-format off
  enum Op {
    kConst, kDim, kGroup, kAttribute, kIndex, kLen, kRank, kIsNone, kBroadcast, kItem,
    kAdd, kSub, kMul, kDiv, kMod, kNeg, kMin, kMax,
    kLt, kLe, kGt, kGe, kEq, kNe, kIn, kAnd, kOr, kNot,
  };
  // clang-format on
  Op op = kConst;
  Constant constant;
  std::string name;  // of a dim, a group or an input
  int index = -1;    // of that name, in the schema's list of its kind
  std::vector<Expr> args;
  std::string text;
  size_t offset = 0;  // of the text, in its source
  int depth = 1;

  bool reads_input() const { return op >= kAttribute && op <= kIsNone; }

  template <class Visit>
  void walk(const Visit& visit) const {
    visit(*this);
    for (const Expr& arg : args) arg.walk(visit);
  }
};

enum class Kind { kTensor, kShape, kInt, kFloat, kBool, kStr, kDType };

// What a parameter of a gradient op is to the forward op.
enum class Role { kNone, kInput, kOutput, kGradOutput, kShape, kDType, kGradInput };

// Which dims may have any stride: none, all but the last, or all.
enum class Strided { kNo, kRows, kAll };

struct Param {
  std::string name;
  std::string text;          // of the type
  std::string default_text;  // empty without a default
  size_t offset = 0;
  Kind kind = Kind::kTensor;
  bool is_list = false;
  bool optional = false;
  Constant default_value;

  DType dtype = DType::kAny;  // where it is fixed
  int variable = -1;
  bool wide = false;  // `wide(T)`: i64 where the variable is an integer or bool
  bool any_shape = false;
  std::vector<Expr> dims;
  // With at most one group, a shape can be matched from both ends, and its bare names take their
  // values from it. Any other is computed and compared.
  bool binds = false;
  bool has_group = false;
  bool has_arithmetic = false;

  bool mut = false;
  bool host = false;
  Strided strided = Strided::kNo;
  int alignment = 0;  // in bytes, where it is declared
  bool saved = false;
  bool bounded = false;
  int view = -1;  // these three are indices of inputs
  int reuses = -1;
  int like = -1;

  Role role = Role::kNone;
  std::string source;

  bool shaped() const { return kind == Kind::kTensor || kind == Kind::kShape; }
  // Its dtype, where `bound` has one for each of the schema's variables.
  DType dtype_given(const DType* bound) const {
    return variable < 0 ? dtype : wide ? widened(bound[variable]) : bound[variable];
  }
  bool has_layout() const { return strided != Strided::kNo || alignment; }
  bool has_default() const { return !default_text.empty(); }
  // Whether the op's shape function gives this output's shape.
  bool asks_shape() const { return any_shape && like < 0; }
  bool binds_name(const Expr& name) const;

  // Lays a shape that `binds` over a tensor's axes, and calls bind(name, first axis, count of axes)
  // for each bare dim or group. False if the rank doesn't fit.
  template <class Bind>
  bool match(int64_t rank, const Bind& bind) const {
    const int64_t in_group = rank - static_cast<int64_t>(dims.size()) + has_group;
    if (has_group ? in_group < 0 : in_group != 0) return false;
    int64_t first = 0;
    for (const Expr& dim : dims) {
      const int64_t count = dim.op == Expr::kGroup ? in_group : 1;
      if (dim.op == Expr::kDim || dim.op == Expr::kGroup) bind(dim, first, count);
      first += count;
    }
    return true;
  }
};

// `name(args) if condition`
struct Trait {
  std::string name;
  std::vector<std::string> args;  // names of inputs
  std::optional<Expr> condition;
  size_t offset = 0;
};

struct Schema {
  std::string name;           // empty unless the text starts with one
  std::string text;           // without that name, and on one line
  std::vector<Param> params;  // the inputs, then the outputs
  size_t input_count = 0;
  std::vector<Trait> traits;
  std::vector<Expr> conditions;
  std::vector<std::string> variables, dims, groups;
  // For each variable: the dtypes that it may be, and where `T in (...)` lists them, or 0.
  std::vector<DTypeSet> allowed;
  std::vector<size_t> list_offsets;
  bool has_layouts = false;  // whether any parameter has one

  bool is_listed(size_t variable) const { return list_offsets[variable]; }
  // The index of a parameter, or -1.
  int find(std::string_view param) const;
  int find_input(std::string_view param) const;
};

// These throw Fault::kSchema, with the column. A derived schema is a gradient's: its outputs may
// be optional.
Schema parse_schema(std::string_view text, bool derived = false);
Expr parse_condition(const Schema& schema, std::string_view text);

}  // namespace oarlock::core
