// Tells a thread that has returned before a barrier, which a GPU counts as arrived, from one that
// has gone around it.
#pragma once

#include <oarlock/detail/cudasim/machine.h>

#include <algorithm>
#include <vector>

namespace oarlock::watcher {

class Exits {
  using Site = detail::cudasim::Site;

 public:
  void begin_block(int threads) {
    std::fill_n(returns_, threads, kNoReturn);
    gone_.clear(), passed_.clear();
  }

  void on_return(int thread, Site site) { returns_[thread] = site; }
  // So the thread's latest `return` was out of some function that it called.
  void on_work(int thread) { returns_[thread].line = 0; }
  void on_exit(int thread) { gone_.push_back(thread); }

  // A thread that has exited since the last barrier and went around this one, or -1.
  int bypasser(Site barrier) {
    const auto is_it = [&](Site site) {
      return site.line == barrier.line && site.file == barrier.file;
    };
    // In a loop, a thread may pass a barrier and return below it while the others come back.
    const bool is_new = std::none_of(passed_.begin(), passed_.end(), is_it);
    if (is_new) passed_.push_back(barrier);
    for (const int thread : gone_) {
      const Site exit = returns_[thread];
      const bool below = exit.function == barrier.function && exit.line > barrier.line;
      if (!exit.line || (is_new && below)) return thread;
    }
    gone_.clear();
    return -1;
  }

 private:
  static inline const Site kNoReturn{"", 0};

  Site returns_[detail::cudasim::kMostThreads];
  std::vector<int> gone_;
  std::vector<Site> passed_;
};

}  // namespace oarlock::watcher
