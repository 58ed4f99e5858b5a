#include "runtime/core/program.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "core/layout.h"
#include "runtime/core/frame.h"

namespace oarlock::runtime {
namespace {

std::vector<const Definition*> forms_on(const Engine& engine, const Graph& graph, DeviceKind kind) {
  std::vector<const Definition*> forms;
  for (const Node& node : graph.nodes) forms.push_back(engine.on_device(node.op, kind));
  return forms;
}

}  // namespace

Program::Program(const Engine& engine, Graph given, Device device)
    : engine(engine),
      graph(std::move(given)),
      device(device),
      forms{forms_on(engine, graph, DeviceKind::kCpu),
            side_of(device) == kDevice ? forms_on(engine, graph, device.kind)
                                       : std::vector<const Definition*>(graph.nodes.size())},
      schedule(make_schedule(graph, forms[kHost])),
      weights_(graph.value_count),
      kept_(graph.nodes.size()) {
  for (const Weight& weight : graph.weights) {
    weights_[weight.value] = &weight;
    if (side_of(device) == kHost) fit_weight(weight);
  }
}

// Copies to and from a device are dense.
const std::vector<const Param*>* Program::strided_readers(int value) const {
  const auto found = schedule.strided_readers.find(value);
  const bool has_any = found != schedule.strided_readers.end() && side_of(device) == kHost;
  return has_any ? &found->second : nullptr;
}

bool Program::takes_strided(int value, const Array& array) const {
  const std::vector<const Param*>* readers = strided_readers(value);
  const auto takes = [&](const Param* param) { return fits(*param, tensor_of(array)); };
  return readers && std::all_of(readers->begin(), readers->end(), takes);
}

void Program::fit_weight(const Weight& weight) {
  const int64_t alignment = schedule.values[weight.value].alignment;
  if (alignment == 1) return;
  Param wanted;
  wanted.alignment = alignment;
  if (strided_readers(weight.value)) wanted.strided = Strided::kRows;
  const Tensor tensor = tensor_of(weight.array);
  if (fits(wanted, tensor)) return;

  const Rows rows = rows_of_copy(wanted, tensor);
  Fitted& copy = fitted_.emplace_back(
      Fitted{weight.value, weight.array, allocate(rows.count * rows.pitch_bytes, alignment)});
  copy.array.data = copy.memory.get();
  for (int64_t row = 0; row < rows.count; ++row) {
    std::memcpy(copy.memory.get() + row * rows.pitch_bytes,
                static_cast<const std::byte*>(tensor.data) + row * rows.bytes, rows.bytes);
  }
  if (rows.count > 1) {
    copy.array.strides.resize(tensor.rank);
    kernel_strides(wanted, tensor, copy.array.strides.data(), /*padded=*/true);
  }
  drop_pages(weight.value);
}

std::optional<std::vector<int>> Program::constant_operands(int node,
                                                           const Function& prepare) const {
  std::vector<int> operands;
  for (int param : prepare.passed) {
    const auto& values = graph.nodes[node].arguments[param].values;
    if (values) operands.insert(operands.end(), values->begin(), values->end());
  }
  for (int value : operands) {
    if (schedule.values[value].stage != Stage::kLoad) return std::nullopt;
  }
  return operands;
}

const Prepared* Program::prepared(int index, const Choice& choice, void* const* slots) {
  const auto operands = choice.prepare ? constant_operands(index, *choice.prepare) : std::nullopt;
  if (!operands) return nullptr;
  const Definition& op = *forms[side_of(choice.device)][index];
  // A prepare function may read knobs, and the tuned ones differ from shape to shape.
  std::vector<int64_t> knobs(choice.knobs, choice.knobs + choice.variant->knob_names.size());
  const std::lock_guard lock(preparing_);
  for (const Kept& kept : kept_[index]) {
    if (kept.function == choice.prepare && kept.knobs == knobs) return &kept.prepared;
  }
  Kept fresh{choice.prepare, std::move(knobs), engine.prepare(op, choice, slots)};
  for (int value : *operands) drop_pages(value);
  const std::lock_guard adding(adding_);
  return &kept_[index].emplace_back(std::move(fresh)).prepared;
}

void* Program::upload(int root, const Tensor& tensor, const Queue& queue) {
  const std::lock_guard lock(preparing_);
  if (const auto found = uploaded_.find(root); found != uploaded_.end()) return found->second.get();
  DeviceBuffer fresh = queue.upload(tensor.data, tensor.bytes());
  drop_pages(root);
  const std::lock_guard adding(adding_);
  return uploaded_.emplace(root, std::move(fresh)).first->second.get();
}

// Kernels seldom read a weight once it is packed or uploaded, so it need not count as resident
// twice.
void Program::drop_pages(int value) const {
  const Weight* weight = weights_[schedule.values[value].root];
  if (!weight || !weight->mapped) return;
  const uintptr_t page = sysconf(_SC_PAGESIZE);
  const uintptr_t start = reinterpret_cast<uintptr_t>(weight->array.data);
  const uintptr_t first = (start + page - 1) / page * page;
  const uintptr_t last = (start + tensor_of(weight->array).bytes()) / page * page;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_DONTNEED);
}

void Program::time_out(int node) const {
  throw Timeout(concat("the run passed its timeout before node ", graph.nodes[node].name, ", ",
                       node + 1, " of ", graph.nodes.size()));
}

void Program::blame(int node, const Error& error) const {
  fail(error.fault, "node ", graph.nodes[node].name, ": ", error.what());
}

}  // namespace oarlock::runtime
