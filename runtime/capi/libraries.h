// Puts op libraries into the registry: those that were linked in, and built ones from files.
#pragma once

#include <optional>
#include <string>

namespace oarlock::capi {

// Once it has succeeded, it does nothing.
void register_linked_libraries();

// A built library's folder or manifest, or one shared object.
void load_library(const std::string& path, const std::optional<std::string>& name);

// For an op that this CPU lacks and others have, what it needs. Otherwise empty.
std::string why_absent(const std::string& op);

}  // namespace oarlock::capi
