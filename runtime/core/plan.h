// What one segment does at one set of shapes, and a bounded cache of such plans.
#pragma once

#include <list>
#include <string_view>
#include <unordered_map>

#include "core/invoke.h"
#include "core/locks.h"
#include "runtime/core/graph.h"
#include "runtime/core/memory.h"
#include "runtime/core/queue.h"

namespace oarlock::runtime {

// An output of a step, or a copy of the root of an input, and where its data goes.
struct Placement {
  enum Where : uint8_t { kArena, kOwnBuffer, kView };
  Tensor tensor;
  int value;
  Where where;
  Side side;
  int64_t at;  // the offset in the arena, or the value that it views
};

struct Step {
  int node;
  // It takes the next so many placements: first the copies from one side to the other.
  int transfer_count, output_count;
  bool runs;  // views and empty outputs need no kernel
  bool shrinks;
  const Definition* op;
  Choice choice;
  const Prepared* prepared;  // null unless it is kept between runs
};

// It never changes once it is made, so any number of runs may share it.
struct Plan {
  uint64_t id = 0;
  std::vector<std::pair<int, Tensor>> known;  // what planning computed, for others to read
  std::vector<Step> steps;
  std::vector<Placement> placements;
  int64_t arena_bytes[2] = {};  // by side
  int64_t arena_alignment = kLeastAlignment;
  std::vector<std::pair<int, void*>> uploaded;  // by root: the constants that the device reads

  Arena shapes;
  std::vector<Buffer> buffers;               // of `known`
  std::vector<DeviceBuffer> device_buffers;  // of `uploaded`, but for those of the program
  int64_t bytes = 0;                         // that it holds, roughly
};

// Drops the least recently used. Thread-safe.
class PlanCache {
 public:
  explicit PlanCache(size_t most_plans) : most_plans_(most_plans) {}

  std::shared_ptr<const Plan> find(std::string_view key);
  // Gives the plan its id. If another thread was first with this key, returns that one's plan.
  std::shared_ptr<const Plan> add(std::string key, std::shared_ptr<Plan> plan);
  size_t size();

 private:
  static constexpr int64_t kMostBytes = int64_t{64} << 20;

  struct Entry {
    std::string key;
    std::shared_ptr<const Plan> plan;

    int64_t bytes() const { return plan->bytes + static_cast<int64_t>(key.size()); }
  };

  const size_t most_plans_;
  core::Mutex mutex_;
  std::list<Entry> entries_;  // the latest first
  std::unordered_map<std::string_view, std::list<Entry>::iterator> by_key_;
  int64_t bytes_ = 0;
  uint64_t last_id_ = 0;
};

}  // namespace oarlock::runtime
