// Runs a graph. It knows no op by name, and nothing of Python.
#pragma once

#include "runtime/core/planner.h"

namespace oarlock::runtime {

// An output, which owns its data.
struct Result {
  Array array;
  Buffer buffer;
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
};

// All of it is thread-safe. A run that throws leaves it as it was.
class Executor {
 public:
  // `threads` caps its share of the pool. Nodes that read constants alone run here.
  Executor(const Engine& engine, Graph graph, int threads);

  const Graph& graph() const { return program_.graph; }

  // The feeds are in the order of the graph's inputs, and are only read.
  std::vector<Result> run(const std::vector<Array>& feeds, const RunOptions& options);

  // The dtype and shape of each value, as far as those of the feeds decide them; kAny for the rest.
  // The feeds need no data.
  std::vector<Array> describe(const std::vector<Array>& feeds);

  size_t cached_plans() { return plans_.size(); }

 private:
  class Lease;

  int threads() const { return std::min(threads_, program_.engine.num_threads()); }
  void feed(Frame& frame, const std::vector<Array>& feeds) const;
  std::shared_ptr<const Plan> find_plan(const Segment& segment, uint64_t before, Frame& frame,
                                        Clock::time_point deadline);
  void execute(const Plan& plan, Frame& frame, const RunOptions& options) const;
  std::vector<Result> take_results(Frame& frame) const;

  Program program_;
  const int threads_;
  PlanCache plans_;
  std::shared_ptr<const Plan> constants_;
  std::mutex frames_mutex_;
  std::vector<std::unique_ptr<Frame>> idle_frames_;
};

}  // namespace oarlock::runtime
