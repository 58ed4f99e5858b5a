// Shape inference, while a session loads. It says only what is certain: the session folds shapes
// into constants, and shares memory between values whose dims have the same names.
#include <atomic>
#include <functional>
#include <map>

#include "core/evaluate.h"
#include "node.h"

namespace oarlock::ort {
namespace {

using core::Expr;

struct Dim {
  int64_t size = -1;  // negative if it is only known at run time
  std::string name{};

  bool known() const { return size >= 0; }
};
using Shape = std::vector<Dim>;

// Of two that are equal, the one that says more.
const Dim& better(const Dim& a, const Dim& b) {
  return a.known() || (!b.known() && !a.name.empty()) ? a : b;
}

Dim broadcast(const Dim& a, const Dim& b) {
  if (a.size == 1 || b.size == 1) return a.size == 1 ? b : a;
  return a.known() || b.known() || a.name == b.name ? better(a, b) : Dim();
}

class Inference {
 public:
  Inference(const Signature& signature, OrtShapeInferContext* node)
      : attributes_(read_attributes(signature.op.definition(), node)),
        call_(signature.op.definition()) {
    set_attributes(call_, attributes_);
    set_inputs(call_, signature, get<size_t>(ShapeInferContext_GetInputCount, node),
               [&](int param, size_t index) { return read_input(param, node, index); });
    if (complete_) {
      call_.infer();
    } else {
      bind_known();
    }
  }

  DType dtype(int param) const { return call_.schema.params[param].dtype_given(call_.dtypes); }

  // Nothing if even its rank isn't known.
  std::optional<Shape> shape(int param) const {
    const Param& declared = call_.schema.params[param];
    Shape shape;
    if (complete_) {
      if (!call_.slots[param]) return std::nullopt;
      for (int64_t size : call_.tensors(param)[0]->dims()) shape.push_back({size});
    } else if (declared.any_shape) {
      return std::nullopt;
    } else {
      for (const Expr& expr : declared.dims) {
        const std::optional<Shape> part = dims(expr);
        if (!part) return std::nullopt;
        shape.insert(shape.end(), part->begin(), part->end());
      }
    }
    if (declared.bounded) shape[0] = Dim();
    return shape;
  }

 private:
  core::Tensor* read_input(int param, const OrtShapeInferContext* node, size_t index) {
    // The context owns it, and gives an absent input no element type.
    const TensorInfo* info = get<TensorInfo*>(ShapeInferContext_GetInputTypeShape, node, index);
    if (get<int>(GetTensorElementType, info) == kAnyElementType) return nullptr;
    const Param& declared = call_.schema.params[param];
    const core::Span<int64_t> sizes = dims_of(call_, info);
    std::vector<const char*> names(sizes.size(), "");
    check(GetSymbolicDimensions(info, names.data(), names.size()));
    Shape shape;
    for (int64_t i = 0; i < sizes.count; ++i) {
      shape.push_back({sizes[i], names[i]});
      if (sizes[i] < 0) sizes[i] = 1, complete_ = false;
    }
    // An unknown rank is reported as 0.
    const bool ranked = sizes.count || (declared.dims.empty() && !declared.any_shape);
    if (ranked && declared.binds) bind(declared, shape);
    if (!ranked) unranked_.push_back(param);
    if (!ranked || (declared.host && call_.op.shape)) complete_ = false;
    return call_.make_tensor(param, input_dtype(call_, param, info), {sizes.items, sizes.count});
  }

  void bind(const Param& param, const Shape& shape) {
    param.match(shape.size(), [&](const Expr& name, int64_t first, int64_t count) {
      const Shape given(shape.begin() + first, shape.begin() + first + count);
      Shape& bound = bound_.try_emplace({name.op, name.index}, given).first->second;
      if (bound.size() != given.size()) return;
      std::transform(bound.begin(), bound.end(), given.begin(), bound.begin(), better);
    });
  }

