#include "runtime/core/executor.h"

#include <cstring>

#include "runtime/core/device_frame.h"

namespace oarlock::runtime {
namespace {

constexpr size_t kPlansPerSegment = 128;
constexpr size_t kMostIdleFrames = 64;

Array describe_tensor(const Tensor& tensor) {
  return {tensor.type, {tensor.shape, tensor.shape + tensor.rank}, nullptr};
}

bool fits(const std::vector<int64_t>& shape, const std::vector<int64_t>& declared) {
  return std::equal(shape.begin(), shape.end(), declared.begin(), declared.end(),
                    [](int64_t dim, int64_t wanted) { return wanted < 0 || dim == wanted; });
}

template <class T>
void append(std::string& key, const T* items, size_t count = 1) {
  key.append(reinterpret_cast<const char*>(items), count * sizeof(T));
}

}  // namespace

// A frame, for the length of one run.
class Executor::Lease {
 public:
  explicit Lease(Executor& executor) : executor_(executor) {
    {
      const std::lock_guard lock(executor.frames_mutex_);
      if (!executor.idle_frames_.empty()) {
        frame_ = std::move(executor.idle_frames_.back());
        executor.idle_frames_.pop_back();
        return;
      }
    }
    frame_ = executor.make_frame();
    for (const auto& [value, tensor] : executor.constants_->known) frame_->tensors[value] = tensor;
  }

  ~Lease() {
    if (std::uncaught_exceptions() > exceptions_) {
      if (frame_->device) frame_->device->abandon();
      for (Buffer& buffer : frame_->buffers) buffer.reset();
    }
    frame_->end_run();
    const std::lock_guard lock(executor_.frames_mutex_);
    if (executor_.idle_frames_.size() < kMostIdleFrames) {
      executor_.idle_frames_.push_back(std::move(frame_));
    }
  }

  Frame& frame() const { return *frame_; }

  // The frame points into these, whatever the cache drops meanwhile.
  std::vector<std::shared_ptr<const Plan>> plans;

