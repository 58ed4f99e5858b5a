#include "core/tuning.h"

#include <algorithm>

#include "core/locks.h"
#include "core/tuning_key.h"

namespace oarlock::core {

// An op's records for this source and device. A call finds its own by its key's text once, and by
// its key's hash from then on.
struct TuningTable {
  struct Entry {
    std::string key;
    Record record;
    std::atomic<const Tuned*> tuned{nullptr};

    ~Entry() { delete tuned.load(); }
  };
  // A word of the memo is the top of a hash over an entry's number, counted from 1, or over 0 for a
  // call without a record. The file's size limit keeps that number within its bits.
  static constexpr uint64_t kNumberMask = (uint64_t{1} << 22) - 1;
  static constexpr int kMemoBits = 9;
  static constexpr size_t kWays = 4;

  TuningTable(const Schema& schema, size_t count) : keyed(schema), entries(count) {}

  const KeyedParams keyed;
  std::vector<Entry> entries;  // sorted
  std::atomic<uint64_t> memo[(1 << kMemoBits) + kWays] = {};
  std::shared_ptr<TuningTable> older;
};

namespace {

using Entry = TuningTable::Entry;

bool starts_with(std::string_view text, std::string_view prefix) {
  return text.substr(0, prefix.size()) == prefix;
}

[[gnu::noinline]] void update_slot(const Op& op, bool on_card, TuningSlot& slot) {
  const uint64_t generation = tuning_generation;
  const std::shared_ptr<const Tuning> tuning = current_tuning();
  const Records& records = tuning->records;

  // The prefix names the CPU, which costs a read of /proc: an op without records never asks.
  const std::string name = concat(escape(op.qualified_name()), kFieldSeparator);
  auto first = records.lower_bound(name), last = first;
  if (first != records.end() && starts_with(first->first, name)) {
    // A machine's cards may differ, so their slot has the records of every model.
    const std::string prefix = on_card ? source_prefix(op, on_card) : tuning_prefix(op, {});
    first = last = records.lower_bound(prefix);
    while (last != records.end() && starts_with(last->first, prefix)) ++last;
  }

  const auto same = [](const Records::value_type& line, const Entry& entry) {
    return line.first == entry.key && line.second.text() == entry.record.text();
  };
  const std::lock_guard lock(lazy_static([] { return Mutex(); }));
  if (slot.generation >= generation) return;  // another thread was faster
  const TuningTable* old = slot.newest.get();
  if (first != last &&
      !(old && std::equal(first, last, old->entries.begin(), old->entries.end(), same))) {
    auto table = std::make_shared<TuningTable>(op.definition().schema, std::distance(first, last));
    auto line = first;
    for (Entry& entry : table->entries) std::tie(entry.key, entry.record) = *line++;
    table->older = std::move(slot.newest);
    slot.newest = std::move(table);
  }
  slot.table = first == last ? nullptr : slot.newest.get();
  slot.generation = generation;
}

// Throws what keeps the record from being followed.
void fit(const Op& op, const Call& call, const Record& record, Tuned& tuned) {
  const std::string target = record.variant.substr(record.variant.find('@') + 1);
  const int index = op.library->find_target(target);
  const bool here = index >= 0 && kind_of_target(target) == call.device.kind;
  const Definition* twin = here ? op.library->on_target(op.index, index) : nullptr;
  if (!twin) fail(Fault::kValue, "the op has no target ", target, " here");
  if (const Knobs combination = op.library->macros().combination(record.knobs);
      !combination.empty()) {
    twin = &op.library->in_combination(op.index, index, combination);
    if (twin->shape) tuned.reshaper = twin;
  }
  const auto variant =
      std::find_if(twin->variants.begin(), twin->variants.end(),
                   [&](const Variant& each) { return escape(each.label()) == record.variant; });
  if (variant == twin->variants.end()) fail(Fault::kValue, "there is no such variant");

  tuned.knobs = variant->knob_defaults;
  const std::vector<const char*>& names = variant->knob_names;
  for (const auto& [name, value] : record.knobs) {
    size_t knob = 0;
    while (knob < names.size() && escape(names[knob]) != name) ++knob;
    if (knob == names.size() ||
        !std::count(variant->knob_values[knob].begin(), variant->knob_values[knob].end(), value)) {
      fail(Fault::kValue, "it has no knob value ", name, "=", value);
    }
    tuned.knobs[knob] = value;
  }
  tuned.kernel = find_function(variant->kernels, call.dtypes);
  if (!tuned.kernel && !variant->kernels.empty())
    fail(Fault::kValue, "it has no kernel for these dtypes");
  tuned.prepare = find_function(variant->prepares, call.dtypes);
  tuned.threads = record.threads;
  tuned.variant = &*variant;
}

// No lock is held, since loading a target may need Python's. Of threads that race, one wins.
[[gnu::noinline]] const Tuned* resolve(const Op& op, const Call& call, Entry& entry) {
  auto fresh = std::make_unique<Tuned>();
  fresh->record = &entry.record;
  try {
    fit(op, call, entry.record, *fresh);
  } catch (const std::exception& error) {
    const std::string_view message = error.what();
    fresh->misfit = message.substr(0, message.find('\n'));
  }
  const Tuned* winner = nullptr;
  return entry.tuned.compare_exchange_strong(winner, fresh.get()) ? fresh.release() : winner;
}

[[gnu::noinline]] uint64_t number_of(const TuningTable& table, const Op& op, const Call& call,
                                     const Variant& untuned, int threads) {
  const std::string key = tuning_key(op, call, untuned, threads);
  const auto found = std::partition_point(table.entries.begin(), table.entries.end(),
                                          [&](const Entry& entry) { return entry.key < key; });
  return found != table.entries.end() && found->key == key ? found - table.entries.begin() + 1 : 0;
}

}  // namespace

const Tuned* find_tuned(const Op& op, const Call& call, const Variant& untuned, int threads) {
  const bool on_card = call.device.kind == DeviceKind::kCuda;
  TuningSlot& slot = op.library->tuning(op.index, on_card);
  if (slot.generation != tuning_generation) update_slot(op, on_card, slot);
  TuningTable* table = slot.table;
  if (!table) return nullptr;

  constexpr uint64_t kMask = TuningTable::kNumberMask;
  const uint64_t hash = tuning_hash(table->keyed, call, untuned, threads + call.device.id);
  const uint64_t tag = (hash | (kMask + 1)) & ~kMask;  // never 0, which is a free word
  std::atomic<uint64_t>* words = table->memo + (hash >> (64 - TuningTable::kMemoBits));
  uint64_t word = 0;
  size_t way = 0;
  for (; way < TuningTable::kWays; ++way) {
    word = words[way].load(std::memory_order_relaxed);
    if (!word || (word & ~kMask) == tag) break;
  }
  if ((word & ~kMask) != tag) {
    word = tag | number_of(*table, op, call, untuned, threads);
    if (way == TuningTable::kWays) way = (hash >> 32) % TuningTable::kWays;
    words[way].store(word, std::memory_order_relaxed);
  }
  if (!(word & kMask)) return nullptr;
  Entry& entry = table->entries[(word & kMask) - 1];
  const Tuned* tuned = entry.tuned;
  return tuned ? tuned : resolve(op, call, entry);
}

std::string explain_miss(const std::string& key) {
  const std::shared_ptr<const Tuning> tuning = current_tuning();
  if (tuning->path.empty()) return "OARLOCK_TUNING is off";
  if (!tuning->problem.empty()) return concat(tuning->path, " ", tuning->problem);
  // By the first field in which the nearest record differs.
  constexpr const char* kMisses[kKeyFields - 1] = {
      "the op has no record",
      "its records are for another version of its source",
      "its records are for other devices",
      "its records are for other thread caps",
  };
  size_t end = 0;
  for (const char* miss : kMisses) {
    end = key.find(kFieldSeparator, end) + kFieldSeparator.size();
    const std::string prefix = key.substr(0, end);
    const auto nearest = tuning->records.lower_bound(prefix);
    if (nearest == tuning->records.end() || !starts_with(nearest->first, prefix)) return miss;
  }
  return concat("it has no record for ", key.substr(end));
}

}  // namespace oarlock::core
