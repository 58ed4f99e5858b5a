#include "runtime/bench/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>

#include "runtime/capi/bytes.h"
#include "runtime/capi/status.h"

namespace oarlock::bench {
namespace {

using Stream = std::unique_ptr<FILE, int (*)(FILE*)>;

// Locks the file itself, which may be new and empty. Closing it unlocks it.
Stream lock_file(const std::string& path) {
  for (;;) {
    Stream file(std::fopen(path.c_str(), "a+e"), std::fclose);
    struct stat held, named;
    if (!file || flock(fileno(file.get()), LOCK_EX) || fstat(fileno(file.get()), &held)) {
      capi::refuse_file(path);
    }
    // Else the writer that we waited for has replaced it.
    if (!stat(path.c_str(), &named) && named.st_ino == held.st_ino) return file;
  }
}

}  // namespace

void make_folder(const std::string& path) {
  for (size_t end = 0; end != path.npos && !path.empty();) {
    end = path.find('/', end + 1);
    const std::string folder = path.substr(0, end);
    if (access(folder.c_str(), F_OK) && mkdir(folder.c_str(), 0777) && errno != EEXIST) {
      capi::refuse_file(folder);
    }
  }
}

void replace_file(const std::string& path, std::string_view contents) {
  const std::unique_ptr<char, void (*)(void*)> real(realpath(path.c_str(), nullptr), std::free);
  const std::string target = real ? real.get() : path;
  const std::string aside = core::concat(target, ".", getpid(), ".part");
  const Stream file(std::fopen(aside.c_str(), "wbe"), std::fclose);
  if (!file) capi::refuse_file(path);
  if (struct stat old; !stat(target.c_str(), &old)) fchmod(fileno(file.get()), old.st_mode);
  if (std::fwrite(contents.data(), 1, contents.size(), file.get()) != contents.size() ||
      std::fflush(file.get()) || fsync(fileno(file.get())) ||
      std::rename(aside.c_str(), target.c_str())) {
    const int cause = errno;
    unlink(aside.c_str());
    errno = cause;
    capi::refuse_file(path);
  }
}

void save_records(const std::string& path, const core::Records& records) {
  make_folder(path.substr(0, path.rfind('/') + 1));
  const Stream lock = lock_file(path);
  core::TuningFile file = core::read_tuning(path);
  if (!file.problem.empty()) {
    capi::refuse(OARLOCK_ERROR_FILE, "the tuning file ", path, " ", file.problem,
                 "; name another with --tuning");
  }
  for (const auto& [key, record] : records) file.records[key] = record;
  replace_file(path, core::format_tuning(file));
}

}  // namespace oarlock::bench
