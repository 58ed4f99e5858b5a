// A library of ops, with a shared object for each CPU target.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/definition.h"
#include "core/tuning_slot.h"

namespace oarlock::core {

class Library {
 public:
  struct Identity {
    std::string name;         // its ops are registered as `name.op`
    std::string unit;         // what a later load replaces; libraries may share a name
    std::string fingerprint;  // of the source, whatever the target and the machine
  };
  // Gives one target's ops. It may build them first; if it throws, it is asked again next time.
  using Source = std::function<std::vector<Definition>(const std::string& target)>;

  // Reads the first target now, and each of the others when it is first needed.
  Library(Identity identity, std::vector<std::string> targets, Source source);
  ~Library();

  const Identity& identity() const { return identity_; }
  const std::vector<std::string>& targets() const { return targets_; }  // best first
  int find_target(std::string_view target) const;                       // its index, or -1
  const std::vector<Definition>& ops() const { return loaded_[0].load()->ops; }

  // ops()[op] as another target defines it, or null if that lacks it. Thread-safe.
  const Definition* on_target(size_t op, size_t target) const;

  TuningSlot& tuning(size_t op) const { return tuning_[op]; }

 private:
  struct Target {
    std::vector<Definition> ops;
    std::vector<const Definition*> twins;  // in the order of the first target's ops
  };
  const Target& load(size_t target) const;

  Identity identity_;
  std::vector<std::string> targets_;
  Source source_;
  std::unique_ptr<std::atomic<const Target*>[]> loaded_;
  std::unique_ptr<TuningSlot[]> tuning_;
};

// An op, which keeps its library alive.
struct Op {
  std::shared_ptr<const Library> library;
  size_t index = 0;

  const Definition& definition() const { return library->ops()[index]; }
  std::string qualified_name() const { return library->identity().name + "." + definition().name; }
};

// Opens a shared object, for good, and reads its ops. The CPU must be able to run the target.
std::vector<Definition> open_shared_object(const std::string& path, const std::string& target);

}  // namespace oarlock::core
