// JSON as a plain tree. nlohmann's parser reads it; its own tree allocates as it is destroyed, and
// would end the process when memory runs out.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace oarlock::capi {

inline constexpr size_t kMostJsonDepth = 32;
inline constexpr size_t kMostJsonValues = 4'000'000;

// The text is not what its reader expects.
struct Malformed : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Json {
  enum Kind { kNull, kBool, kInt, kFloat, kString, kList, kObject };

  Kind kind = kNull;
  int64_t integer = 0;  // of a bool too
  double number = 0;    // of an int too
  std::string text;
  std::string key;  // of an object's member
  std::vector<Json> items;

  // The last member of that name, or a null.
  const Json& operator[](std::string_view name) const;

  // These throw Malformed for another kind.
  const Json& as(Kind wanted, std::string_view what) const;
  const Json& field(std::string_view name, Kind wanted) const;
};

// Throws Malformed unless the text is one object. `what` names the text.
Json parse_json(std::string_view text, std::string_view what);

}  // namespace oarlock::capi
