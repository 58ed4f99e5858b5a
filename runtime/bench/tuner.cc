#include "runtime/bench/tuner.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <set>

#include "core/tuning_key.h"
#include "runtime/bench/ragged.h"
#include "runtime/bench/runner.h"
#include "runtime/bench/search.h"
#include "runtime/capi/model.h"

namespace oarlock::bench {
namespace {

using core::Choice;
using core::Knobs;
using core::Variant;
using runtime::Clock;

constexpr size_t kMostSettings = 1024;  // of one variant
constexpr double kScreeningShare = 0.7;
// A variant that is this much slower than the leader at its defaults has its other settings last.
constexpr double kHopeless = 2;
// A caller does the chunks of helpers that get no core, so load alone stays under this gap.
constexpr double kBusyGap = 1.5;

struct Candidate {
  Choice choice;
  const core::Definition* target;
  size_t rank;  // among its variant's; 0 has the defaults
};

// The defaults, and then the other combinations in a seeded order.
std::vector<Knobs> settings_of(const Variant& variant) {
  size_t count = 1;
  for (const auto& values : variant.knob_values) {
    count = std::min(count * values.size(), kMostSettings);
  }
  unsigned short state[3] = {1, 2, 3};
  std::set<Knobs> seen;
  std::vector<Knobs> settings;
  while (settings.size() < count) {
    Knobs knobs;
    for (size_t i = 0; i < variant.knob_names.size(); ++i) {
      const std::vector<int64_t>& values = variant.knob_values[i];
      const size_t pick = settings.empty() ? 0 : erand48(state) * values.size();
      knobs.emplace_back(variant.knob_names[i], values[pick]);
    }
    if (seen.insert(knobs).second) settings.push_back(std::move(knobs));
  }
  return settings;
}

// The cap, and each power of two below it.
std::vector<int> thread_counts(int cap) {
  std::vector<int> counts{cap};
  for (int threads = core::kMaxThreads; threads; threads /= 2) {
    if (threads < cap) counts.push_back(threads);
  }
  return counts;
}

// Nothing if the variant lacks these dtypes, or its condition fails.
std::optional<Choice> pinned(Runner& runner, const core::Definition& target, const Variant& variant,
                             Knobs knobs, int threads) {
  try {
    const bool is_combined = !runner.op.library->macros().combination(knobs).empty();
    const core::Pin pin{&target, &variant, std::move(knobs), true, is_combined ? &target : nullptr};
    return core::choose(runner.op, runner.call, pin, threads);
  } catch (const core::Error&) {
    return std::nullopt;
  }
}

// Whether the planner would run another variant, which packs constants, in place of `default`.
bool default_is_displaced(Runner& runner) {
  const std::vector<Variant>& variants = runner.call.op.variants;
  if (!variants[0].prepares.empty()) return false;
  return std::any_of(variants.begin(), variants.end(), [&](const Variant& variant) {
    const std::optional<Choice> choice = pinned(runner, runner.call.op, variant, {}, 1);
    return !variant.condition && choice && runner.prepares_once(*choice);
  });
}

// The op on each target, and in each combination of macro knobs that the library holds.
std::vector<const core::Definition*> forms_of(const core::Op& op) {
  const core::Library& library = *op.library;
  std::vector<const core::Definition*> forms;
  for (size_t target = 0; target < library.targets().size(); ++target) {
    if (const core::Definition* form = library.on_target(op.index, target)) forms.push_back(form);
  }
  for (const std::string& key : library.macros().held.value_or(std::vector<std::string>())) {
    const int target = library.find_target(core::target_of(key));
    const Knobs combination = core::combination_of(key);
    if (target < 0 || combination.empty()) continue;
    try {
      forms.push_back(&library.in_combination(op.index, target, combination));
    } catch (const core::Error&) {  // It is there for another op.
    }
  }
  return forms;
}

// Every variant's defaults come before any other setting.
std::vector<Candidate> candidates_for(Runner& runner, int cap) {
  const Variant* displaced = default_is_displaced(runner) ? &runner.call.op.variants[0] : nullptr;
  std::vector<Candidate> found;
  for (const core::Definition* target : forms_of(runner.op)) {
    for (const Variant& variant : target->variants) {
      if (&variant == displaced || !pinned(runner, *target, variant, {}, cap)) continue;
      size_t rank = 0;
      for (const Knobs& knobs : settings_of(variant)) {
        for (const int threads : thread_counts(cap)) {
          const std::optional<Choice> choice = pinned(runner, *target, variant, knobs, threads);
          if (choice) found.push_back({*choice, target, rank++});
        }
      }
    }
  }
  std::stable_sort(found.begin(), found.end(),
                   [](const Candidate& a, const Candidate& b) { return a.rank < b.rank; });
  return found;
}

core::Record record_of(const Choice& choice, double gain) {
  char digits[32];
  std::snprintf(digits, sizeof digits, "%.2fx", gain);
  core::Record record{core::escape(choice.variant->label()), {}, choice.threads, digits};
  std::map<std::string, int64_t> knobs;
  for (size_t i = 0; i < choice.variant->knob_names.size(); ++i) {
    knobs[core::escape(choice.variant->knob_names[i])] = choice.knobs[i];
  }
  record.knobs.assign(knobs.begin(), knobs.end());
  return record;
}

// The same for another call of the bucket. Nothing if a record of it would be ignored there.
std::optional<Choice> pinned(Runner& runner, const Candidate& candidate) {
  const Choice& choice = candidate.choice;
  Knobs knobs;
  for (const char* name : choice.variant->knob_names) {
    knobs.emplace_back(name, choice.knobs[knobs.size()]);
  }
  return pinned(runner, *candidate.target, *choice.variant, std::move(knobs), choice.threads);
}

// The search for one node's record.
class Search {
 public:
  // `ran` is the variant that the graph runs without a record.
  Search(const runtime::Program& program, int node, Runner& runner, const Variant& ran,
         TunedCall& outcome)
      : runner_(runner),
        outcome_(outcome),
        untuned_{pinned(runner, runner.call.op, ran, {}, cap_).value(), &runner.call.op, 0} {
    runner.set_reference(reference_for(runner));
    // Cropping may break a rule that no schema states, such as the range of an index.
    const Accepts accepts = [&](const core::Call& inputs) {
      Runner trial(program, node, inputs.slots);
      return trial.returns(reference_for(trial), runner);
    };
    for (const Accepts& careful : {Accepts(), accepts}) {
      ragged_inputs_ = ragged_sibling(runner.op, runner.call, careful);
      if (!ragged_inputs_ || !accepts(*ragged_inputs_)) continue;
      ragged_.emplace(program, node, ragged_inputs_->slots);
      ragged_->set_reference(reference_for(*ragged_));
      break;
    }
  }

