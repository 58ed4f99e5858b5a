// What the program found, as text or as JSON.
#pragma once

#include "runtime/bench/tuner.h"

namespace oarlock::bench {

struct NamedShape {
  std::string name, dtype;
  std::vector<int64_t> shape;
};

struct NodeTime {
  std::string node, op, variant;
  double seconds = 0;  // in a run, on average
};

struct Report {
  std::string model, target, tuning_file;
  int threads = 0;
  std::vector<NamedShape> inputs, outputs;
  double load_seconds = 0, first_run_seconds = 0;
  std::vector<double> seconds;  // of each timed run
  int64_t peak_memory_bytes = 0;
  std::vector<NodeTime> profile;
  std::vector<TunedCall> tuned;
};

void print_tuned(const TunedCall& call);
void print_text(const Report& report);
void print_json(const Report& report);
void print_json_error(const std::string& message);

}  // namespace oarlock::bench
