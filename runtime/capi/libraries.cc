#include "runtime/capi/libraries.h"

#include <dirent.h>
#include <dlfcn.h>
#include <link.h>
#include <linux/memfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "core/cpu.h"
#include "core/locks.h"
#include "core/registry.h"
#include "runtime/capi/bytes.h"
#include "runtime/capi/json.h"
#include "runtime/capi/linked.h"
#include "runtime/capi/status.h"

namespace oarlock::capi {
namespace {

constexpr std::string_view kManifestSuffix = ".oarlock.json";
constexpr int kManifestVersion = 1;

bool ends_with(std::string_view text, std::string_view suffix) {
  return text.size() >= suffix.size() && text.substr(text.size() - suffix.size()) == suffix;
}

// The targets that run here, best first, of those that a map has as keys.
template <class Map>
std::vector<std::string> runnable(const Map& built) {
  std::vector<std::string> targets;
  for (const std::string& target : core::cpu_targets()) {
    if (built.count(target)) targets.push_back(target);
  }
  return targets;
}

template <class Map>
core::Macros macros_of(std::string_view text, const Map& built) {
  std::vector<std::string> keys;
  for (const auto& item : built) keys.push_back(item.first);
  return {core::parse_macros(text), std::move(keys)};
}

// By an op's name, the targets that have it.
using Homes = std::map<std::string, std::vector<std::string>>;

struct Absences {
  core::Mutex mutex;
  Homes homes;
};

Absences& absences() {
  return core::lazy_static([] { return Absences(); });
}

// Of the ops that the target lacks.
void note_absences(const std::string& library, const Homes& homes, const std::string& target) {
  Absences& all = absences();
  const std::lock_guard lock(all.mutex);
  for (const auto& [op, targets] : homes) {
    if (!std::count(targets.begin(), targets.end(), target))
      all.homes[library + "." + op] = targets;
  }
}

std::string needs(const std::vector<std::string>& targets) {
  return concat("exists only on ", core::join(targets), ", and this process uses ",
                core::cpu_targets()[0]);
}

// Records are constants, so they can be read on any CPU.
Homes homes_in(const LinkedOps* first, const LinkedOps* end) {
  Homes homes;
  for (const LinkedOps* row = first; row != end; ++row) {
    if (core::target_of(row->key) != row->key) continue;
    for (auto record = row->records_begin; record != row->records_end; ++record) {
      const std::string op = (*record)->op;
      if ((*record)->kind == OARLOCK_RECORD_OP) homes[op].push_back(row->key);
      if ((*record)->kind == OARLOCK_RECORD_GRAD) homes[op + "_grad"].push_back(row->key);
    }
  }
  return homes;
}

std::vector<core::Definition> open_linked(const LinkedOps& ops) {
  auto& next_of =
      core::lazy_static([] { return std::map<const LinkedOps*, const Constructor*>(); });
  {
    const std::lock_guard lock(core::lazy_static([] { return core::Mutex(); }));
    // After one has thrown, the next attempt goes on from there.
    const Constructor*& next = next_of.emplace(&ops, ops.constructors_begin).first->second;
    for (; next != ops.constructors_end; ++next) (*next)();
  }
  oarlock_library library{};
  library.struct_size = sizeof library;
  library.abi_version = OARLOCK_ABI_VERSION;
  library.records_begin = ops.records_begin;
  library.records_end = ops.records_end;
  return core::read_definitions(library, core::target_of(ops.key));
}

struct Built {
  std::string name, fingerprint;
  std::map<std::string, std::string> paths;  // by key
  std::string macros = {};
  Homes homes = {};  // of the ops that some target lacks
};

std::string manifest_in(const std::string& folder, DIR& entries) {
  std::vector<std::string> names;
  while (const dirent* entry = readdir(&entries)) {
    if (ends_with(entry->d_name, kManifestSuffix)) names.push_back(entry->d_name);
  }
  if (names.size() != 1) {
    refuse(OARLOCK_ERROR_LIBRARY, folder, " has ", names.size(), " files named *", kManifestSuffix,
           ", and a built library has one");
  }
  return concat(folder, "/", names[0]);
}

Built read_manifest(const std::string& path) {
  try {
    const Json manifest = parse_json(read_file(path).view, "it");
    if (const int64_t version = manifest.field("version", Json::kInt).integer;
        version != kManifestVersion) {
      refuse(OARLOCK_ERROR_LIBRARY, path, " has format version ", version,
             ", and this library reads version ", kManifestVersion);
    }
    Built built{manifest.field("name", Json::kString).text,
                manifest.field("fingerprint", Json::kString).text,
                {}};
    const std::string folder = path.substr(0, path.rfind('/') + 1);
    for (const Json& file : manifest.field("targets", Json::kObject).items) {
      built.paths[file.key] = folder + file.as(Json::kString, file.key).text;
    }
    built.macros = manifest["knobs"].text;
    for (const Json& op : manifest["only_on"].items) {
      for (const Json& target : op.items) built.homes[op.key].push_back(target.text);
    }
    return built;
  } catch (const Malformed& error) {
    refuse(OARLOCK_ERROR_LIBRARY, path, " is damaged: ", error.what());
  }
}

// FNV-1a, with its 64-bit constants.
std::string digest(std::string_view bytes) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const unsigned char byte : bytes) hash = (hash ^ byte) * 0x100000001b3;
  return concat(hash);
}

