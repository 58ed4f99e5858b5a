#include "runtime/core/plan.h"

namespace oarlock::runtime {

std::shared_ptr<const Plan> PlanCache::find(std::string_view key) {
  const std::lock_guard lock(mutex_);
  const auto found = by_key_.find(key);
  if (found == by_key_.end()) return nullptr;
  entries_.splice(entries_.begin(), entries_, found->second);
  return found->second->plan;
}

std::shared_ptr<const Plan> PlanCache::add(std::string key, std::shared_ptr<Plan> plan) {
  const std::lock_guard lock(mutex_);
  if (const auto found = by_key_.find(key); found != by_key_.end()) return found->second->plan;
  plan->id = ++last_id_;
  entries_.push_front({std::move(key), plan});
  by_key_.emplace(entries_.front().key, entries_.begin());
  bytes_ += entries_.front().bytes();
  while (entries_.size() > 1 && (entries_.size() > most_plans_ || bytes_ > kMostBytes)) {
    bytes_ -= entries_.back().bytes();
    by_key_.erase(entries_.back().key);
    entries_.pop_back();
  }
  return plan;
}

size_t PlanCache::size() {
  const std::lock_guard lock(mutex_);
  return entries_.size();
}

}  // namespace oarlock::runtime
