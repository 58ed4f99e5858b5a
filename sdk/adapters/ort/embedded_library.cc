// Reads the op library that onnx_runtime.py appended to this shared object. The format is there.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <map>

#include "core/cpu.h"
#include "core/text.h"
#include "node.h"

namespace oarlock::ort {
namespace {

constexpr std::string_view kMagic = "oarlock cargo 1\n";

[[noreturn]] void fail_to(const char* action, std::string_view what) {
  core::fail(Fault::kLibrary, "cannot ", action, " ", what, ": ", std::strerror(errno));
}

// Mapped for good, since a tuning record may ask for another target later.
std::string_view map_file(const char* path) {
  const int file = open(path, O_RDONLY | O_CLOEXEC);
  struct stat status;
  if (file < 0 || fstat(file, &status)) fail_to("read", path);
  void* data = mmap(nullptr, status.st_size, PROT_READ, MAP_PRIVATE, file, 0);
  close(file);
  if (data == MAP_FAILED) fail_to("map", path);
  return {static_cast<const char*>(data), static_cast<size_t>(status.st_size)};
}

using Sections = std::multimap<std::string_view, std::string_view>;

Sections read_sections(const char* path) {
  std::string_view rest = map_file(path);
  const auto damaged = [&] {
    core::fail(Fault::kLibrary, path, " has lost its ops, as it does when it is stripped; make it ",
               "again with ol.onnxruntime_library");
  };
  const auto take = [&](uint64_t bytes) {
    if (bytes > rest.size()) damaged();
    rest.remove_suffix(bytes);
    return std::string_view(rest.data() + rest.size(), bytes);
  };
  const auto take_number = [&] {
    uint64_t number;
    std::memcpy(&number, take(sizeof number).data(), sizeof number);
    return number;
  };
  if (take(kMagic.size()) != kMagic) damaged();
  Sections sections;
  for (uint64_t count = take_number(); count; --count) {
    const std::string_view key = take(take_number());
    sections.emplace(key, take(take_number()));
  }
  if (!sections.count("name") || !sections.count("fingerprint")) damaged();
  return sections;
}

// A path that dlopen can open. The file stays open, so that no other ever gets that path.
std::string in_memory(const std::string& name, std::string_view bytes) {
  const int file = memfd_create(name.c_str(), MFD_CLOEXEC);
  if (file < 0) fail_to("make a file in memory for", name);
  while (!bytes.empty()) {
    const ssize_t written = write(file, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail_to("make a file in memory for", name);
    bytes.remove_prefix(std::max<ssize_t>(written, 0));
  }
  // dlopen knows a library by its path, also one that others opened so and whose file they closed.
  std::string path = core::concat("/proc/self/fd/", file);
  while (dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD)) path.insert(0, "/.");
  return path;
}

}  // namespace

EmbeddedLibrary open_embedded_library() {
  Dl_info self;
  if (!dladdr(&api_table, &self)) core::fail(Fault::kLibrary, "cannot find the library's own file");
  const Sections sections = read_sections(self.dli_fname);
  const auto text = [&](const char* key) { return std::string(sections.find(key)->second); };
  const std::string name = text("name");

  std::vector<std::string> targets;
  for (const std::string& target : core::cpu_targets()) {
    if (sections.count(target)) targets.push_back(target);
  }
  const auto source = [sections, name](const std::string& key) {
    const std::string target = core::target_of(key);
    return core::open_shared_object(in_memory(name + "." + target, sections.find(key)->second),
                                    target);
  };
  core::Macros macros{core::parse_macros(sections.count("knobs") ? text("knobs") : ""), {}};
  macros.held.emplace();
  for (const auto& [key, value] : sections) macros.held->emplace_back(key);

  // Without these, ONNX Runtime would only say that it knows no such op.
  std::vector<std::string> absent;
  for (const auto& [key, value] : sections) {
    if (key != "only_on") continue;
    std::vector<std::string> homes = core::fields_of(value, ' ');
    const std::string op = homes[0];
    homes.erase(homes.begin());
    if (!targets.empty() && std::count(homes.begin(), homes.end(), targets[0])) continue;
    absent.push_back(core::concat(name, ".", op, " exists only on ", core::join(homes)));
  }
  if (!absent.empty()) {
    const std::string problem =
        core::concat(core::join(absent), ", and this process uses ", core::cpu_targets()[0]);
    if (absent.size() == sections.count("op")) core::fail(Fault::kLibrary, problem);
    std::fprintf(stderr, "oarlock: %s\n", problem.c_str());
  }
  const core::Library::Identity identity{name, name, text("fingerprint")};
  EmbeddedLibrary embedded{
      std::make_shared<core::Library>(identity, targets, source, core::Library::DevicePart(),
                                      std::move(macros)),
      {}};
  for (const auto& [key, value] : sections) {
    if (key == "op") embedded.ops.emplace_back(value);
  }
  return embedded;
}

}  // namespace oarlock::ort