  // To the core's evaluator, a dim or a group that is left unbound is absent.
  void bind_known() {
    for (const auto& [key, shape] : bound_) {
      if (!std::all_of(shape.begin(), shape.end(), std::mem_fn(&Dim::known))) continue;
      int64_t* sizes = call_.arena.array<int64_t>(shape.size());
      std::transform(shape.begin(), shape.end(), sizes, std::mem_fn(&Dim::size));
      core::Binding* bindings = key.first == Expr::kDim ? call_.dims : call_.groups;
      bindings[key.second] = {{sizes, static_cast<int64_t>(shape.size())}, 0};
    }
    for (size_t i = 0; i < call_.schema.input_count; ++i) {
      const Param& param = call_.schema.params[i];
      if (param.variable < 0 || !call_.slots[i]) continue;
      DType& bound = call_.dtypes[param.variable];
      if (param.kind == Kind::kDType) bound = core::find_dtype(call_.value<oarlock_dtype>(i));
      for (const core::Tensor* tensor : call_.tensors(i)) bound = tensor->type;
    }
  }

  std::optional<Shape> dims(const Expr& expr) const {
    if (const auto found = bound_.find({expr.op, expr.index}); found != bound_.end()) {
      return found->second;
    }
    if (expr.op == Expr::kGroup) return std::nullopt;
    if (expr.op != Expr::kBroadcast) return Shape{{size(expr).value_or(-1)}};
    Shape merged;
    for (const Expr& group : expr.args) {
      std::optional<Shape> other = dims(group);
      if (!other) return std::nullopt;
      if (other->size() > merged.size()) std::swap(*other, merged);
      std::transform(other->rbegin(), other->rend(), merged.rbegin(), merged.rbegin(), broadcast);
    }
    return merged;
  }

  std::optional<int64_t> size(const Expr& expr) const {
    bool certain = true;
    expr.walk([&](const Expr& part) {
      certain &=
          part.op != Expr::kRank || !std::count(unranked_.begin(), unranked_.end(), part.index);
    });
    return certain ? core::evaluate(expr, call_) : std::nullopt;
  }

  const Attributes attributes_;
  Call call_;
  bool complete_ = true;  // whether all is known that a run would know
  std::map<std::pair<Expr::Op, int>, Shape> bound_;
  std::vector<int> unranked_;
};

void report(OrtShapeInferContext* node, size_t index, DType dtype, Shape shape,
            const std::string& stem) {
  static std::atomic<uint64_t> unnamed{0};
  std::vector<int64_t> sizes;
  std::vector<const char*> names;
  for (Dim& dim : shape) {
    // Without a name, the session would take -1 for the size.
    if (!dim.known() && dim.name.empty()) dim.name = core::concat(stem, ".", unnamed++);
    sizes.push_back(dim.known() ? dim.size : -1);
    names.push_back(dim.name.c_str());
  }
  const OwnedTensorInfo info(get<TensorInfo*>(CreateTensorTypeAndShapeInfo));
  check(SetTensorElementType(info.get(), element_type(dtype)));
  check(SetDimensions(info.get(), sizes.data(), sizes.size()));
  check(SetSymbolicDimensions(info.get(), names.data(), names.size()));
  check(ShapeInferContext_SetOutputTypeShape(node, index, info.get()));
}

}  // namespace

void infer_shapes(const Signature& signature, OrtShapeInferContext* node) {
  const Inference inference(signature, node);
  // The context neither tells how many outputs the node has nor checks an index, so only those are
  // reported that every node has.
  for (size_t index = 0; index < signature.outputs.size(); ++index) {
    const int param = signature.outputs[index];
    const Param& declared = signature.schema().params[param];
    if (declared.is_list) break;
    if (declared.saved || declared.optional || inference.dtype(param) == DType::kAny) continue;
    if (std::optional<Shape> shape = inference.shape(param)) {
      report(node, index, inference.dtype(param), std::move(*shape), signature.op.qualified_name());
    }
  }
}

}  // namespace oarlock::ort
