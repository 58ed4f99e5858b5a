// What this CPU can run, and how much of it this process may use.
#pragma once

#include <string>
#include <vector>

namespace oarlock::core {

// Every target of this architecture, best first.
std::vector<std::string> all_targets();
// Those that this CPU runs and OARLOCK_MAX_ISA allows.
std::vector<std::string> cpu_targets();

std::vector<std::string> cpu_features();
std::string cpu_model();

// The CPUs that affinity and the cgroup's quota leave to this process.
int usable_cpus();
// The tightest quota, in whole CPUs, on the way up from the cgroups that the file `membership`
// lists to their mount at `root`. Zero if there is none.
int cgroup_cpu_limit(const std::string& root, const std::string& membership);

}  // namespace oarlock::core
