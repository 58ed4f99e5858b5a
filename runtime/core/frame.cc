#include "runtime/core/frame.h"

#include "runtime/core/device_frame.h"

namespace oarlock::runtime {
namespace {

Tensor make_tensor(DType dtype, const std::vector<int64_t>& shape, void* data) {
  uint64_t count = 1;
  for (int64_t dim : shape) count *= dim;
  const oarlock_dtype abi = dtype == DType::kAny ? oarlock_dtype{} : info(dtype).abi;
  return {{sizeof(oarlock_tensor), abi, data, shape.data(), static_cast<int64_t>(count), -1,
           static_cast<int32_t>(shape.size()), nullptr},
          dtype,
          nullptr};
}

}  // namespace

Tensor tensor_of(const Array& array) {
  Tensor tensor = make_tensor(array.dtype, array.shape, array.data);
  if (!array.strides.empty()) tensor.strides = array.strides.data();
  return tensor;
}

Slots::Slots(const Graph& graph, Tensor* tensors, Tensor* host_tensors) {
  slots_.reserve(graph.nodes.size());
  for (const Node& node : graph.nodes) {
    const std::vector<Param>& params = node.schema().params;
    void** slots = slots_.emplace_back(storage_.array<void*>(params.size()));
    for (size_t i = 0; i < params.size(); ++i) {
      slots[i] = make_slot(params[i], node.arguments[i], params[i].host ? host_tensors : tensors);
    }
  }
}

void* Slots::make_slot(const Param& param, const Argument& argument, Tensor* tensors) {
  if (!argument.values) {
    return attribute_slot(param, argument.attribute ? *argument.attribute : param.default_value);
  }
  const std::vector<int>& values = *argument.values;
  if (!param.is_list) return &tensors[values[0]];
  Tensor** items = storage_.array<Tensor*>(values.size());
  for (size_t i = 0; i < values.size(); ++i) items[i] = &tensors[values[i]];
  return list_slot(items, values.size());
}

void* Slots::attribute_slot(const Param& param, const Constant& attribute) {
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

void* Slots::list_slot(const void* items, size_t count) {
  return storage_.make(oarlock_list{sizeof(oarlock_list), items, static_cast<int64_t>(count)});
}

Frame::Frame(const Graph& graph)
    : tensors(graph.value_count),
      buffers(graph.value_count),
      slots_(graph, tensors.data(), tensors.data()) {
  for (const Weight& weight : graph.weights) tensors[weight.value] = tensor_of(weight.array);
}

Frame::~Frame() = default;

void Frame::end_run() {
  arena_.end_run();
  if (device) device->end_run();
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
