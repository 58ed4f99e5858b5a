// The process's ops, by the name `library.op`. All of it is thread-safe.
#pragma once

#include <optional>

#include "core/library.h"

namespace oarlock::core {

// Adds the library's ops, and drops those of the earlier library of its unit.
void register_library(const std::shared_ptr<const Library>& library);

std::optional<Op> find_op(const std::string& name);
std::vector<std::string> registered_names();

}  // namespace oarlock::core
