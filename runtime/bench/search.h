// Finds the fastest of several choices under noise, by the rules of sdk/tuner/search/selection.py.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <vector>

namespace oarlock::bench {

// The most that are timed in one round, beside the leader.
inline constexpr size_t kMostContenders = 8;

struct Winner {
  size_t index;
  double gain;  // over the first choice
};

// `first_samples` has the seconds of each choice, starting with the untuned one, which stays unless
// another is shown to be faster. Nothing if the samples leave the winner in doubt.
std::optional<Winner> find_fastest(const std::vector<double>& first_samples,
                                   const std::function<double(size_t)>& sample,
                                   const std::function<bool()>& has_time);

}  // namespace oarlock::bench
