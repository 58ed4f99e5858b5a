#include "runtime/core/planner.h"

#include <algorithm>
#include <unordered_set>

#include "runtime/core/device_frame.h"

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
      if (action != kStep || !add_device_step(index)) add_on_host(index, action);
    } catch (const Error& error) {
      program_.blame(index, error);
    }
    release_dead(index);
  }

  std::shared_ptr<Plan> finish() {
    for (Side side : {kHost, kDevice}) plan_->arena_bytes[side] = layouts_[side].bytes();
    plan_->bytes += sizeof(Plan) + plan_->steps.capacity() * sizeof(Step) +
                    plan_->placements.capacity() * sizeof(Placement) +
                    plan_->known.capacity() * sizeof(plan_->known[0]);
    return std::move(plan_);
  }

 private:
  void add_on_host(int index, Action action) {
    Call call(program_.graph.nodes[index].op.definition());
    infer(index, call);
    if (action == kCompute) compute(index, call);
    if (action == kStep) add_step(index, call, choose(index, call));
  }

  // False if the node is left to the host: the device has no kernel for it, or for its dtypes.
  bool add_device_step(int index) {
    const Definition* form = program_.forms[kDevice][index];
    if (!form || form->is_view()) return false;
    Call call(*form);
    call.device = frame_.device->queue.device();
    Choice choice;
    try {
      infer(index, call);
      choice = choose(index, call);
    } catch (const Error& error) {
      if (error.fault == Fault::kType && program_.forms[kHost][index]) return false;
      throw;
    }
    add_step(index, call, choice);
    return true;
  }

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
      const int64_t alignment = lives_[value].alignment;
      if (const int viewed = call.schema.params[param].view; viewed >= 0) {
        tensor.data = frame_.tensors[only_value(node, viewed)].data;
      } else if (lives_[value].escapes) {
        tensor.data = plan_->buffers.emplace_back(allocate(tensor.bytes(), alignment)).get();
        plan_->bytes += tensor.bytes();
      } else {
        tensor.data = (temporaries_[value] = allocate(tensor.bytes(), alignment)).get();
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
      if (!choice.prepare || !program_.constant_operands(index, *choice.prepare)) continue;
      const bool same_knobs = variant.knob_names == usual.variant->knob_names &&
                              variant.knob_values == usual.variant->knob_values;
      if (same_knobs) choice.knobs = usual.knobs;
      return choice;
    }
    return usual;
  }

  void add_step(int index, Call& call, const Choice& choice) {
    const Node& node = program_.graph.nodes[index];
    const Side side = side_of(choice.device);
    const auto side_for = [&](size_t param) {
      return call.schema.params[param].host ? kHost : side;
    };
    Step step{index, 0,        0,      choice.kernel && engine_.has_work(call),
              false, &call.op, choice, nullptr};
    if (step.runs && frame_.device) {
      node.for_inputs([&](size_t param, int value) {
        if (reads_data(choice, call.schema, param))
          step.transfer_count += bring(value, side_for(param));
      });
    }
    if (step.runs && choice.prepare) {
      void* const* slots = side == kHost ? frame_.slots(index) : frame_.device->slots(index);
      step.prepared = program_.prepared(index, choice, slots);
    }
    node.for_outputs([&](size_t param, int value) {
      const Param& declared = call.schema.params[param];
      plan_->placements.push_back(place(index, declared, value, side));
      step.shrinks |= declared.bounded;
      ++step.output_count;
    });
    plan_->steps.push_back(step);
  }

  static bool reads_data(const Choice& choice, const Schema& schema, size_t param) {
    if (schema.params[param].kind == Kind::kShape) return false;
    return choice.prepare || !(choice.kernel->unread >> param & 1);
  }

  // Sees that a value's data is on one side. True if each run has to copy it there for that.
  bool bring(int value, Side side) {
    const int root = lives_[value].root;
    const Tensor& tensor = frame_.tensors[value];
    if (lives_[root].stage != Stage::kRun) {
      if (side == kDevice && uploaded_.insert(root).second) upload(root, tensor);
      return false;
    }
    const auto home = homes_.find(root);
    const bool is_there =
        home == homes_.end() ? frame_.device->holds(root, side) : home->second == side;
    if (is_there || blocks_[side].count(root)) return false;
    const Layout::Block block = blocks_[side][root] = take_block(root, tensor, side);
    plan_->placements.push_back({tensor, root, Placement::kArena, side, block.offset});
    return true;
  }

  void upload(int root, const Tensor& tensor) {
    const Queue& queue = frame_.device->queue;
    void* data;
    if (lives_[root].stage == Stage::kLoad) {
      data = program_.upload(root, tensor, queue);
    } else {
      data = plan_->device_buffers.emplace_back(queue.upload(tensor.data, tensor.bytes())).get();
      plan_->bytes += tensor.bytes();
    }
    plan_->uploaded.emplace_back(root, data);
    frame_.device->set_constant(root, data);
  }

  Placement place(int index, const Param& param, int value, Side side) {
    const Node& node = program_.graph.nodes[index];
    const Tensor& tensor = frame_.tensors[value];
    if (param.view >= 0)
      return {tensor, value, Placement::kView, kHost, only_value(node, param.view)};
    if (frame_.device) homes_.emplace(value, side);
    if (lives_[value].escapes) return {tensor, value, Placement::kOwnBuffer, side, 0};
    Layout::Block block;
    if (can_overwrite(index, param.reuses, value, side)) {
      block = blocks_[side].extract(lives_[only_value(node, param.reuses)].root).mapped();
    } else {
      block = take_block(value, tensor, side);
    }
    blocks_[side].emplace(value, block);
    return {tensor, value, Placement::kArena, side, block.offset};
  }

  Layout::Block take_block(int root, const Tensor& tensor, Side side) {
    plan_->arena_alignment = std::max(plan_->arena_alignment, lives_[root].alignment);
    return layouts_[side].take(tensor.bytes(), lives_[root].alignment);
  }

  // An output may take the place of an input of its own size that nothing else reads any more.
  bool can_overwrite(int index, int param, int written, Side side) const {
    const Node& node = program_.graph.nodes[index];
    if (param < 0 || !node.arguments[param].values) return false;
    const Tensor& input = frame_.tensors[only_value(node, param)];
    const Tensor& output = frame_.tensors[written];
    const int root = lives_[only_value(node, param)].root;
    int uses = 0;
    const auto count = [&](size_t, int value) { uses += lives_[value].root == root; };
    node.for_inputs(count);
    node.for_outputs(count);
    return uses == 1 && lives_[root].last_use == index && blocks_[side].count(root) &&
           lives_[written].alignment <= std::max(lives_[root].alignment, kLeastAlignment) &&
           input.count == output.count && input.bytes() == output.bytes();
  }

  void release_dead(int index) {
    const auto release = [&](size_t, int value) {
      const int root = lives_[value].root;
      if (lives_[root].last_use != index) return;
      temporaries_.erase(root);
      for (Side side : {kHost, kDevice}) {
        if (const auto held = blocks_[side].extract(root)) layouts_[side].give_back(held.mapped());
      }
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
  Layout layouts_[2];  // by side
  // All by root.
  std::unordered_map<int, Layout::Block> blocks_[2];
  std::unordered_map<int, Buffer> temporaries_;
  std::unordered_map<int, Side> homes_;  // where this plan writes it
  std::unordered_set<int> uploaded_;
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
