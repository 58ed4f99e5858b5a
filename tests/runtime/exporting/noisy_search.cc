// oarlock-bench's search on a simulated machine. Prints how often in 100 it is right, and wrong.
#include <cstdio>

#include "runtime/bench/search.cc"

namespace {

// For a share of the time, in spells of so many samples, everything is six times slower.
void simulate(const char* name, const std::vector<double>& costs, double share, int length) {
  const size_t fastest = std::min_element(costs.begin(), costs.end()) - costs.begin();
  int right = 0, wrong = 0;
  for (int seed = 0; seed < 100; ++seed) {
    std::mt19937 random(seed);
    const auto uniform = [&] { return random() / 0x1p32; };
    int taken = 0;
    bool is_slow = false;
    const auto sample = [&](size_t choice) {
      if (taken++ % length == 0) is_slow = uniform() < share;
      return costs[choice] * (1 + 0.02 * uniform()) * (is_slow ? 6 : 1);
    };
    std::vector<double> first;
    while (first.size() < costs.size()) first.push_back(sample(first.size()));
    const auto winner = oarlock::bench::find_fastest(first, sample, [&] { return taken < 500; });
    if (winner) ++(winner->index == fastest ? right : wrong);
  }
  std::printf("%s at %g for %d: %d %d\n", name, share, length, right, wrong);
}

}  // namespace

int main() {
  for (const auto& [share, length] : {std::pair(0.0, 1), {0.4, 1}, {0.4, 3}, {0.4, 20}, {0.7, 2}}) {
    simulate("wide", {2, 3, 1, 3, 2}, share, length);
    simulate("narrow", {1, 1.2, 0.9}, share, length);
    simulate("untuned", {1, 1.2, 2}, share, length);
    simulate("equals", {1, 1, 1, 1}, share, length);
  }
}