  void run(double budget) {
    screen_all(kScreeningShare * budget);
    outcome_.untuned_failed = right_.empty();
    if (right_.empty()) return;
    // Fewer threads win on a busy machine, which says nothing about the idle one.
    const double handicap = cap_ > 1 && is_busy(cap_) ? kBusyGap : 1;
    const double end = std::max(budget, seconds_since(start_) + (1 - kScreeningShare) * budget);
    const auto factor = [&](size_t i) { return right_[i].threads < cap_ ? handicap : 1; };
    for (size_t i = 0; i < right_.size(); ++i) seconds_[i] *= factor(i);
    const std::optional<Winner> winner = find_fastest(
        seconds_, [&](size_t i) { return factor(i) * runner_.sample(ready(i)); },
        [&] { return seconds_since(start_) < end; });
    if (!winner) return;
    outcome_.record = winner->index
                          ? record_of(right_[winner->index], winner->gain * factor(winner->index))
                          : record_of(core::choose(runner_.op, runner_.call, {}, cap_), 1);
  }

 private:
  Choice reference_for(Runner& runner) const {
    const std::optional<Choice> plain =
        pinned(runner, runner.call.op, runner.call.op.variants[0], {}, cap_);
    return plain ? *plain : pinned(runner, untuned_).value();
  }

  // Gives its time, or notes why it is out.
  std::optional<double> screen(const Candidate& candidate) {
    ++outcome_.tried;
    Screening screening = runner_.screen(candidate.choice);
    std::string where;
    const bool goes_on = screening.verdict == Verdict::kOk && ragged_;
    if (const std::optional<Choice> there = goes_on ? pinned(*ragged_, candidate) : std::nullopt) {
      screening.verdict = ragged_->verify(*there);
      where = core::concat(" with ", describe_shapes(ragged_->call));
    }
    if (screening.verdict == Verdict::kOk) {
      right_.push_back(candidate.choice);
      return seconds_.emplace_back(screening.seconds);
    }
    const std::string text = record_of(candidate.choice, 1).text();
    outcome_.failures.push_back(core::concat(text.substr(0, text.rfind(core::kFieldSeparator)),
                                             ": ", kVerdicts[static_cast<int>(screening.verdict)],
                                             where));
    return std::nullopt;
  }