// The best target that one of its sources was compiled for, by the notes that op.h leaves.
std::string needed_target(std::string_view bytes) {
  using namespace std::string_view_literals;
  for (const std::string& target : core::all_targets()) {
    if (bytes.find(concat("\1\0\0\0oarlock\0"sv, target, "\0"sv)) != bytes.npos) return target;
  }
  return "baseline";
}

Built read_shared_object(const std::string& path) {
  const Bytes bytes = read_file(path);
  const std::string target = needed_target(bytes.view);
  std::string name = path.substr(path.rfind('/') + 1);
  name = name.substr(0, name.rfind(".so"));
  if (ends_with(name, "." + target)) name.resize(name.size() - target.size() - 1);
  return {name, digest(bytes.view), {{target, path}}};
}

// The dynamic loader would crash on a file that is cut short. Its section headers come last.
void require_whole(const std::string& path, std::string_view bytes) {
  ElfW(Ehdr) header{};
  bytes.copy(reinterpret_cast<char*>(&header), sizeof header);
  if (std::memcmp(header.e_ident, ELFMAG, SELFMAG) ||
      header.e_ident[EI_CLASS] != (sizeof(void*) == 8 ? ELFCLASS64 : ELFCLASS32)) {
    refuse(OARLOCK_ERROR_LIBRARY, path, " is not a shared object for this platform");
  }
  if (bytes.size() < sizeof header || header.e_shoff > bytes.size() ||
      size_t{header.e_shnum} * header.e_shentsize > bytes.size() - header.e_shoff) {
    refuse(OARLOCK_ERROR_LIBRARY, path, " is truncated");
  }
}

// dlopen answers a spelling that it has seen with the code that it opened then.
std::string fresh_spelling(const std::string& path, std::string_view bytes) {
  auto& digests_of =
      core::lazy_static([] { return std::map<std::string, std::vector<std::string>>(); });
  const std::string now = digest(bytes);
  const std::lock_guard lock(core::lazy_static([] { return core::Mutex(); }));
  std::vector<std::string>& digests = digests_of[path];
  const size_t version = std::find(digests.begin(), digests.end(), now) - digests.begin();
  if (version == digests.size()) digests.push_back(now);
  std::string spelling = path;
  for (size_t i = 0; i <= version; ++i) spelling.insert(path.rfind('/') + 1, "./");
  return spelling;
}

// The path of a file in memory, or nothing. It stays open, and goes by this process's number, so
// that a debugger finds its symbols.
std::string copy_to_memory(std::string_view bytes) {
  char process[16] = {};
  if (readlink("/proc/self", process, sizeof process - 1) <= 0) return "";
  // Android has a function for this only from API level 30 on.
  const auto file = static_cast<int>(syscall(SYS_memfd_create, "oarlock ops", MFD_CLOEXEC));
  if (file < 0) return "";
  if (write(file, bytes.data(), bytes.size()) == static_cast<ssize_t>(bytes.size())) {
    return concat("/proc/", process, "/fd/", file);
  }
  close(file);
  return "";
}

// One for each version of the file. Nothing if it looks for libraries beside itself.
std::string private_copy(const std::string& path, std::string_view bytes) {
  if (bytes.find("$ORIGIN") != bytes.npos || bytes.find("${ORIGIN}") != bytes.npos) return "";
  auto& copies = core::lazy_static([] { return std::map<std::string, std::string>(); });
  const std::string version = concat(digest(bytes), " ", path);
  const std::lock_guard lock(core::lazy_static([] { return core::Mutex(); }));
  std::string& copy = copies[version];
  if (copy.empty()) copy = copy_to_memory(bytes);
  return copy;
}

