// A library of ops, with a shared object for each target and combination of macro knobs.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/definition.h"
#include "core/error.h"
#include "core/macros.h"
#include "core/tuning_slot.h"

namespace oarlock::core {

// A shared object has no op. That is no fault in a lesser target: its ops may all be under
// `#ifdef`.
struct NoOps : Error {
  using Error::Error;
};

class Library {
 public:
  struct Identity {
    std::string name;         // its ops are registered as `name.op`
    std::string unit;         // what a later load replaces; libraries may share a name
    std::string fingerprint;  // of the source, whatever the target and the machine
  };
  // Gives the ops of one key. It may build them first; if it throws, it is asked again next time.
  using Source = std::function<std::vector<Definition>(const std::string& key)>;

  // The part of a library that CUDA sources make.
  struct DevicePart {
    std::vector<std::string> targets;
    std::string declarer;     // a target to read at once for its own ops, or empty
    std::string fingerprint;  // of those sources
    std::function<const oarlock_library&(const std::string& key)> source;
  };

  // Reads the first CPU target now, and each of the others when it is first needed.
  Library(Identity identity, std::vector<std::string> targets, Source source,
          DevicePart device = {}, Macros macros = {});
  ~Library();

  const Identity& identity() const { return identity_; }
  // The CPU's, best first. There are none if every source is CUDA.
  const std::vector<std::string>& targets() const { return targets_; }
  const DevicePart& device_part() const { return device_; }
  const Macros& macros() const { return macros_; }
  // The CPU's, then the devices'. Targets are numbered in this order.
  const std::vector<std::string>& all_targets() const { return all_targets_; }
  int find_target(std::string_view target) const;  // its number, or -1
  // As the first CPU target defines them, or else the declarer.
  const std::vector<Definition>& ops() const { return declared_.ops; }

  // ops()[op] as another target defines it, or null if that lacks it. Thread-safe.
  const Definition* on_target(size_t op, size_t target) const;
  // The same, built with a combination from Macros::combination. Throws if that lacks it. Each of
  // its variants has the macros among its knobs, with the one value that it was built with.
  const Definition& in_combination(size_t op, size_t target, const Knobs& combination) const;
  // Reads a key's ops now, if its target is one of the library's.
  void preload(std::string_view key) const;

  TuningSlot& tuning(size_t op, bool on_card) const { return tuning_[2 * op + on_card]; }

 private:
  struct Target {
    std::vector<Definition> ops;
    std::vector<const Definition*> twins;  // in the order of the first target's ops
  };
  struct Combined : Target {
    std::string key;
    const Combined* next;
  };
  void adopt_device_ops();
  void add_macros(std::vector<Definition>& ops, const Knobs& combination) const;
  void read(size_t target, const Knobs& combination, Target& fresh) const;
  const Target& load(size_t target) const;
  const Target& load(size_t target, const Knobs& combination) const;

  Identity identity_;
  std::vector<std::string> targets_, all_targets_;
  Source source_;
  DevicePart device_;
  Macros macros_;
  Target declared_;
  std::unique_ptr<std::atomic<const Target*>[]> loaded_;
  mutable std::atomic<const Combined*> combined_{nullptr};
  std::unique_ptr<TuningSlot[]> tuning_;
};

// An op, which keeps its library alive.
struct Op {
  std::shared_ptr<const Library> library;
  size_t index = 0;

  const Definition& definition() const { return library->ops()[index]; }
  std::string qualified_name() const { return library->identity().name + "." + definition().name; }
};

// The op as it runs on a kind of device, or null if it has no kernel there. It may build a target.
// An op of views runs anywhere.
const Definition* on_device(const Op& op, DeviceKind kind);

// Opens a shared object, for good. The CPU must be able to run its target. May throw NoOps.
const oarlock_library& open_records(const std::string& path);
// The same, and reads its ops.
std::vector<Definition> open_shared_object(const std::string& path, const std::string& target);

}  // namespace oarlock::core
