#include "runtime/bench/options.h"

#include <algorithm>
#include <cstdlib>

#include "core/text.h"
#include "runtime/capi/status.h"

namespace oarlock::bench {
namespace {

using core::concat;
using Value = const std::string&;

template <class... Parts>
[[noreturn]] void expected(Value text, Parts... parts) {
  capi::bad_argument("got '", text, "', expected ", parts...);
}

int64_t to_count(Value text, int64_t least) {
  char* end = nullptr;
  const long long count = std::strtoll(text.c_str(), &end, 10);
  if (text.empty() || *end || count < least || count > INT32_MAX) {
    expected(text, "a whole number from ", least, " to ", INT32_MAX);
  }
  return count;
}

double to_seconds(Value text) {
  char* end = nullptr;
  const double seconds = std::strtod(text.c_str(), &end);
  if (text.empty() || *end || !(seconds >= 0 && seconds < 1e9)) expected(text, "seconds");
  return seconds;
}

std::pair<std::string, std::string> to_pair(Value text, const char* form) {
  const size_t equals = text.find('=');
  if (equals == text.npos || equals == 0) expected(text, form);
  return {text.substr(0, equals), text.substr(equals + 1)};
}

void add_input(Options& options, Value text) {
  if (!options.inputs.insert(to_pair(text, "NAME=FILE.npy")).second) {
    expected(text, "each input once");
  }
}

void add_shapes(Options& options, Value text) {
  for (const std::string& item : core::fields_of(text, ',')) {
    const auto [name, sizes] = to_pair(item, "NAME=SIZE or NAME=SIZExSIZE");
    std::vector<int64_t>& shape = options.shapes[name] = {};
    for (const std::string& size : core::fields_of(sizes, 'x')) shape.push_back(to_count(size, 0));
  }
}

struct Option {
  std::string_view name, value, help;  // a switch has no value
  void (*apply)(Options&, Value);
};

constexpr Option kOptions[] = {
    {"--input", "NAME=FILE.npy", "an input; the others are random floats, or zeros", add_input},
    {"--shape", "SIZES", "for those: batch=2,length=128, or x=1x3x224x224 (default: 1)",
     add_shapes},
    {"--save", "DIR", "write each output as DIR/<index>.npy",
     [](Options& o, Value x) { o.save = x; }},
    {"--threads", "N", "the most that a run may use",
     [](Options& o, Value x) { o.threads = to_count(x, 1); }},
    {"--seconds", "S", "time runs for so long, and at least one (default: 1)",
     [](Options& o, Value x) { o.seconds = to_seconds(x); }},
    {"--runs", "N", "time exactly so many instead",
     [](Options& o, Value x) { o.runs = to_count(x, 1); }},
    {"--warmup", "N", "untimed runs before them (default: a tenth of the time)",
     [](Options& o, Value x) { o.warmup = to_count(x, 0); }},
    {"--timeout", "S", "give up on a run after so long",
     [](Options& o, Value x) { o.timeout = to_seconds(x); }},
    {"--profile", "", "show the time of each op, and of the slowest nodes",
     [](Options& o, Value) { o.profile = true; }},
    {"--mmap", "", "map the model, and do not copy it", [](Options& o, Value) { o.mmap = true; }},
    {"--ops", "LIBRARY", "first load this built op library",
     [](Options& o, Value x) { o.ops.push_back(x); }},
    {"--tuning", "FILE", "the tuning file (default: OARLOCK_TUNING, or the cache's)",
     [](Options& o, Value x) { o.tuning = x; }},
    {"--tune", "", "first find each call's fastest form, and record it there",
     [](Options& o, Value) { o.tune = true; }},
    {"--budget", "S", "to search each call for (default: 2)",
     [](Options& o, Value x) { o.budget = to_seconds(x); }},
    {"--json", "", "print one JSON object", [](Options& o, Value) { o.json = true; }},
    {"--version", "", "show the version", [](Options& o, Value) { o.version = true; }},
    {"--help", "", "show this", [](Options& o, Value) { o.help = true; }},
};

}  // namespace

Options parse_options(const std::vector<std::string>& words) {
  Options options;
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string word = words[i] == "-h" ? "--help" : words[i];
    if (word[0] != '-') {
      if (!options.model.empty()) expected(word, "one model; see --help");
      options.model = word;
      continue;
    }
    const std::string name = word.substr(0, word.find('='));
    const Option* option = std::find_if(std::begin(kOptions), std::end(kOptions),
                                        [&](const Option& each) { return each.name == name; });
    if (option == std::end(kOptions) || (option->value.empty() && name != word)) {
      expected(word, "one of the options that --help lists");
    }
    const bool takes_next = !option->value.empty() && name == word;
    if (takes_next && ++i == words.size()) expected(word, name, " ", option->value);
    const std::string value = takes_next ? words[i] : word.substr(word.find('=') + 1);
    try {
      if (value.empty()) expected(value, option->value);
      option->apply(options, value);
    } catch (const capi::Refusal& error) {
      capi::refuse(error.status, name, ": ", error.what());
    }
  }
  if (options.model.empty() && !options.help && !options.version) {
    capi::bad_argument("name a .oarlock model; see --help");
  }
  return options;
}

std::string usage() {
  std::string text = "usage: oarlock-bench MODEL [OPTION...]\n\nTimes a .oarlock model.\n\n";
  for (const Option& option : kOptions) {
    std::string left = concat("  ", option.name, " ", option.value);
    left.resize(26, ' ');
    text += concat(left, option.help, "\n");
  }
  return text;
}

}  // namespace oarlock::bench
