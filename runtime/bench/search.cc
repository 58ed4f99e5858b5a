#include "runtime/bench/search.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <random>

namespace oarlock::bench {
namespace {

// Times within this factor of each other count as equal.
constexpr double kTie = 1.05;
// A loser is timed again while noise explains it with this chance, up to so many samples.
constexpr double kDoubt = 1e-4;
constexpr size_t kMostSamples = 31;
// When time runs out first, the untuned choice is recorded only below this chance.
constexpr double kDoubtToStay = 0.05;
// A winner is 2% faster in 13 of 15 rounds, or has the 9 fastest samples of both in up to 31.
constexpr double kLeastGain = 1.02;
constexpr size_t kRounds = 15, kRoundsToWin = 13, kFastestToWin = 9;
constexpr int kMostRaces = 3;

using Samples = std::vector<double>;  // sorted

void insert(Samples& samples, double value) {
  samples.insert(std::upper_bound(samples.begin(), samples.end(), value), value);
}

class Timings {
 public:
  Timings(const Samples& first, const std::function<double(size_t)>& sample) : sample_(sample) {
    for (const double seconds : first) samples_.push_back({seconds});
  }

  // The fastest sample, since noise only adds time; of many, the next, since one is luck.
  double seconds(size_t choice) const { return samples_[choice][samples_[choice].size() >= 10]; }

  size_t leader() const {
    size_t best = 0;
    for (size_t i = 1; i < samples_.size(); ++i) best = seconds(i) < seconds(best) ? i : best;
    return best;
  }

  // Whether another seems faster, by its time or in most of their shared rounds.
  bool is_beaten(size_t choice) const {
    for (size_t i = 0; i < samples_.size(); ++i) {
      if (kTie * seconds(i) < seconds(choice) || leads_in_rounds(i, choice, 5)) return true;
    }
    return false;
  }

  // The losers that noise may have slowed, fastest first. The noise is how far all repeated samples
  // were from their choice's fastest, with one quiet and one ruined sample to start from.
  std::vector<size_t> in_doubt(size_t leader, double risk) const {
    Samples slowdowns;
    for (const Samples& each : samples_) {
      for (size_t i = 1; i < each.size(); ++i) slowdowns.push_back(each[i] / each[0]);
    }
    std::sort(slowdowns.begin(), slowdowns.end());
    std::vector<size_t> doubted;
    for (size_t i = 0; i < samples_.size(); ++i) {
      if (i == leader || samples_[i].size() >= kMostSamples) continue;
      const double needed = samples_[i][0] * kTie / seconds(leader);
      const auto hit =
          slowdowns.end() - std::lower_bound(slowdowns.begin(), slowdowns.end(), needed);
      const double chance = (hit + 1.0) / (slowdowns.size() + 2);
      if (std::pow(chance, samples_[i].size()) > risk || leads_in_rounds(i, leader, 1))
        doubted.push_back(i);
    }
    std::stable_sort(doubted.begin(), doubted.end(),
                     [&](size_t a, size_t b) { return seconds(a) < seconds(b); });
    return doubted;
  }

  void review(const std::function<bool()>& has_time) {
    while (has_time()) {
      const size_t first = leader();
      std::vector<size_t> pool = in_doubt(first, kDoubt);
      if (pool.empty()) return;
      // Those with the fewest samples first, so that close rivals cannot use up the time.
      std::stable_sort(pool.begin(), pool.end(),
                       [&](size_t a, size_t b) { return samples_[a].size() < samples_[b].size(); });
      pool.resize(std::min(pool.size(), kMostContenders));
      pool.push_back(first);
      time_round(pool);
    }
  }

  // Its gain over the untuned choice, if that is proven. The samples are fresh, since the best of
  // several is also the luckiest.
  std::optional<double> race(size_t choice) {
    Samples own, untuned, gains;
    for (size_t round = 1; round <= kMostSamples; ++round) {
      const Round times = time_round({0, choice});
      insert(own, times.at(choice));
      insert(untuned, times.at(0));
      insert(gains, times.at(0) / times.at(choice));
      if (round >= kFastestToWin && kLeastGain * own[kFastestToWin - 1] < untuned[0]) {
        return gains[round / 2] > kLeastGain ? gains[round / 2] : untuned[0] / own[0];
      }
      if (round != kRounds) continue;
      if (gains[kRounds - kRoundsToWin] > kLeastGain) return gains[round / 2];
      if (!is_beaten(0)) break;
    }
    return std::nullopt;
  }

 private:
  using Round = std::map<size_t, double>;

  // In a new order, so that no slow spell keeps hitting the same one.
  Round time_round(std::vector<size_t> choices) {
    std::shuffle(choices.begin(), choices.end(), random_);
    Round times;
    for (const size_t choice : choices) insert(samples_[choice], times[choice] = sample_(choice));
    for (const auto& [a, first] : times) {
      for (const auto& [b, second] : times) {
        Score& score = scores_[{a, b}];
        ++score.rounds;
        score.wins += kTie * first < second;
      }
    }
    return times;
  }

  bool leads_in_rounds(size_t a, size_t b, int least_wins) const {
    const auto found = scores_.find({a, b});
    if (found == scores_.end()) return false;
    return found->second.wins >= std::max<double>(0.75 * found->second.rounds, least_wins);
  }

  struct Score {
    int rounds = 0, wins = 0;
  };

  const std::function<double(size_t)>& sample_;
  std::vector<Samples> samples_;
  std::map<std::pair<size_t, size_t>, Score> scores_;  // of the first against the second
  std::minstd_rand random_;
};

}  // namespace

std::optional<Winner> find_fastest(const std::vector<double>& first_samples,
                                   const std::function<double(size_t)>& sample,
                                   const std::function<bool()>& has_time) {
  Timings timings(first_samples, sample);
  timings.review(has_time);
  for (int races = 0; races < kMostRaces && (!races || has_time()); ++races) {
    const size_t leader = timings.leader();
    const std::optional<double> gain = leader ? timings.race(leader) : std::nullopt;
    const Winner winner = gain ? Winner{leader, *gain} : Winner{0, 1};
    timings.review(has_time);
    // The untuned choice has won no race, so none may be in doubt.
    if (!timings.is_beaten(winner.index) && (gain || timings.in_doubt(0, kDoubtToStay).empty()))
      return winner;
  }
  return std::nullopt;
}

}  // namespace oarlock::bench
