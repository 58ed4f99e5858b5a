#include "core/library.h"

#include <dlfcn.h>

#include <algorithm>

namespace oarlock::core {

namespace {

template <class Definitions>
auto* find_named(Definitions& ops, const std::string& name) {
  const auto found =
      std::find_if(ops.begin(), ops.end(), [&](const Definition& op) { return op.name == name; });
  return found == ops.end() ? nullptr : &*found;
}

}  // namespace

Library::Library(Identity identity, std::vector<std::string> targets, Source source,
                 DevicePart device, Macros macros)
    : identity_(std::move(identity)),
      targets_(std::move(targets)),
      all_targets_(targets_),
      source_(std::move(source)),
      device_(std::move(device)),
      macros_(std::move(macros)) {
  if (targets_.empty() && device_.declarer.empty()) {
    fail(Fault::kLibrary, identity_.name, " has no target that can run here");
  }
  all_targets_.insert(all_targets_.end(), device_.targets.begin(), device_.targets.end());
  loaded_ = std::make_unique<std::atomic<const Target*>[]>(all_targets_.size());
  if (!targets_.empty()) declared_.ops = source_(targets_[0]);
  if (!device_.declarer.empty()) adopt_device_ops();
  add_macros(declared_.ops, {});
  for (const Definition& op : declared_.ops) {
    declared_.twins.push_back(op.device == DeviceKind::kCpu ? &op : nullptr);
  }
  if (!targets_.empty()) loaded_[0] = &declared_;
  tuning_ = std::make_unique<TuningSlot[]>(2 * ops().size());
}

Library::~Library() {
  for (size_t i = 0; i < all_targets_.size(); ++i) {
    if (loaded_[i] != &declared_) delete loaded_[i].load();
  }
  for (const Combined* each = combined_; each;) delete std::exchange(each, each->next);
}

void Library::adopt_device_ops() {
  const std::string& target = device_.declarer;
  for (Definition& op : read_definitions(device_.source(target), target, ops())) {
    if (!find_named(declared_.ops, op.name)) declared_.ops.push_back(std::move(op));
  }
  if (ops().empty())
    fail(Fault::kSchema, identity_.name, " declares no op: its sources have no OL_OP");
  // A CPU op may have its OL_GRAD in a CUDA source.
  for (Definition& op : declared_.ops) {
    const Definition* gradient = find_named(declared_.ops, op.name + "_grad");
    if (gradient && gradient->schema.params.back().role == Role::kGradInput) {
      op.gradient = gradient->name;
    }
  }
}

int Library::find_target(std::string_view target) const {
  const auto found = std::find(all_targets_.begin(), all_targets_.end(), target);
  return found == all_targets_.end() ? -1 : static_cast<int>(found - all_targets_.begin());
}

const Definition* Library::on_target(size_t op, size_t target) const {
  const Target* loaded = loaded_[target].load(std::memory_order_acquire);
  return (loaded ? *loaded : load(target)).twins[op];
}

const Definition& Library::in_combination(size_t op, size_t target,
                                          const Knobs& combination) const {
  const Definition* twin = load(target, combination).twins[op];
  if (twin) return *twin;
  fail(Fault::kValue, ops()[op].name, " does not exist on ", all_targets_[target], " with ",
       format_knobs(combination));
}

void Library::preload(std::string_view key) const {
  const int target = find_target(target_of(key));
  if (target < 0) return;
  const Knobs combination = combination_of(key);
  combination.empty() ? void(on_target(0, target)) : void(load(target, combination));
}

void Library::add_macros(std::vector<Definition>& ops, const Knobs& combination) const {
  for (const Macro& macro : macros_.knobs) {
    int64_t value = macro.values[0];
    for (const auto& knob : combination) value = knob.first == macro.name ? knob.second : value;
    for (Definition& op : ops) {
      for (Variant& variant : op.variants) {
        if (variant.find_knob(macro.name) >= 0) {
          fail(Fault::kSchema, op.name, ": ", macro.name,
               " is both an OL_KNOB and a macro knob; rename one");
        }
        variant.knob_names.push_back(macro.name.c_str());
        variant.knob_values.push_back({value});
        variant.knob_defaults.push_back(value);
      }
    }
  }
}

void Library::read(size_t target, const Knobs& combination, Target& fresh) const {
  const std::string& name = all_targets_[target];
  const std::string key = key_of(name, combination);
  backend_of(kind_of_target(name));  // without a card, says so before anything is built
  if (macros_.held && !std::count(macros_.held->begin(), macros_.held->end(), key)) {
    fail(Fault::kLibrary, identity_.name, " was built without ", format_knobs(combination), " for ",
         name, ": it holds the defaults, and the combinations that its tuning file had then");
  }
  if (target >= targets_.size()) {
    // A device's op takes its shape function from the CPU's sources, where a macro may change it.
    const auto has_shape = [](const Definition& op) {
      return op.shape && op.device == DeviceKind::kCpu;
    };
    const bool reshapes =
        !combination.empty() && std::any_of(ops().begin(), ops().end(), has_shape);
    const std::vector<Definition>& declared = reshapes ? load(0, combination).ops : ops();
    fresh.ops = read_definitions(device_.source(key), name, declared);
  } else {
    try {
      fresh.ops = source_(key);
    } catch (const NoOps&) {
    }
  }
  add_macros(fresh.ops, combination);
  for (const Definition& op : ops()) {
    const Definition* twin = find_named(fresh.ops, op.name);
    if (twin && twin->schema.text != op.schema.text) {
      fail(Fault::kSchema, op.name, " has one schema on ", op.variants[0].target,
           " and another on ", name, combination.empty() ? "" : " with ",
           format_knobs(combination));
    }
    fresh.twins.push_back(twin);
  }
}

// No lock is held while the source runs, since it may need the caller's own (Python's). Threads
// that race here each read the target, and all but one throw theirs away.
const Library::Target& Library::load(size_t target) const {
  auto fresh = std::make_unique<Target>();
  read(target, {}, *fresh);
  const Target* winner = nullptr;
  return loaded_[target].compare_exchange_strong(winner, fresh.get()) ? *fresh.release() : *winner;
}

const Library::Target& Library::load(size_t target, const Knobs& combination) const {
  const std::string key = key_of(all_targets_[target], combination);
  std::unique_ptr<Combined> fresh;
  for (const Combined* first = combined_;;) {
    for (const Combined* each = first; each; each = each->next) {
      if (each->key == key) return *each;
    }
    if (!fresh) {
      fresh = std::make_unique<Combined>();
      fresh->key = key;
      read(target, combination, *fresh);
    }
    fresh->next = first;
    if (combined_.compare_exchange_strong(first, fresh.get())) return *fresh.release();
  }
}

const Definition* on_device(const Op& op, DeviceKind kind) {
  const Definition& declared = op.definition();
  if (declared.is_view()) return &declared;
  if (kind == DeviceKind::kCpu) return declared.device == kind ? &declared : nullptr;
  const int target =
      op.library->find_target(kind == DeviceKind::kCuda ? kCudaTarget : kCudaSimTarget);
  return target < 0 ? nullptr : op.library->on_target(op.index, target);
}

const oarlock_library& open_records(const std::string& path) {
  // Never closed: other threads may be inside it, and its thread-local data has destructors.
  void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!handle) fail(Fault::kLibrary, "cannot open the op library: ", dlerror());
  const auto entry =
      reinterpret_cast<decltype(&oarlock_library_entry)>(dlsym(handle, "oarlock_library_entry"));
  if (!entry) {
    throw NoOps(Fault::kLibrary,
                path + " is not an op library: none of its sources includes <oarlock/op.h>");
  }
  const oarlock_library& library = *entry();
  if (library.abi_version < 1 || library.abi_version > OARLOCK_ABI_VERSION) {
    fail(Fault::kLibrary, path, " was built for ABI version ", library.abi_version,
         ", and this Oarlock has version ", OARLOCK_ABI_VERSION,
         ": build the library again, or upgrade Oarlock");
  }
  return library;
}

std::vector<Definition> open_shared_object(const std::string& path, const std::string& target) {
  std::vector<Definition> ops = read_definitions(open_records(path), target);
  if (ops.empty()) throw NoOps(Fault::kSchema, path + " declares no op: its sources have no OL_OP");
  return ops;
}

}  // namespace oarlock::core
