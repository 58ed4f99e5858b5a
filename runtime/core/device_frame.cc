#include "runtime/core/device_frame.h"

#include <utility>

namespace oarlock::runtime {

DeviceFrame::DeviceFrame(const Program& program, Frame& frame)
    : queue(program.engine.backend_of(program.device.kind), program.device),
      program_(program),
      frame_(frame),
      tensors_(program.graph.value_count),
      buffers_(program.graph.value_count),
      held_(program.graph.value_count),
      slots_(program.graph, tensors_.data(), frame.tensors.data()) {}

void DeviceFrame::feed(int value, Side side) {
  held_[value] = 1 << side;
  if (side == kDevice) tensors_[value].data = std::exchange(frame_.tensors[value].data, nullptr);
}

void DeviceFrame::begin(const Plan& plan) {
  for (const auto& [root, data] : plan.uploaded) set_constant(root, data);
  arena_data_ = arena_.at_least(plan.arena_bytes[kDevice], plan.arena_alignment,
                                [&](int64_t bytes) { return queue.allocate(bytes); });
}

void DeviceFrame::transfer(const Placement& to, std::byte* host_arena) {
  void*& on_host = frame_.tensors[to.value].data;
  void*& on_device = tensors_[to.value].data;
  if (to.side == kDevice) {
    copy(on_device = arena_data_ + to.at, on_host, to.tensor.bytes(), Copy::kToDevice);
  } else {
    copy(on_host = host_arena + to.at, on_device, to.tensor.bytes(), Copy::kToHost);
  }
}

void DeviceFrame::place(const Placement& output) {
  held_[output.value] = 1 << output.side;
  if (output.side == kHost) return;
  DeviceBuffer& buffer = buffers_[output.value];
  if (output.where == Placement::kOwnBuffer) buffer = queue.allocate(output.tensor.bytes());
  tensors_[output.value].data = buffer ? buffer.get() : arena_data_ + output.at;
}

void* const* DeviceFrame::point(int index, Side side) {
  const Node& node = program_.graph.nodes[index];
  const auto point_at_root = [&](size_t, int value) {
    const int root = root_of(value);
    Tensor& tensor = frame_.tensors[value];
    if (program_.schedule.values[value].stage == Stage::kRun) {
      tensor.data = frame_.tensors[root].data;
    }
    void* const data = tensors_[root].data;
    (tensors_[value] = tensor).data = data;
  };
  node.for_inputs(point_at_root);
  node.for_outputs(point_at_root);
  return side == kDevice ? slots_[index] : frame_.slots(index);
}

void DeviceFrame::launch(const Step& step) {
  Choice choice = step.choice;
  const Side side = side_of(choice.device);
  if (side == kDevice) choice.device = queue.device();
  const Engine& engine = program_.engine;
  engine.launch(*step.op, choice, point(step.node, side), step.prepared, engine.services);
  if (side == kHost || !step.shrinks) return;
  program_.graph.nodes[step.node].for_outputs(
      [&](size_t, int value) { frame_.tensors[value].length = tensors_[value].length; });
}

void DeviceFrame::fetch(int value) {
  if (program_.schedule.values[value].stage != Stage::kRun) return;
  const int root = root_of(value);
  if (!holds(root, kHost)) {
    const int64_t bytes = frame_.tensors[value].bytes();
    frame_.tensors[root].data = (frame_.buffers[root] = allocate(bytes)).get();
    copy(frame_.tensors[root].data, tensors_[root].data, bytes, Copy::kToHost);
    held_[root] |= 1 << kHost;
  }
  frame_.tensors[value].data = frame_.tensors[root].data;
}

DeviceBuffer DeviceFrame::take(int value) {
  const int root = root_of(value);
  if (buffers_[root]) return std::move(buffers_[root]);
  const int64_t bytes = frame_.tensors[value].bytes();
  DeviceBuffer buffer = queue.allocate(bytes);
  if (holds(root, kDevice)) {
    copy(buffer.get(), tensors_[root].data, bytes, Copy::kWithin);
  } else {
    fetch(value);
    copy(buffer.get(), frame_.tensors[value].data, bytes, Copy::kToDevice);
  }
  return buffer;
}

void DeviceFrame::copy(void* to, const void* from, int64_t bytes, Copy way) {
  program_.copies.fetch_add(1, std::memory_order_relaxed);
  queue.copy(to, from, bytes, way);
}

void DeviceFrame::abandon() noexcept {
  try {
    queue.wait();
  } catch (const std::exception&) {
    // The run is already failing, and its own error names the node.
  }
}

void DeviceFrame::end_run() noexcept {
  for (DeviceBuffer& buffer : buffers_) buffer.reset();
  arena_.end_run();
}

}  // namespace oarlock::runtime
