#include "core/library.h"

#include <dlfcn.h>

#include <algorithm>

#include "core/error.h"

namespace oarlock::core {

Library::Library(Identity identity, std::vector<std::string> targets, Source source)
    : identity_(std::move(identity)),
      targets_(std::move(targets)),
      source_(std::move(source)),
      loaded_(std::make_unique<std::atomic<const Target*>[]>(targets_.size())) {
  if (targets_.empty()) fail(Fault::kLibrary, identity_.name, " has no target that can run here");
  tuning_ = std::make_unique<TuningSlot[]>(load(0).ops.size());
}

Library::~Library() {
  for (size_t i = 0; i < targets_.size(); ++i) delete loaded_[i].load();
}

int Library::find_target(std::string_view target) const {
  const auto found = std::find(targets_.begin(), targets_.end(), target);
  return found == targets_.end() ? -1 : static_cast<int>(found - targets_.begin());
}

const Definition* Library::on_target(size_t op, size_t target) const {
  const Target* loaded = loaded_[target].load(std::memory_order_acquire);
  return (loaded ? *loaded : load(target)).twins[op];
}

// No lock is held while the source runs, since it may need the caller's own (Python's). Threads
// that race here each read the target, and all but one throw theirs away.
const Library::Target& Library::load(size_t target) const {
  auto fresh = std::make_unique<Target>();
  fresh->ops = source_(targets_[target]);
  for (const Definition& op : target ? ops() : fresh->ops) {
    const auto twin = std::find_if(fresh->ops.begin(), fresh->ops.end(),
                                   [&](const Definition& other) { return other.name == op.name; });
    const bool exists = twin != fresh->ops.end();
    if (exists && twin->schema.text != op.schema.text) {
      fail(Fault::kSchema, op.name, " has one schema on ", targets_[0], " and another on ",
           targets_[target]);
    }
    fresh->twins.push_back(exists ? &*twin : nullptr);
  }
  const Target* winner = nullptr;
  return loaded_[target].compare_exchange_strong(winner, fresh.get()) ? *fresh.release() : *winner;
}

std::vector<Definition> open_shared_object(const std::string& path, const std::string& target) {
  // Never closed: other threads may be inside it, and its thread-local data has destructors.
  void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!handle) fail(Fault::kLibrary, "cannot open the op library: ", dlerror());
  const auto entry =
      reinterpret_cast<decltype(&oarlock_library_entry)>(dlsym(handle, "oarlock_library_entry"));
  if (!entry) {
    fail(Fault::kLibrary, path,
         " is not an op library: none of its sources includes <oarlock/op.h>");
  }
  const oarlock_library& library = *entry();
  if (library.abi_version < 1 || library.abi_version > OARLOCK_ABI_VERSION) {
    fail(Fault::kLibrary, path, " was built for ABI version ", library.abi_version,
         ", and this Oarlock has version ", OARLOCK_ABI_VERSION,
         ": build the library again, or upgrade Oarlock");
  }
  std::vector<Definition> ops = read_definitions(library, target);
  if (ops.empty()) fail(Fault::kSchema, path, " declares no op: its sources have no OL_OP");
  return ops;
}

}  // namespace oarlock::core
