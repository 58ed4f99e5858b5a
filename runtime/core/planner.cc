#include "runtime/core/planner.h"

#include <algorithm>

namespace oarlock::runtime {
namespace {

class Planner {
 public:
  Planner(Program& program, Frame& frame, int threads)
      : program_(program),
        engine_(program.engine),
        lives_(program.schedule.values),
        frame_(frame),
        threads_(threads) {}

  enum Action { kInfer, kCompute, kStep };

  void add(int index, Action action) {
    try {
      Call call(program_.graph.nodes[index].op.definition());
      infer(index, call);
      if (action == kCompute) compute(index, call);
      if (action == kStep) add_step(index, call);
    } catch (const Error& error) {
      program_.blame(index, error);
    }
    release_dead(index);
  }

  std::shared_ptr<Plan> finish() {
    plan_->arena_bytes = layout_.bytes();
    plan_->bytes += sizeof(Plan) + plan_->steps.capacity() * sizeof(Step) +
                    plan_->placements.capacity() * sizeof(Placement) +
                    plan_->known.capacity() * sizeof(plan_->known[0]);
    return std::move(plan_);
  }

 private:
  // Leaves the outputs in the frame, without data.
  void infer(int index, Call& call) {
    const Node& node = program_.graph.nodes[index];
    std::copy_n(frame_.slots(index), call.schema.input_count, call.slots);
    (call.*engine_.infer)();
    for (size_t param = call.schema.input_count; param < node.arguments.size(); ++param) {
      const auto& values = node.arguments[param].values;
      if (!values) {
        call.slots[param] = nullptr;
        continue;
      }
      const Span<Tensor* const> tensors = call.tensors(param);
      if (tensors.size() != values->size()) {
        call.refuse(Fault::kValue, "gives ", tensors.count, " tensors for ",
                    call.schema.params[param].name, ", but the node names ", values->size());
      }
      for (size_t i = 0; i < values->size(); ++i) {
        keep_shape(frame_.tensors[(*values)[i]] = *tensors[i]);
      }
    }
  }

  void keep_shape(Tensor& tensor) {
    tensor.shape = plan_->shapes.copy(tensor.shape, tensor.rank);
    plan_->bytes += tensor.rank * sizeof(int64_t);
  }

  static int only_value(const Node& node, int param) {
    return node.arguments[param].values->front();
  }

  void compute(int index, Call& call) {
    const Node& node = program_.graph.nodes[index];
    node.for_outputs([&](size_t param, int value) {
      Tensor& tensor = frame_.tensors[value];
      if (const int viewed = call.schema.params[param].view; viewed >= 0) {
        tensor.data = frame_.tensors[only_value(node, viewed)].data;
      } else if (lives_[value].escapes) {
        tensor.data = plan_->buffers.emplace_back(allocate(tensor.bytes())).get();
        plan_->bytes += tensor.bytes();
      } else {
        tensor.data = (temporaries_[value] = allocate(tensor.bytes())).get();
      }
    });
    // Untuned: only this target's kernels are known to leave unread what has no data yet.
    const Choice choice = engine_.choose(node.op, call, Pin{&call.op, nullptr, {}}, threads_);
    const bool runs = choice.kernel && engine_.has_work(call);
    if (runs) engine_.launch(call.op, choice, frame_.slots(index), nullptr, engine_.services);
    frame_.shrink_outputs(node, runs);
    node.for_outputs([&](size_t param, int value) {
      if (call.schema.params[param].bounded) keep_shape(frame_.tensors[value]);
      // Every frame gets the shapes of all constants, which `plan_shapes` has to leave there.
      if (lives_[value].exported || lives_[value].stage == Stage::kLoad) {
        plan_->known.emplace_back(value, frame_.tensors[value]);
      }
    });
  }

  // As for a direct call, but for one thing that none can show, and so no tuning either: preparing
  // constants is free. A variant that does so takes the place of a `default` that does not.
  Choice choose(int index, Call& call) const {
    const Op& op = program_.graph.nodes[index].op;
    const Choice usual = engine_.choose(op, call, Pin{}, threads_);
    if (usual.variant != &call.op.variants[0] || usual.prepare) return usual;
    const auto serves = [&](const Function& function) { return function.accepts(call.dtypes); };
    for (const Variant& variant : call.op.variants) {
      if (variant.condition || variant.prepares.empty() ||
          std::none_of(variant.kernels.begin(), variant.kernels.end(), serves)) {
        continue;
      }
      Choice choice = engine_.choose(op, call, Pin{&call.op, &variant, {}}, usual.threads);
      if (!choice.prepare || !program_.picked_constants(index, *choice.prepare)) continue;
      const bool same_knobs = variant.knob_names == usual.variant->knob_names &&
                              variant.knob_values == usual.variant->knob_values;
      if (same_knobs) choice.knobs = usual.knobs;
      return choice;
    }
    return usual;
  }