  void screen_all(double budget) {
    std::vector<Candidate> candidates = candidates_for(runner_, cap_);
    outcome_.candidates = candidates.size();
    const std::optional<double> untuned_seconds = screen(untuned_);
    if (!untuned_seconds) return;
    std::map<const Variant*, double> at_defaults{{untuned_.choice.variant, *untuned_seconds}};
    auto next = candidates.begin();
    for (; next != candidates.end() && next->rank == 0; ++next) {
      if (next->choice.variant == untuned_.choice.variant) continue;
      const Clock::time_point before = Clock::now();
      if (const std::optional<double> seconds = screen(*next)) {
        at_defaults.emplace(next->choice.variant, *seconds);
      } else {
        start_ += Clock::now() - before;  // A variant that hangs must not use up the others' time.
      }
    }
    const auto end = std::remove_if(next, candidates.end(), [&](const Candidate& x) {
      return !at_defaults.count(x.choice.variant);
    });
    const double bar = kHopeless * *std::min_element(seconds_.begin(), seconds_.end());
    std::stable_partition(next, end, [&](const Candidate& x) {
      return x.choice.variant == untuned_.choice.variant || at_defaults[x.choice.variant] <= bar;
    });
    for (; next != end && seconds_since(start_) < budget; ++next) screen(*next);
  }

  // Prepared weights are large, so only the latest few are kept.
  const Runner::Ready& ready(size_t index) {
    if (!ready_.count(index)) {
      if (ready_.size() > kMostContenders) ready_.clear();
      ready_.emplace(index, runner_.make_ready(right_[index]));
    }
    return ready_.at(index);
  }

  Runner& runner_;
  TunedCall& outcome_;
  const int cap_ = core::num_threads();
  const Candidate untuned_;
  Clock::time_point start_ = Clock::now();
  std::unique_ptr<core::Call> ragged_inputs_;
  std::optional<Runner> ragged_;
  // Those that have passed, the untuned choice first, and a sample of each.
  std::vector<Choice> right_;
  std::vector<double> seconds_;
  std::map<size_t, Runner::Ready> ready_;
};

}  // namespace

void tune_model(const capi::Bytes& bytes, const std::string& label,
                const std::vector<runtime::Array>& feeds, double seconds,
                const std::function<void(const TunedCall&)>& report) {
  core::choose_tuning_file("");
  const auto model = capi::open_model(bytes, label, 0);
  const runtime::Program program(core::engine(), model->executor->graph(), {});

  // One run of a graph whose outputs are all that its nodes read.
  std::set<int> read;
  for (const runtime::Node& node : program.graph.nodes) {
    node.for_inputs([&](size_t, int value) { read.insert(value); });
  }
  for (const runtime::Weight& weight : program.graph.weights) read.erase(weight.value);
  runtime::Graph exposed = program.graph;
  exposed.outputs.insert(exposed.outputs.begin(), read.begin(), read.end());
  std::vector<runtime::Event> events;
  runtime::RunOptions options;
  options.events = &events;
  const std::vector<runtime::Result> values =
      runtime::Executor(core::engine(), exposed, core::kMaxThreads).run(feeds, options);
  runtime::Frame frame(program.graph);
  for (size_t i = 0; i < read.size(); ++i) {
    frame.tensors[exposed.outputs[i]] = runtime::tensor_of(values[i].array);
  }

  std::multimap<Clock::duration, const runtime::Event*> slowest_first;
  for (const runtime::Event& event : events) slowest_first.emplace(event.start - event.end, &event);
  std::set<std::string> keys;
  for (const auto& [_, event] : slowest_first) {
    if (event->variant->kernels.empty()) continue;
    Runner runner(program, event->node, frame.slots(event->node));
    TunedCall outcome;
    outcome.op = runner.op.qualified_name();
    outcome.key =
        core::tuning_key(runner.op, runner.call, core::untuned_variant(runner.call.op, runner.call),
                         core::num_threads());
    if (!core::has_work(runner.call) || !keys.insert(outcome.key).second) continue;
    Search(program, event->node, runner, *event->variant, outcome).run(seconds);
    report(outcome);
  }
}

}  // namespace oarlock::bench
