// What follows from a graph alone, whatever its shapes: when each node runs, and for how long each
// value lives.
#pragma once

#include <limits>
#include <map>

#include "runtime/core/graph.h"

namespace oarlock::runtime {

// When data becomes known: once for all, with the shapes, or in each run.
enum class Stage : uint8_t { kLoad, kPlan, kRun };

inline constexpr int kForever = std::numeric_limits<int>::max();

struct Lifetime {
  Stage stage = Stage::kLoad;
  int segment = -1;  // of the node that writes it
  int root = 0;      // the value whose memory it views, or itself
  // Whether it is a graph output, or is read in another stage or segment than its own.
  bool exported = false;
  // These three are of a root, and count its views.
  bool escapes = false;
  int last_use = -1;      // a node, or kForever
  int64_t alignment = 1;  // in bytes: the most that any node asks for
};

// Nodes whose shapes all follow from what is known before the first of them runs.
struct Segment {
  int begin = 0, end = 0;
  // What its plan depends on, besides the plan before it.
  std::vector<int> shapes;    // graph inputs, or the bounded outputs of the segment before
  std::vector<int> contents;  // `host` inputs that no plan knows
  std::vector<int> releases;  // the roots that escaped, and are read for the last time here
};

struct Schedule {
  // Both by node.
  std::vector<Stage> stages;
  std::vector<bool> shaped_by_data;  // the feeds' shapes do not decide those of its arguments

  std::vector<Lifetime> values;
  // For each value that only `strided` parameters read, those. It need not be dense.
  std::map<int, std::vector<const Param*>> strided_readers;
  std::vector<Segment> segments;  // at least one
};

// What runs before the feeds' data is known runs on the host, so a node without a form there waits.
Schedule make_schedule(const Graph& graph, const std::vector<const Definition*>& host_forms);

}  // namespace oarlock::runtime