// The loader maps what it opens, so it gets a copy, unless the system won't run code from there.
std::vector<core::Definition> open_file(const std::string& path, const std::string& target) {
  const Bytes bytes = read_file(path);
  require_whole(path, bytes.view);
  std::string opened = private_copy(path, bytes.view);
  if (!opened.empty()) opened = fresh_spelling(opened, bytes.view);
  if (opened.empty() || !dlopen(opened.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    opened = fresh_spelling(path, bytes.view);
  }
  try {
    return core::open_shared_object(opened, target);
  } catch (const core::Error& error) {
    std::string message = error.what();
    if (const size_t at = message.find(opened); at != message.npos) {
      message.replace(at, opened.size(), path);
    }
    if (dynamic_cast<const core::NoOps*>(&error)) throw core::NoOps(error.fault, message);
    core::fail(error.fault, message);
  }
}

// Such a program has no loader, and a library would bring a second copy of the C runtime into it.
// Every object is asked, since only glibc lists the program first.
bool is_fully_static() {
  const auto names_loader = [](dl_phdr_info* object, size_t, void*) -> int {
    const auto is_loader = [](const ElfW(Phdr) & segment) { return segment.p_type == PT_INTERP; };
    return std::any_of(object->dlpi_phdr, object->dlpi_phdr + object->dlpi_phnum, is_loader);
  };
  return !dl_iterate_phdr(names_loader, nullptr);
}

}  // namespace

void register_linked_libraries() {
  static const LinkedOps* next = kLinkedOps;
  const std::lock_guard lock(core::lazy_static([] { return core::WorkMutex(); }));
  while (next->name) {
    std::map<std::string, const LinkedOps*> by_key;
    const LinkedOps* end = next;
    for (; end->name && !std::strcmp(end->unit, next->unit); ++end) by_key[end->key] = end;
    const std::vector<std::string> targets = runnable(by_key);
    note_absences(next->name, homes_in(next, end), targets.empty() ? "" : targets[0]);
    // A library for better CPUs is no obstacle to a model that does not call it.
    if (!targets.empty()) {
      const auto source = [by_key](const std::string& x) { return open_linked(*by_key.at(x)); };
      core::register_library(std::make_shared<core::Library>(
          core::Library::Identity{next->name, next->unit, next->fingerprint}, targets, source,
          core::Library::DevicePart(), macros_of(next->macros, by_key)));
    }
    next = end;
  }
}

void load_library(const std::string& path, const std::optional<std::string>& name) {
  if (is_fully_static()) {
    refuse(OARLOCK_ERROR_LIBRARY, "a fully static program cannot load ", path,
           ": link it in, with `oarlock export --ops`");
  }
  register_linked_libraries();  // first, so that the latest load wins
  const std::unique_ptr<DIR, int (*)(DIR*)> folder(opendir(path.c_str()), closedir);
  if (!folder && errno != ENOTDIR) refuse_file(path);
  const Built built = folder                             ? read_manifest(manifest_in(path, *folder))
                      : ends_with(path, kManifestSuffix) ? read_manifest(path)
                                                         : read_shared_object(path);
  const std::vector<std::string> targets = runnable(built.paths);
  if (targets.empty()) {
    std::vector<std::string> all;
    for (const auto& [key, file] : built.paths) {
      if (core::target_of(key) == key) all.push_back(key);
    }
    refuse(OARLOCK_ERROR_LIBRARY, path, " was built for ", core::join(all),
           ", and this process runs only ", core::join(core::cpu_targets()));
  }
  const std::string chosen = name.value_or(built.name);
  note_absences(chosen, built.homes, targets[0]);
  std::shared_ptr<core::Library> library;
  try {
    library = std::make_shared<core::Library>(
        core::Library::Identity{chosen, chosen, built.fingerprint}, targets,
        [paths = built.paths](const std::string& key) {
          return open_file(paths.at(key), core::target_of(key));
        },
        core::Library::DevicePart(), macros_of(built.macros, built.paths));
  } catch (const core::NoOps&) {
    if (built.homes.empty()) throw;
    const auto& [op, homes] = *built.homes.begin();
    refuse(OARLOCK_ERROR_LIBRARY, path, " has no op for this CPU: ", op, " ", needs(homes));
  }
  // Now, and not when a tuning record first asks: the files may be others by then.
  for (const auto& [key, file] : built.paths) {
    try {
      library->preload(key);
    } catch (const core::Error& error) {
      // A combination with other schemas only costs its records.
      if (error.fault != core::Fault::kSchema || core::target_of(key) == key) throw;
    }
  }
  core::register_library(library);
}

std::string why_absent(const std::string& op) {
  std::vector<std::string> targets;
  {
    Absences& all = absences();
    const std::lock_guard lock(all.mutex);
    if (const auto found = all.homes.find(op); found != all.homes.end()) targets = found->second;
  }
  return targets.empty() ? "" : needs(targets);
}

}  // namespace oarlock::capi
