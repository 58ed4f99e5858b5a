// Knobs that are macros. Each combination of their values is a shared object of its own.
//
// A key names one: its target, then each value that is no default, as in "avx2+TILE=64+UNROLL=2".
// op_registry/macros.py writes the same keys.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace oarlock::core {

using Knobs = std::vector<std::pair<std::string, int64_t>>;

struct Macro {
  std::string name;
  std::vector<int64_t> values;  // the default first
};

struct Macros {
  std::vector<Macro> knobs;  // by name
  // Every key of a library that cannot build more.
  std::optional<std::vector<std::string>> held;

  const Macro* find(std::string_view name) const;
  // Those of `given` that are macros away from their defaults, by name. Throws for a value that is
  // not listed.
  Knobs combination(const Knobs& given) const;
};

// From text such as "TILE=32,16,64 UNROLL=1,2".
std::vector<Macro> parse_macros(std::string_view text);

std::string key_of(std::string_view target, const Knobs& combination);
std::string target_of(std::string_view key);
Knobs combination_of(std::string_view key);

// "TILE=64, UNROLL=2"
std::string format_knobs(const Knobs& knobs);

}  // namespace oarlock::core
