#include "runtime/bench/tuner.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <set>

#include "core/tuning_key.h"
#include "runtime/bench/rig.h"
#include "runtime/capi/model.h"

namespace oarlock::bench {
namespace {

using core::Choice;
using core::Variant;
using runtime::Clock;
using Knobs = std::vector<std::pair<std::string, int64_t>>;

constexpr size_t kMostSettings = 1024;  // of one variant
constexpr double kScreeningShare = 0.7;
// A variant that is this much slower than the leader at its defaults gets no more of the time.
constexpr double kHopeless = 2;
constexpr size_t kFinalists = 4;
constexpr int kHeats = 5;
// The final race is the Python tuner's: 2% faster in 13 of 15 turns.
constexpr int kTurns = 15, kTurnsToWin = 13;
constexpr double kLeastGain = 1.02;

struct Candidate {
  Choice choice;
  size_t rank;  // among its variant's; 0 has the defaults
  double seconds = 0;
};

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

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
std::optional<Choice> pinned(Rig& rig, const core::Definition& target, const Variant& variant,
                             Knobs knobs, int threads) {
  try {
    return core::choose(rig.op, rig.call, {&target, &variant, std::move(knobs)}, threads);
  } catch (const core::Error&) {
    return std::nullopt;
  }
}

// Whether the planner would run another variant, which packs constants, in place of `default`.
bool default_is_displaced(Rig& rig) {
  const std::vector<Variant>& variants = rig.call.op.variants;
  if (!variants[0].prepares.empty()) return false;
  return std::any_of(variants.begin(), variants.end(), [&](const Variant& variant) {
    const std::optional<Choice> choice = pinned(rig, rig.call.op, variant, {}, 1);
    return !variant.condition && choice && rig.prepares_once(*choice);
  });
}

// Every variant's defaults come before any other setting.
std::vector<Candidate> candidates_for(Rig& rig, int cap) {
  const core::Library& library = *rig.op.library;
  const Variant* displaced = default_is_displaced(rig) ? &rig.call.op.variants[0] : nullptr;
  std::vector<Candidate> found;
  for (size_t index = 0; index < library.targets().size(); ++index) {
    const core::Definition* target = library.on_target(rig.op.index, index);
    if (!target) continue;
    for (const Variant& variant : target->variants) {
      if (&variant == displaced || !pinned(rig, *target, variant, {}, cap)) continue;
      size_t rank = 0;
      for (const Knobs& knobs : settings_of(variant)) {
        for (const int threads : thread_counts(cap)) {
          found.push_back({pinned(rig, *target, variant, knobs, threads).value(), rank++});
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

// Gives its time, or notes why it is out.
std::optional<double> screen(Rig& rig, const Choice& choice, TunedCall& outcome) {
  const Screening screening = rig.screen(choice);
  ++outcome.tried;
  if (screening.verdict == Verdict::kOk) return screening.seconds;
  const std::string text = record_of(choice, 1).text();
  outcome.failures.push_back(core::concat(text.substr(0, text.rfind(core::kFieldSeparator)), ": ",
                                          kVerdicts[static_cast<int>(screening.verdict)]));
  return std::nullopt;
}

// For each turn, how many times as fast as the incumbent the challenger was.
std::vector<double> race(Rig& rig, const Rig::Ready& incumbent, const Choice& choice, int turns) {
  const Rig::Ready challenger = rig.make_ready(choice);
  std::vector<double> gains;
  for (int turn = 0; turn < turns; ++turn) {
    const double first = rig.sample(turn % 2 ? challenger : incumbent);
    const double second = rig.sample(turn % 2 ? incumbent : challenger);
    gains.push_back(turn % 2 ? second / first : first / second);
  }
  return gains;
}

// `ran` is the variant that the graph runs without a record.
void search(Rig& rig, const Variant& ran, double budget, TunedCall& outcome) {
  Clock::time_point start = Clock::now();
  const int cap = core::num_threads();
  const core::Definition& op = rig.call.op;
  const Choice untuned = pinned(rig, op, ran, {}, cap).value();
  rig.set_reference(pinned(rig, op, op.variants[0], {}, cap).value_or(untuned));
  const std::vector<Candidate> candidates = candidates_for(rig, cap);
  outcome.candidates = candidates.size();
  const std::optional<double> untuned_seconds = screen(rig, untuned, outcome);
  if (!untuned_seconds) return;

  std::vector<Candidate> right;
  std::map<const Variant*, double> at_defaults{{&ran, *untuned_seconds}};
  double leader = *untuned_seconds;
  for (const Candidate& candidate : candidates) {
    const Variant* variant = candidate.choice.variant;
    if (candidate.rank == 0 && variant == &ran) continue;
    if (candidate.rank) {
      if (seconds_since(start) > kScreeningShare * budget) break;
      const auto known = at_defaults.find(variant);
      if (known == at_defaults.end()) continue;
      if (variant != &ran && known->second > kHopeless * leader) continue;
    }
    const Clock::time_point before = Clock::now();
    if (const std::optional<double> seconds = screen(rig, candidate.choice, outcome)) {
      at_defaults.emplace(variant, *seconds);
      leader = std::min(leader, *seconds);
      right.push_back({candidate.choice, candidate.rank, *seconds});
    } else if (!candidate.rank) {
      start += Clock::now() - before;  // A variant that hangs must not use up the others' time.
    }
  }
  std::stable_sort(right.begin(), right.end(),
                   [](const Candidate& a, const Candidate& b) { return a.seconds < b.seconds; });

  const Rig::Ready incumbent = rig.make_ready(untuned);
  const Choice* best = nullptr;
  double best_gain = kLeastGain;
  for (size_t i = 0; i < std::min(right.size(), kFinalists); ++i) {
    if (right[i].seconds > kHopeless * leader || (i && seconds_since(start) > budget)) break;
    const double gain = median(race(rig, incumbent, right[i].choice, kHeats));
    if (gain > best_gain) best = &right[i].choice, best_gain = gain;
  }
  // On fresh samples, since the best of several is also the luckiest.
  const std::vector<double> gains =
      best ? race(rig, incumbent, *best, kTurns) : std::vector<double>();
  const auto wins =
      std::count_if(gains.begin(), gains.end(), [](double x) { return x > kLeastGain; });
  outcome.record = wins >= kTurnsToWin ? record_of(*best, median(gains))
                                       : record_of(core::choose(rig.op, rig.call, {}, cap), 1);
}

}  // namespace

void tune_model(const std::string& path, const std::vector<runtime::Array>& feeds, double seconds,
                const std::function<void(const TunedCall&)>& report) {
  core::choose_tuning_file("");
  const auto model = capi::open_model(capi::map_file(path), path, 0);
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
    Rig rig(program, frame, event->node);
    TunedCall outcome;
    outcome.op = rig.op.qualified_name();
    outcome.key = core::tuning_key(rig.op, rig.call, core::untuned_variant(rig.call.op, rig.call),
                                   core::num_threads());
    if (!core::has_work(rig.call) || !keys.insert(outcome.key).second) continue;
    search(rig, *event->variant, seconds, outcome);
    report(outcome);
  }
}

}  // namespace oarlock::bench
