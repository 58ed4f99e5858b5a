// One node's call on one set of arguments, as the tuner verifies and times it.
#pragma once

#include "runtime/core/frame.h"
#include "runtime/core/program.h"

namespace oarlock::bench {

// In the order of kVerdicts.
enum class Verdict { kOk, kWrong, kError, kCrash, kHang };
inline constexpr const char* kVerdicts[] = {"ok", "wrong", "error", "crash", "hang"};

struct Screening {
  Verdict verdict;
  double seconds;
};

class Runner {
 public:
  // `inputs` are the node's slots, with their data.
  Runner(const runtime::Program& program, int node, void* const* inputs);

  const core::Op& op;
  core::Call call;

  // Whether a graph would run its prepare function once, and not in every call.
  bool prepares_once(const core::Choice& choice) const;

  // Runs the choice whose outputs all others must have.
  void set_reference(const core::Choice& choice);

  // These run a choice in a child process: it may crash, hang or write anywhere.
  // Whether it returns at all, in about the time that `other` gives its own choices.
  bool returns(const core::Choice& choice, const Runner& other);
  Verdict verify(const core::Choice& choice);
  // Verifies it, and takes a sample.
  Screening screen(const core::Choice& choice);

  // A choice that can be timed as a graph runs it.
  struct Ready {
    core::Choice choice;
    std::optional<core::Prepared> kept;
  };
  Ready make_ready(const core::Choice& choice) const;
  // The median seconds of the calls in a millisecond or more, after a warm-up call.
  double sample(const Ready& ready);

 private:
  struct Output {
    core::Tensor* tensor;
    bool bounded;
    runtime::Buffer memory;
    std::string expected;
  };

  void launch(const Ready& ready);
  void launch_poisoned(const Ready& ready, char poison);
  bool is_right(const Ready& ready);
  size_t hash_inputs() const;

  const runtime::Program& program_;
  const int node_;
  std::vector<Output> outputs_;
  double reference_seconds_ = 0;
};

// Whether other programs keep that many threads from having a core each, twice in a row.
bool is_busy(int threads);

double seconds_since(runtime::Clock::time_point start);

}  // namespace oarlock::bench
