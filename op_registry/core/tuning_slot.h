// Where a library keeps one op's records. Only tuning.cc looks inside.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

namespace oarlock::core {

struct TuningTable;

struct TuningSlot {
  std::atomic<uint64_t> generation{0};       // the tuning_generation that `table` reflects
  std::atomic<TuningTable*> table{nullptr};  // null while the op has no record
  std::shared_ptr<TuningTable> newest;       // keeps the older ones too: calls may be in them
};

}  // namespace oarlock::core
