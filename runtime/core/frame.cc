#include "runtime/core/frame.h"

namespace oarlock::runtime {
namespace {

// A run is small if it needs under a quarter of the arena.
constexpr int64_t kMostWaste = 4;
constexpr int kMostSmallRuns = 256;

Tensor make_tensor(DType dtype, const std::vector<int64_t>& shape, void* data) {
  uint64_t count = 1;
  for (int64_t dim : shape) count *= dim;
  const oarlock_dtype abi = dtype == DType::kAny ? oarlock_dtype{} : info(dtype).abi;
  return {{sizeof(oarlock_tensor), abi, data, shape.data(), static_cast<int64_t>(count), -1,
           static_cast<int32_t>(shape.size())},
          dtype,
          nullptr};
}

}  // namespace

Tensor tensor_of(const Array& array) { return make_tensor(array.dtype, array.shape, array.data); }

Frame::Frame(const Graph& graph) : tensors(graph.value_count), buffers(graph.value_count) {
  for (const Weight& weight : graph.weights) tensors[weight.value] = tensor_of(weight.array);
  slots_.reserve(graph.nodes.size());
  for (const Node& node : graph.nodes) {
    const std::vector<Param>& params = node.schema().params;
    void** slots = slots_.emplace_back(storage_.array<void*>(params.size()));
    for (size_t i = 0; i < params.size(); ++i) slots[i] = make_slot(params[i], node.arguments[i]);
  }
}

void* Frame::make_slot(const Param& param, const Argument& argument) {
  if (!argument.values) {
    return attribute_slot(param, argument.attribute ? *argument.attribute : param.default_value);
  }
  const std::vector<int>& values = *argument.values;
  if (!param.is_list) return &tensors[values[0]];
  Tensor** items = storage_.array<Tensor*>(values.size());
  for (size_t i = 0; i < values.size(); ++i) items[i] = &tensors[values[i]];
  return list_slot(items, values.size());
}

void* Frame::attribute_slot(const Param& param, const Constant& attribute) {
  if (const auto* shape = std::get_if<std::vector<int64_t>>(&attribute); shape && param.shaped()) {
    return storage_.make(make_tensor(DType::kAny, *shape, nullptr));
  }
  return std::visit(
      [&](const auto& value) -> void* {
        using T = std::decay_t<decltype(value)>;
        if constexpr (std::is_same_v<T, std::monostate>) {
          return nullptr;
        } else if constexpr (std::is_arithmetic_v<T>) {
          return storage_.make(value);
        } else if constexpr (std::is_same_v<T, DType>) {
          return storage_.make(info(value).abi);
        } else {
          return list_slot(value.data(), value.size());
        }
      },
      attribute);
}

void* Frame::list_slot(const void* items, size_t count) {
  return storage_.make(oarlock_list{sizeof(oarlock_list), items, static_cast<int64_t>(count)});
}

std::byte* Frame::arena(int64_t bytes) {
  if (bytes > arena_bytes_) {
    arena_bytes_ = -1;
    arena_.reset();  // first, so that the two never add up
    arena_ = allocate(bytes);
    arena_bytes_ = bytes;
  }
  if (bytes >= arena_bytes_ / kMostWaste) small_runs_ = 0;
  return arena_.get();
}

void Frame::end_run() {
  if (++small_runs_ <= kMostSmallRuns) return;
  arena_bytes_ = -1;
  arena_.reset();
  small_runs_ = 0;
}

void Frame::shrink_outputs(const Node& node, bool ran) {
  node.for_outputs([&](size_t param, int value) {
    const Param& declared = node.schema().params[param];
    if (!declared.bounded) return;
    Tensor& tensor = tensors[value];
    const int64_t length = ran ? tensor.length : 0;
    if (length < 0 || length > tensor.shape[0]) {
      fail(Fault::kKernel, node.op.definition().name, ": the kernel did not set the length of ",
           declared.name, " with ", declared.name, ".shrink(k)");
    }
    std::vector<int64_t>& shape = shrunk_shapes_[value];
    shape.assign(tensor.shape, tensor.shape + tensor.rank);
    shape[0] = length;
    tensor = make_tensor(tensor.type, shape, tensor.data);
  });
}

}  // namespace oarlock::runtime
