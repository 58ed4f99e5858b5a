#include "runtime/core/schedule.h"

#include <algorithm>

namespace oarlock::runtime {
namespace {

// Whether the op needs no more of this input than its shape and dtype.
bool leaves_unread(const Definition& op, size_t param) {
  const Param& declared = op.schema.params[param];
  if (declared.kind == Kind::kShape) return true;
  if (declared.host) return false;
  for (const Param& output : op.schema.params) {
    if (output.view == static_cast<int>(param)) return false;
  }
  for (const Variant& variant : op.variants) {
    if (!variant.prepares.empty()) return false;
    for (const Function& kernel : variant.kernels) {
      if (!(kernel.unread >> param & 1)) return false;
    }
  }
  return true;
}

class Scheduler {
 public:
  Scheduler(const Graph& graph, const std::vector<const Definition*>& host_forms)
      : graph_(graph),
        host_forms_(host_forms),
        is_bounded_(graph.value_count),
        is_keyed_(graph.value_count),
        follows_data_(graph.value_count) {
    values().resize(graph.value_count);
    for (int value = 0; value < graph.value_count; ++value) values()[value].root = value;
    schedule_.segments.emplace_back();
    for (const Input& input : graph.inputs) {
      values()[input.value].stage = Stage::kRun;
      schedule_.segments[0].shapes.push_back(input.value);
    }
  }

  Schedule run() && {
    const int count = static_cast<int>(graph_.nodes.size());
    for (int index = 0; index < count; ++index) add(index);
    schedule_.segments.back().end = count;
    for (int value : graph_.outputs) read(value, kForever, /*elsewhere=*/true);
    list_releases();
    gather_layouts();
    return std::move(schedule_);
  }

 private:
  std::vector<Lifetime>& values() { return schedule_.values; }
  int current() const { return static_cast<int>(schedule_.segments.size()) - 1; }

  bool shapes_need_contents(const Node& node, size_t param, int value) {
    return node.op.definition().shape && node.schema().params[param].host &&
           values()[value].stage == Stage::kRun;
  }

  void add(int index) {
    const Node& node = graph_.nodes[index];
    Stage stage = host_forms_[index] ? Stage::kLoad : Stage::kRun;
    bool waits = false, shaped_by_data = false;
    node.for_inputs([&](size_t param, int value) {
      const Lifetime& input = values()[value];
      const Stage latest = leaves_unread(node.op.definition(), param) ? Stage::kPlan : Stage::kRun;
      stage = std::max(stage, std::min(input.stage, latest));
      const bool needs_data = is_bounded_[value] || shapes_need_contents(node, param, value);
      waits |= needs_data && input.segment == current();
      shaped_by_data |= needs_data || follows_data_[value];
    });
    if (waits) start_segment(index);
    schedule_.stages.push_back(stage);
    schedule_.shaped_by_data.push_back(shaped_by_data);

    node.for_inputs([&](size_t param, int value) {
      const Lifetime& input = values()[value];
      if (shapes_need_contents(node, param, value) && !is_keyed_[value]) {
        is_keyed_[value] = true;
        schedule_.segments.back().contents.push_back(value);
      }
      if (input.stage > stage) return;  // its shape outlives its data
      const bool same_segment = stage == Stage::kLoad || input.segment == current();
      read(value, index, input.stage != stage || !same_segment);
    });
    node.for_outputs([&](size_t param, int value) {
      const Param& declared = node.schema().params[param];
      Lifetime& output = values()[value];
      output.stage = stage;
      output.segment = current();
      output.last_use = index;
      if (declared.view >= 0) {
        output.root = values()[node.arguments[declared.view].values->front()].root;
      }
      follows_data_[value] = shaped_by_data;
      is_bounded_[value] = declared.bounded && stage == Stage::kRun;
      if (is_bounded_[value]) bounded_.push_back(value);
    });
  }

  void start_segment(int index) {
    schedule_.segments.back().end = index;
    Segment& next = schedule_.segments.emplace_back();
    next.begin = index;
    next.shapes.swap(bounded_);
  }

  void read(int value, int node, bool elsewhere) {
    Lifetime& root = values()[values()[value].root];
    values()[value].exported |= elsewhere;
    root.escapes |= elsewhere;
    root.last_use = std::max(root.last_use, node);
  }

  void list_releases() {
    std::vector<Segment>& segments = schedule_.segments;
    for (int value = 0; value < graph_.value_count; ++value) {
      const Lifetime& life = values()[value];
      if (life.stage != Stage::kRun || !life.escapes || life.last_use == kForever) continue;
      const auto last =
          std::partition_point(segments.begin(), segments.end(),
                               [&](const Segment& s) { return s.end <= life.last_use; });
      last->releases.push_back(value);
    }
  }

  void gather_layouts() {
    std::vector<int> dense = graph_.outputs;
    for (const Node& node : graph_.nodes) {
      const auto align = [&](size_t param, int value) {
        int64_t& alignment = values()[values()[value].root].alignment;
        alignment = std::max<int64_t>(alignment, node.schema().params[param].alignment);
      };
      node.for_outputs(align);
      node.for_inputs([&](size_t param, int value) {
        const Param& declared = node.schema().params[param];
        align(param, value);
        if (declared.strided != Strided::kNo) {
          schedule_.strided_readers[value].push_back(&declared);
        } else if (declared.kind != Kind::kShape) {
          dense.push_back(value);
        }
      });
    }
    for (int value : dense) schedule_.strided_readers.erase(value);
  }

  const Graph& graph_;
  const std::vector<const Definition*>& host_forms_;
  Schedule schedule_;
  std::vector<bool> is_bounded_, is_keyed_, follows_data_;  // by value
  std::vector<int> bounded_;                                // of the current segment
};

}  // namespace

Schedule make_schedule(const Graph& graph, const std::vector<const Definition*>& host_forms) {
  return Scheduler(graph, host_forms).run();
}

}  // namespace oarlock::runtime
