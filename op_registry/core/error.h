// The one exception that the core throws. Each boundary turns its kind into its own errors.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

namespace oarlock::core {

enum class Fault { kType, kValue, kSchema, kLibrary, kKernel, kMemory };

struct Error : std::runtime_error {
  Error(Fault fault, const std::string& message) : std::runtime_error(message), fault(fault) {}
  Fault fault;
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::string text;
  const auto append = [&](const auto& part) {
    if constexpr (std::is_integral_v<std::decay_t<decltype(part)>>) {
      text += std::to_string(part);
    } else {
      text += part;
    }
  };
  (append(parts), ...);
  return text;
}

// The items as `show` writes them, with commas between and `last` before the final one.
template <class Items, class Show>
std::string join(const Items& items, Show show, std::string_view last = ", ") {
  std::string text;
  size_t index = 0;
  for (const auto& item : items) {
    if (index++) text += index == std::size(items) ? last : ", ";
    text += concat(show(item));
  }
  return text;
}

template <class Items>
std::string join(const Items& items) {
  return join(items, [](const auto& item) { return item; });
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Fault fault, const Parts&... parts) {
  throw Error(fault, concat(parts...));
}

}  // namespace oarlock::core
