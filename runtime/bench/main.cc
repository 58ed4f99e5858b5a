// oarlock-bench. It times a model through the C API, as a user's program would run it.
#include <oarlock/predictor.h>

#include <algorithm>
#include <cstdio>
#include <deque>
#include <set>

#include "core/text.h"
#include "runtime/bench/arrays.h"
#include "runtime/bench/files.h"
#include "runtime/bench/options.h"
#include "runtime/bench/report.h"
#include "runtime/bench/runner.h"
#include "runtime/capi/model.h"
#include "runtime/capi/status.h"

namespace oarlock::bench {
namespace {

using capi::bad_argument;
using runtime::Clock;

constexpr int kFailedCheck = 1, kBadInput = 2;
constexpr double kWarmUpShare = 0.1;
constexpr size_t kMostProfiledRuns = 100;

void require_known_names(const std::vector<oarlock_spec>& specs, const Options& options) {
  std::set<std::string> names;
  for (const oarlock_spec& spec : specs) names.insert(spec.name);
  const auto require = [&](const char* option, const auto& given) {
    for (const auto& [name, _] : given) {
      if (!names.count(name))
        bad_argument(option, ": there is no ", name, " in ", core::join(names));
    }
  };
  require("--input", options.inputs);
  const std::set<std::string> inputs = names;
  for (const oarlock_spec& spec : specs) {
    names.insert(spec.dim_names, spec.dim_names + std::max(spec.rank, 0));
  }
  names.erase("");
  require("--shape", options.shapes);
  for (const auto& [name, sizes] : options.shapes) {
    if (sizes.size() > 1 && !inputs.count(name)) {
      bad_argument("--shape: ", name, " is a dim, which takes one size");
    }
  }
}

using Sizes = std::map<std::string, std::vector<int64_t>>;

HostArray make_up_input(const oarlock_spec& spec, const Sizes& sizes) {
  const auto whole = sizes.find(spec.name);
  if (!spec.type || (spec.rank < 0 && whole == sizes.end())) {
    bad_argument("the model leaves ", spec.name, " open: pass --input ", spec.name, "=FILE.npy");
  }
  if (whole != sizes.end()) return made_up(capi::dtype_of(spec.type), whole->second);
  std::vector<int64_t> shape(spec.shape, spec.shape + spec.rank);
  bool is_guess = false;  // A batch of one is no surprise.
  for (int i = 0; i < spec.rank; ++i) {
    if (shape[i] >= 0) continue;
    const auto named = sizes.find(spec.dim_names[i]);
    shape[i] = named == sizes.end() ? 1 : named->second[0];
    is_guess |= i && named == sizes.end();
  }
  if (is_guess) {
    std::string text;
    for (const int64_t dim : shape) text += core::concat(text.empty() ? "" : "x", dim);
    std::fprintf(stderr, "note: dynamic dims get 1, as by --shape %s=%s\n", spec.name,
                 text.c_str());
  }
  return made_up(capi::dtype_of(spec.type), shape);
}

// The sizes of an input that is given, by a file or a whole shape, apply to the dims of those names
// in the others.
void note_sizes(const oarlock_spec& spec, const std::vector<int64_t>& shape, const Options& options,
                Sizes& sizes) {
  const auto agree = [&](const char* name, const std::vector<int64_t>& value) {
    const auto asked = options.shapes.find(name);
    if (asked != options.shapes.end() && asked->second != value) {
      bad_argument("--shape: ", name, " disagrees with the given ", spec.name, ", of shape ",
                   core::format_shape(capi::dims_of(shape)));
    }
  };
  agree(spec.name, shape);
  for (int dim = 0; dim < std::min<int>(spec.rank, shape.size()); ++dim) {
    if (!*spec.dim_names[dim]) continue;
    agree(spec.dim_names[dim], {shape[dim]});
    sizes.insert({spec.dim_names[dim], {shape[dim]}});
  }
}

std::vector<HostArray> make_inputs(const std::vector<oarlock_spec>& specs, const Options& options) {
  require_known_names(specs, options);
  std::vector<HostArray> inputs(specs.size());
  Sizes sizes = options.shapes;
  for (size_t i = 0; i < specs.size(); ++i) {
    const char* name = specs[i].name;
    if (options.inputs.count(name)) {
      inputs[i] = read_npy(options.inputs.at(name));
      note_sizes(specs[i], inputs[i].shape, options, sizes);
    } else if (options.shapes.count(name)) {
      note_sizes(specs[i], options.shapes.at(name), options, sizes);
    }
  }
  for (size_t i = 0; i < specs.size(); ++i) {
    if (inputs[i].dtype == DType::kAny) inputs[i] = make_up_input(specs[i], sizes);
  }
  return inputs;
}

void follow_tuning(const Options& options) {
  if (!options.tuning.empty()) return check(oarlock_load_tuning(options.tuning.c_str()));
  const std::string warning = core::refresh_tuning();
  if (!warning.empty()) std::fprintf(stderr, "warning: %s\n", warning.c_str());
}

std::string tuning_file(const Options& options) {
  return options.tuning.empty() ? core::tuning_path() : options.tuning;
}

std::string output_file(const Options& options, size_t index) {
  return core::concat(options.save, "/", index, ".npy");
}

void protect_inputs(const Options& options, size_t output_count) {
  std::vector<std::string> read = options.ops;
  read.push_back(options.model);
  for (const auto& [_, path] : options.inputs) read.push_back(path);
  if (options.tune) refuse_to_overwrite(tuning_file(options), read);
  read.push_back(tuning_file(options));
  for (size_t i = 0; i < output_count && !options.save.empty(); ++i) {
    refuse_to_overwrite(output_file(options, i), read);
  }
}

void tune(const Options& options, std::vector<HostArray>& inputs, Report& report) {
  const std::string file = report.tuning_file = tuning_file(options);
  if (file.empty()) bad_argument("OARLOCK_TUNING is off, so --tune needs --tuning FILE");
  // A file gets each record as it comes, and one that cannot be written shows before the search.
  const bool is_file = !is_stream(file);
  if (is_file) save_records(file, {});
  std::vector<runtime::Array> feeds;
  for (HostArray& input : inputs) feeds.push_back({input.dtype, input.shape, input.data.data()});
  core::TuningFile found;
  const capi::Bytes model = (options.mmap ? capi::map_file : capi::read_file)(options.model);
  tune_model(model, options.model, feeds, options.budget, [&](const TunedCall& call) {
    if (call.record) found.records[call.key] = *call.record;
    if (call.record && is_file) save_records(file, {{call.key, *call.record}});
    if (!options.json) print_tuned(call);
    report.tuned.push_back(call);
  });
  if (is_file) return check(oarlock_load_tuning(file.c_str()));
  Replacement(file, core::format_tuning(found)).commit();
  core::remember_tuning(found.records);
}

// Gives the outputs of the first run, which counts as a warm-up unless it is all that fits.
Outputs time_runs(const Predictor& predictor, const std::vector<Array>& feeds,
                  const Options& options, Report& report) {
  const Clock::time_point start = Clock::now();
  Outputs outputs = predictor.run(feeds, options.timeout);
  report.first_run_seconds = seconds_since(start);
  if (options.warmup ? !*options.warmup
                     : !options.runs && seconds_since(start) >= options.seconds) {
    report.seconds.push_back(report.first_run_seconds);
  } else {
    for (int64_t done = 1; options.warmup ? done < *options.warmup
                                          : seconds_since(start) < kWarmUpShare * options.seconds;
         ++done) {
      predictor.run(feeds, options.timeout);
    }
  }
  const Clock::time_point timed = report.seconds.empty() ? Clock::now() : start;
  while (options.runs ? report.seconds.size() < static_cast<size_t>(*options.runs)
                      : report.seconds.empty() || seconds_since(timed) < options.seconds) {
    const Clock::time_point before = Clock::now();
    predictor.run(feeds, options.timeout);
    report.seconds.push_back(seconds_since(before));
  }
  return outputs;
}

// In runs of their own, so that the latency is that of plain ones.
std::vector<NodeTime> profile(const Predictor& predictor, const std::vector<Array>& feeds,
                              size_t runs) {
  using Times = std::map<int, NodeTime>;
  Times times;
  oarlock_run_options options{sizeof options, 0, nullptr, &times};
  options.profile = [](void* state, const oarlock_event* event) {
    NodeTime& time = (*static_cast<Times*>(state))[event->index];
    time = {event->node, event->op, event->variant, time.seconds + event->seconds};
  };
  for (size_t run = 0; run < runs; ++run) predictor.run(feeds, options);
  std::vector<NodeTime> rows;
  for (const auto& [_, time] : times) rows.emplace_back(time).seconds /= runs;
  return rows;
}

// getrusage would count the process that started this one too.
int64_t peak_memory_bytes() {
  long kibibytes = 0;
  for (const std::string& line : core::lines_of("/proc/self/status")) {
    std::sscanf(line.c_str(), "VmHWM: %ld", &kibibytes);
  }
  return int64_t{kibibytes} * 1024;
}

NamedShape describe(const Array& array) {
  return {array.name(), oarlock_type_name(array.type()), array.shape()};
}

// None takes its place before all are written.
void save(const Options& options, const Outputs& outputs) {
  std::deque<Replacement> files;
  for (const Array& x : outputs) {
    files.emplace_back(output_file(options, files.size()),
                       to_npy({capi::dtype_of(x.type()), x.shape(), const_cast<void*>(x.raw())}));
  }
  for (Replacement& file : files) file.commit();
}

int run(const Options& options) {
  Report report;
  report.model = options.model;
  const char* target = nullptr;
  check(oarlock_cpu_target(&target));
  report.target = target;
  if (options.threads) check(oarlock_set_num_threads(static_cast<int32_t>(*options.threads)));
  check(oarlock_get_num_threads(&report.threads));
  for (const std::string& path : options.ops) check(oarlock_load_ops(path.c_str(), nullptr));
  if (!options.tune) follow_tuning(options);

  const Clock::time_point start = Clock::now();
  const Predictor predictor(options.model, 0, options.mmap);
  report.load_seconds = seconds_since(start);
  const std::vector<oarlock_spec> specs = predictor.inputs();
  std::vector<HostArray> inputs = make_inputs(specs, options);
  std::vector<Array> feeds;
  for (const HostArray& x : inputs) {
    feeds.emplace_back(capi::type_of(x.dtype), x.data.data(), x.data.size(), x.shape,
                       specs[feeds.size()].name);
    report.inputs.push_back(describe(feeds.back()));
  }
  make_folder(options.save);
  protect_inputs(options, predictor.outputs().size());
  if (options.tune) tune(options, inputs, report);

  const Outputs outputs = time_runs(predictor, feeds, options, report);
  for (const Array& output : outputs) report.outputs.push_back(describe(output));
  if (!options.save.empty()) save(options, outputs);
  if (options.profile) {
    report.profile = profile(predictor, feeds, std::min(report.seconds.size(), kMostProfiledRuns));
  }
  report.peak_memory_bytes = peak_memory_bytes();
  options.json ? print_json(report) : print_text(report);
  if (std::fflush(stdout) || std::ferror(stdout)) capi::refuse_file("the standard output");
  const auto is_wrong = [](const TunedCall& call) { return call.untuned_failed; };
  return std::any_of(report.tuned.begin(), report.tuned.end(), is_wrong) ? kFailedCheck : 0;
}

}  // namespace
}  // namespace oarlock::bench

int main(int argc, char** argv) {
  using namespace oarlock::bench;
  const std::vector<std::string> words(argv + 1, argv + argc);
  try {
    const Options options = parse_options(words);
    if (options.help) std::fputs(usage().c_str(), stdout);
    if (options.version) std::printf("oarlock-bench %s\n", oarlock_version());
    return options.help || options.version ? 0 : run(options);
  } catch (...) {
    oarlock::capi::report_exception();
  }
  std::fprintf(stderr, "oarlock-bench: %s\n", oarlock_last_error());
  if (std::count(words.begin(), words.end(), "--json")) print_json_error(oarlock_last_error());
  return kBadInput;
}
