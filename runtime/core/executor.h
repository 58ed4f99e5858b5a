// Runs a graph. It knows no op by name, and nothing of Python.
#pragma once

#include "runtime/core/planner.h"

namespace oarlock::runtime {

// An output, which owns its data.
struct Result {
  Array array;
  // The one for the array's side.
  Buffer buffer;
  DeviceBuffer device_buffer;
};

// One node of one run.
struct Event {
  int node;
  const Variant* variant;
  Clock::time_point start, end;
  std::vector<Array> outputs;  // without data
};

struct RunOptions {
  Clock::time_point deadline = kNever;   // tested between nodes; past it, a run throws Timeout
  std::vector<Event>* events = nullptr;  // where to record a profile
  // The caller's stream on the device. The run waits for its work, and leaves the results there.
  std::optional<void*> stream;
};

// All of it is thread-safe. A run that throws leaves it as it was.
class Executor {
 public:
  // `threads` caps its share of the pool. Nodes that read constants alone run here.
  // With a device, every node that reads a feed's data runs there if it has a kernel there.
  Executor(const Engine& engine, Graph graph, int threads, Device device = {});

  const Graph& graph() const { return program_.graph; }
  const Device& device() const { return program_.device; }

  // The feeds are in the order of the graph's inputs, and are only read. The device has done
  // all its work when this returns.
  std::vector<Result> run(const std::vector<Array>& feeds, const RunOptions& options);

  // Whether this feed, which has strides, may be given for an input. Any other must be dense.
  bool takes_strided(size_t input, const Array& feed) const {
    return program_.takes_strided(graph().inputs[input].value, feed);
  }

  // The dtype and shape of each value, as far as those of the feeds decide them; kAny for the rest.
  // The feeds need no data.
  std::vector<Array> describe(const std::vector<Array>& feeds);

  size_t cached_plans() { return plans_.size(); }
  int64_t device_copies() const { return program_.copies; }

 private:
  class Lease;

  int threads() const { return std::min(threads_, program_.engine.num_threads()); }
  void feed(Frame& frame, const std::vector<Array>& feeds) const;
  std::shared_ptr<const Plan> find_plan(const Segment& segment, uint64_t before, Frame& frame,
                                        Clock::time_point deadline);
  std::unique_ptr<Frame> make_frame() const;
  template <bool kWithDevice>
  void execute(const Plan& plan, Frame& frame, const RunOptions& options) const;
  std::vector<Result> take_results(Frame& frame, const RunOptions& options) const;

  Program program_;
  const int threads_;
  PlanCache plans_;
  std::shared_ptr<const Plan> constants_;
  core::Mutex frames_mutex_;
  std::vector<std::unique_ptr<Frame>> idle_frames_;
};

}  // namespace oarlock::runtime
