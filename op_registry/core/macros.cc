#include "core/macros.h"

#include <algorithm>
#include <charconv>

#include "core/error.h"
#include "core/text.h"

namespace oarlock::core {
namespace {

Macro parse_macro(const std::string& text) {
  const size_t equals = text.find('=');
  Macro macro{text.substr(0, equals), {}};
  for (const std::string& digits : fields_of(text.substr(equals + 1), ',')) {
    const char* end = digits.data() + digits.size();
    const auto [stop, error] = std::from_chars(digits.data(), end, macro.values.emplace_back());
    if (equals == text.npos || error != std::errc() || stop != end) {
      fail(Fault::kLibrary, "a library's knob is damaged: ", text);
    }
  }
  return macro;
}

}  // namespace

const Macro* Macros::find(std::string_view name) const {
  for (const Macro& macro : knobs) {
    if (macro.name == name) return &macro;
  }
  return nullptr;
}

Knobs Macros::combination(const Knobs& given) const {
  Knobs changed;
  for (const auto& [name, value] : given) {
    const Macro* macro = find(name);
    if (!macro || value == macro->values[0]) continue;
    if (!std::count(macro->values.begin(), macro->values.end(), value)) {
      fail(Fault::kValue, "the knob ", name, " is ", value, ", expected one of ",
           join(macro->values));
    }
    changed.emplace_back(name, value);
  }
  std::sort(changed.begin(), changed.end());
  return changed;
}

std::vector<Macro> parse_macros(std::string_view text) {
  std::vector<Macro> macros;
  for (const std::string& word : fields_of(text, ' ')) {
    if (!word.empty()) macros.push_back(parse_macro(word));
  }
  return macros;
}

std::string key_of(std::string_view target, const Knobs& combination) {
  std::string key(target);
  for (const auto& [name, value] : combination) key += concat("+", name, "=", value);
  return key;
}

std::string target_of(std::string_view key) { return std::string(key.substr(0, key.find('+'))); }

Knobs combination_of(std::string_view key) {
  const std::vector<std::string> words = fields_of(key, '+');
  Knobs combination;
  for (size_t i = 1; i < words.size(); ++i) {
    const Macro macro = parse_macro(words[i]);
    combination.emplace_back(macro.name, macro.values[0]);
  }
  return combination;
}

std::string format_knobs(const Knobs& knobs) {
  return join(knobs, [](const auto& knob) { return concat(knob.first, "=", knob.second); });
}

}  // namespace oarlock::core
