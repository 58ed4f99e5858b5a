// What all the plans and runs of one graph share.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <list>
#include <stdexcept>
#include <unordered_map>

#include "core/engine.h"
#include "core/locks.h"
#include "runtime/core/memory.h"
#include "runtime/core/queue.h"
#include "runtime/core/schedule.h"

namespace oarlock::runtime {

using Clock = std::chrono::steady_clock;
inline constexpr Clock::time_point kNever = Clock::time_point::max();

inline Clock::time_point deadline_after(Clock::time_point start, double seconds) {
  constexpr double kCentury = 3e9;  // and the clock cannot count three
  const std::chrono::duration<double> span(std::min(seconds, kCentury));
  return start + std::chrono::duration_cast<Clock::duration>(span);
}

struct Timeout : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Program {
 public:
  Program(const Engine& engine, Graph graph, Device device);

  const Engine& engine;
  const Graph graph;
  const Device device;
  // By side, then by node: the op's form there, or null.
  const std::vector<const Definition*> forms[2];
  const Schedule schedule;
  mutable std::atomic<int64_t> copies{0};  // that runs have made to, from or on the device

  // Whether every node that reads the value can take this array, which has strides, as it is.
  bool takes_strided(int value, const Array& array) const;

  // A weight that does not fit its readers, copied once so that no run has to.
  struct Fitted {
    int value;
    Array array;
    Buffer memory;
  };
  const std::vector<Fitted>& fitted_weights() const { return fitted_; }

  // The values that a prepare function takes, or nothing unless all are constants.
  std::optional<std::vector<int>> constant_operands(int node, const Function& prepare) const;

  // What the choice's prepare function gives, made once for the node. Null if it has none, or takes
  // something that isn't constant. Thread-safe.
  const Prepared* prepared(int node, const Choice& choice, void* const* slots);

  // The device's copy of a constant root, made once from `tensor`, which views it. Thread-safe.
  void* upload(int root, const Tensor& tensor, const Queue& queue);

  void check_deadline(int node, Clock::time_point deadline) const {
    if (deadline != kNever && Clock::now() >= deadline) time_out(node);
  }
  // Throws the error again, with the node's name before it.
  [[noreturn]] void blame(int node, const Error& error) const;

 private:
  struct Kept {
    const Function* function;
    std::vector<int64_t> knobs;
    Prepared prepared;
  };

  [[noreturn]] void time_out(int node) const;
  const std::vector<const Param*>* strided_readers(int value) const;
  void fit_weight(const Weight& weight);
  void drop_pages(int value) const;

  std::vector<const Weight*> weights_;  // by value, or null
  std::vector<Fitted> fitted_;
  core::WorkMutex preparing_;  // whoever reads or adds to the next two holds it
  core::Mutex adding_;
  std::vector<std::list<Kept>> kept_;               // by node
  std::unordered_map<int, DeviceBuffer> uploaded_;  // by root
};

}  // namespace oarlock::runtime
