// What the program writes. Failures are refusals that name the path.
#pragma once

#include <string>
#include <string_view>

#include "core/tuning_file.h"

namespace oarlock::bench {

// With its parents.
void make_folder(const std::string& path);

// Readers see the old file or the new one.
void replace_file(const std::string& path, std::string_view contents);

// Merges them into the tuning file, under the lock that Python's tuner takes too.
void save_records(const std::string& path, const core::Records& records);

}  // namespace oarlock::bench