  void add_step(int index, Call& call) {
    const Node& node = program_.graph.nodes[index];
    const Choice choice = choose(index, call);
    Step step{index, 0, choice.kernel && engine_.has_work(call), false, &call.op, choice, nullptr};
    if (step.runs) step.prepared = program_.prepared(index, choice, frame_.slots(index));
    node.for_outputs([&](size_t param, int value) {
      const Param& declared = call.schema.params[param];
      plan_->placements.push_back(place(index, declared, value));
      step.shrinks |= declared.bounded;
      ++step.output_count;
    });
    plan_->steps.push_back(step);
  }

  Placement place(int index, const Param& param, int value) {
    const Node& node = program_.graph.nodes[index];
    const Tensor& tensor = frame_.tensors[value];
    if (param.view >= 0) return {tensor, value, Placement::kView, only_value(node, param.view)};
    if (lives_[value].escapes) return {tensor, value, Placement::kOwnBuffer, 0};
    Layout::Block block;
    if (can_overwrite(index, param.reuses, tensor)) {
      block = blocks_.extract(lives_[only_value(node, param.reuses)].root).mapped();
    } else {
      block = layout_.take(tensor.bytes());
    }
    blocks_.emplace(value, block);
    return {tensor, value, Placement::kArena, block.offset};
  }

  // An output may take the place of an input of its own size that nothing else reads any more.
  bool can_overwrite(int index, int param, const Tensor& output) const {
    const Node& node = program_.graph.nodes[index];
    if (param < 0 || !node.arguments[param].values) return false;
    const Tensor& input = frame_.tensors[only_value(node, param)];
    const int root = lives_[only_value(node, param)].root;
    int uses = 0;
    const auto count = [&](size_t, int value) { uses += lives_[value].root == root; };
    node.for_inputs(count);
    node.for_outputs(count);
    return uses == 1 && lives_[root].last_use == index && blocks_.count(root) &&
           input.count == output.count && input.bytes() == output.bytes();
  }

  void release_dead(int index) {
    const auto release = [&](size_t, int value) {
      const int root = lives_[value].root;
      if (lives_[root].last_use != index) return;
      temporaries_.erase(root);
      if (const auto held = blocks_.extract(root)) layout_.give_back(held.mapped());
    };
    program_.graph.nodes[index].for_inputs(release);
    program_.graph.nodes[index].for_outputs(release);
  }

  Program& program_;
  const Engine& engine_;
  const std::vector<Lifetime>& lives_;
  Frame& frame_;
  const int threads_;
  std::shared_ptr<Plan> plan_ = std::make_shared<Plan>();
  Layout layout_;
  // Both by root.
  std::unordered_map<int, Layout::Block> blocks_;
  std::unordered_map<int, Buffer> temporaries_;
};

}  // namespace

std::shared_ptr<Plan> fold_constants(Program& program, Frame& frame, int threads) {
  Planner planner(program, frame, threads);
  for (size_t index = 0; index < program.graph.nodes.size(); ++index) {
    if (program.schedule.stages[index] == Stage::kLoad) planner.add(index, Planner::kCompute);
  }
  return planner.finish();
}

std::shared_ptr<Plan> plan_segment(Program& program, const Segment& segment, Frame& frame,
                                   int threads, Clock::time_point deadline) {
  Planner planner(program, frame, threads);
  for (int index = segment.begin; index < segment.end; ++index) {
    const Stage stage = program.schedule.stages[index];
    if (stage == Stage::kLoad) continue;
    program.check_deadline(index, deadline);
    planner.add(index, stage == Stage::kPlan ? Planner::kCompute : Planner::kStep);
  }
  return planner.finish();
}

std::shared_ptr<Plan> plan_shapes(Program& program, Frame& frame, int threads) {
  Planner planner(program, frame, threads);
  for (size_t index = 0; index < program.graph.nodes.size(); ++index) {
    const Stage stage = program.schedule.stages[index];
    if (stage == Stage::kLoad || program.schedule.shaped_by_data[index]) continue;
    planner.add(index, stage == Stage::kPlan ? Planner::kCompute : Planner::kInfer);
  }
  return planner.finish();
}

}  // namespace oarlock::runtime