 private:
  Executor& executor_;
  std::unique_ptr<Frame> frame_;
  const int exceptions_ = std::uncaught_exceptions();
};

Executor::Executor(const Engine& engine, Graph graph, int threads, Device device)
    : program_(engine, std::move(graph), device),
      threads_(threads),
      plans_(kPlansPerSegment * program_.schedule.segments.size()) {
  idle_frames_.reserve(kMostIdleFrames);  // a lease cannot throw as it ends
  Frame& frame = *idle_frames_.emplace_back(make_frame());
  constants_ = fold_constants(program_, frame, this->threads());
}

std::unique_ptr<Frame> Executor::make_frame() const {
  auto frame = std::make_unique<Frame>(graph());
  for (const Program::Fitted& weight : program_.fitted_weights()) {
    frame->tensors[weight.value] = tensor_of(weight.array);
  }
  if (side_of(device()) == kDevice) frame->device = std::make_unique<DeviceFrame>(program_, *frame);
  return frame;
}

std::vector<Result> Executor::run(const std::vector<Array>& feeds, const RunOptions& options) {
  Lease lease(*this);
  Frame& frame = lease.frame();
  DeviceFrame* const device = frame.device.get();
  feed(frame, feeds);
  if (device && options.stream) device->queue.wait_for(*options.stream);
  for (const Segment& segment : program_.schedule.segments) {
    const uint64_t before = lease.plans.empty() ? 0 : lease.plans.back()->id;
    const Plan& plan =
        *lease.plans.emplace_back(find_plan(segment, before, frame, options.deadline));
    device ? execute<true>(plan, frame, options) : execute<false>(plan, frame, options);
    for (int value : segment.releases) {
      frame.buffers[value].reset();
      if (device) device->release(value);
    }
  }
  return take_results(frame, options);
}

void Executor::feed(Frame& frame, const std::vector<Array>& feeds) const {
  const std::vector<Input>& inputs = graph().inputs;
  if (feeds.size() != inputs.size()) {
    fail(Fault::kValue, "got ", feeds.size(), " inputs, expected ", inputs.size());
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Input& input = inputs[i];
    const Tensor& tensor = frame.tensors[input.value] = tensor_of(feeds[i]);
    if (input.dtype != DType::kAny && tensor.type != input.dtype) {
      fail(Fault::kType, "the input ", input.name, " has dtype ", info(tensor.type).numpy_name,
           ", expected ", info(input.dtype).numpy_name);
    }
    if (input.shape && !fits(feeds[i].shape, *input.shape)) {
      fail(Fault::kValue, "the input ", input.name, " has shape ", format_shape(tensor.dims()),
           ", expected ", input.shape_text);
    }
    if (tensor.rank > OARLOCK_MAX_RANK) {
      fail(Fault::kValue, "the input ", input.name, " has ", tensor.rank,
           " dims, expected at most ", OARLOCK_MAX_RANK);
    }
    if (frame.device) frame.device->feed(input.value, feeds[i].side);
  }
}

std::shared_ptr<const Plan> Executor::find_plan(const Segment& segment, uint64_t before,
                                                Frame& frame, Clock::time_point deadline) {
  const int threads = this->threads();
  const uint64_t head[] = {before, static_cast<uint64_t>(threads),
                           program_.engine.tuning_generation};
  std::string key;
  append(key, head, std::size(head));
  for (int value : segment.shapes) {
    const Tensor& tensor = frame.tensors[value];
    append(key, &tensor.type);
    append(key, &tensor.rank);
    append(key, tensor.shape, tensor.rank);
    if (frame.device) key += frame.device->holds(value, kDevice);
  }
  for (int value : segment.contents) {
    if (frame.device) frame.device->fetch(value);
    const Tensor& tensor = frame.tensors[value];
    append(key, static_cast<const char*>(tensor.data), tensor.bytes());
  }
  if (std::shared_ptr<const Plan> plan = plans_.find(key)) return plan;
  // No lock is held: planning may call Python, or build a tuned target.
  return plans_.add(std::move(key), plan_segment(program_, segment, frame, threads, deadline));
}

template <bool kWithDevice>
void Executor::execute(const Plan& plan, Frame& frame, const RunOptions& options) const {
  const Engine& engine = program_.engine;
  Tensor* const tensors = frame.tensors.data();
  for (const auto& [value, tensor] : plan.known) tensors[value] = tensor;
  std::byte* const arena = frame.arena(plan.arena_bytes[kHost], plan.arena_alignment);
  DeviceFrame* const device = frame.device.get();
  if (kWithDevice) device->begin(plan);
  // Queueing a node takes no time, so the clock means nothing unless each is waited for.
  const bool waits = kWithDevice && (options.events || options.deadline != kNever);
  const Placement* next = plan.placements.data();
  for (const Step& step : plan.steps) {
    program_.check_deadline(step.node, options.deadline);
    const Clock::time_point start = options.events ? Clock::now() : Clock::time_point();
    try {
      for (int i = 0; kWithDevice && i < step.transfer_count; ++i) device->transfer(*next++, arena);
      for (const Placement* last = next + step.output_count; next != last; ++next) {
        Tensor& tensor = tensors[next->value] = next->tensor;
        if (kWithDevice) device->place(*next);
        if (kWithDevice && next->side == kDevice) continue;
        if (next->where == Placement::kArena) {
          tensor.data = arena + next->at;
        } else if (next->where == Placement::kView) {
          tensor.data = tensors[next->at].data;
        } else {
          const int64_t alignment = program_.schedule.values[next->value].alignment;
          tensor.data = (frame.buffers[next->value] = allocate(tensor.bytes(), alignment)).get();
        }
      }
      if (kWithDevice && step.runs) {
        device->launch(step);
        if (waits) device->queue.wait();
      } else if (step.runs) {
        engine.launch(*step.op, step.choice, frame.slots(step.node), step.prepared,
                      engine.services);
      }
      if (step.shrinks) frame.shrink_outputs(graph().nodes[step.node], step.runs);
    } catch (const Error& error) {
      program_.blame(step.node, error);
    }
    if (!options.events) continue;
    Event event{step.node, step.choice.variant, start, Clock::now(), {}};
    graph().nodes[step.node].for_outputs(
        [&](size_t, int value) { event.outputs.push_back(describe_tensor(tensors[value])); });
    options.events->push_back(std::move(event));
  }
}

// An output takes its buffer along. One that views a feed, a constant or another output is copied.
std::vector<Result> Executor::take_results(Frame& frame, const RunOptions& options) const {
  std::vector<Result> results;
  results.reserve(graph().outputs.size());
  DeviceFrame* const device = frame.device.get();
  for (int value : graph().outputs) {
    const Tensor& tensor = frame.tensors[value];
    Result& result = results.emplace_back();
    result.array = describe_tensor(tensor);
    if (device && options.stream) {
      result.device_buffer = device->take(value);
      result.array.data = result.device_buffer.get();
      result.array.side = kDevice;
      continue;
    }
    if (device) device->fetch(value);
    result.buffer = std::move(frame.buffers[program_.schedule.values[value].root]);
    if (!result.buffer) {
      result.buffer = allocate(tensor.bytes());
      if (tensor.count) std::memcpy(result.buffer.get(), tensor.data, tensor.bytes());
    }
    result.array.data = result.buffer.get();
  }
  if (!device) return results;
  device->queue.wait();
  for (Result& result : results) {
    result.device_buffer.get_deleter().device.stream = options.stream.value_or(nullptr);
  }
  return results;
}

std::vector<Array> Executor::describe(const std::vector<Array>& feeds) {
  const Lease lease(*this);
  Frame& frame = lease.frame();
  feed(frame, feeds);
  const std::shared_ptr<const Plan> plan = plan_shapes(program_, frame, threads());
  std::vector<Array> values(graph().value_count);
  for (size_t index = 0; index < graph().nodes.size(); ++index) {
    if (program_.schedule.shaped_by_data[index]) continue;
    const Node& node = graph().nodes[index];
    node.for_outputs([&](size_t param, int value) {
      const Stage stage = program_.schedule.stages[index];
      Array& array = values[value] = describe_tensor(frame.tensors[value]);
      if (stage == Stage::kRun && node.schema().params[param].bounded) array.shape[0] = -1;
    });
  }
  return values;
}

}  // namespace oarlock::runtime
