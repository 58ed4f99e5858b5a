#include "runtime/bench/files.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <random>
#include <utility>

#include "runtime/capi/bytes.h"
#include "runtime/capi/status.h"

namespace oarlock::bench {
namespace {

using Stream = std::unique_ptr<FILE, int (*)(FILE*)>;

// A part is named .oarlock-MACHINE-RANDOM.part, with 8 and 16 hex digits.
constexpr const char* kPartFormat = ".oarlock-%08x-%08x%08x.part";
// A network file system may hide another machine's locks, so its parts must also be this old.
constexpr time_t kAbandonedSeconds = 3600;
constexpr const char* kAcl = "system.posix_acl_access";
constexpr int kMostLinks = 40;  // as in Linux

// With its closing slash.
std::string folder_of(const std::string& path) {
  const size_t slash = path.rfind('/');
  return slash == path.npos ? "./" : path.substr(0, slash + 1);
}

bool is_same_file(const std::string& a, const std::string& b) {
  struct stat x, y;
  return !stat(a.c_str(), &x) && !stat(b.c_str(), &y) && x.st_dev == y.st_dev &&
         x.st_ino == y.st_ino;
}

bool is_descriptor(const std::string& path) {
  return is_same_file(folder_of(path), "/proc/self/fd");
}

// Where the links lead, whether or not a file is there, but no further than an open descriptor.
std::string follow_links(std::string path) {
  for (int links = 0; !is_descriptor(path); ++links) {
    char text[PATH_MAX];
    const ssize_t length = readlink(path.c_str(), text, sizeof text);
    if (length <= 0) break;
    if (links == kMostLinks) errno = ELOOP, capi::refuse_file(path);
    path = (text[0] == '/' ? "" : folder_of(path)).append(text, length);
  }
  return path;
}

// Whether or not a file has it yet.
bool is_same_name(const std::string& a, const std::string& b) {
  const std::string x = follow_links(a), y = follow_links(b);
  return x.substr(x.rfind('/') + 1) == y.substr(y.rfind('/') + 1) &&
         is_same_file(folder_of(x), folder_of(y));
}

// The CRC-32 of its name.
unsigned this_machine() {
  utsname names{};
  uname(&names);
  uint32_t crc = ~0u;
  for (const unsigned char byte : std::string_view(names.nodename)) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320 : 0);
  }
  return ~crc;
}

std::string part_name(unsigned machine, unsigned high, unsigned low) {
  char name[48];
  std::snprintf(name, sizeof name, kPartFormat, machine, high, low);
  return name;
}

// A writer holds a lock on its part, which ends with the process.
void delete_abandoned(const std::string& folder) {
  const std::unique_ptr<DIR, int (*)(DIR*)> entries(opendir(folder.c_str()), closedir);
  while (const dirent* entry = entries ? readdir(entries.get()) : nullptr) {
    unsigned machine, high, low;
    if (std::sscanf(entry->d_name, kPartFormat, &machine, &high, &low) != 3 ||
        part_name(machine, high, low) != entry->d_name) {
      continue;
    }
    const std::string path = folder + entry->d_name;
    const int part = open(path.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (part < 0) continue;
    struct stat status;
    if (!flock(part, LOCK_SH | LOCK_NB) && !fstat(part, &status) &&
        (machine == this_machine() || std::time(nullptr) - status.st_mtime > kAbandonedSeconds)) {
      unlink(path.c_str());
    }
    close(part);
  }
}

// The owner, group, access list and mode, as far as this user and file system can give them.
void copy_permissions(const std::string& source, int descriptor) {
  struct stat old;
  if (stat(source.c_str(), &old)) return;
  const bool has_group = !fchown(descriptor, -1, old.st_gid);
  [[maybe_unused]] const bool has_owner = !fchown(descriptor, old.st_uid, -1);
  fremovexattr(descriptor, kAcl);  // the folder's default
  std::string acl(1 << 16, '\0');  // Linux's limit
  if (const ssize_t size = getxattr(source.c_str(), kAcl, acl.data(), acl.size()); size > 0) {
    fsetxattr(descriptor, kAcl, acl.data(), size, 0);
  }
  const mode_t mode = old.st_mode & 0777;
  // Another group gets what everybody had.
  fchmod(descriptor, has_group ? mode : (mode & 0707) | (mode & 0007) << 3);
}

bool write_all(int descriptor, std::string_view contents) {
  while (!contents.empty()) {
    const ssize_t count = write(descriptor, contents.data(), contents.size());
    if (count < 0 && errno != EINTR) return false;
    if (count > 0) contents.remove_prefix(count);
  }
  return true;
}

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

bool is_stream(const std::string& path) {
  struct stat status;
  return is_descriptor(follow_links(path)) ||
         (!stat(path.c_str(), &status) && !S_ISREG(status.st_mode) && !S_ISDIR(status.st_mode));
}

void refuse_to_overwrite(const std::string& output, const std::vector<std::string>& inputs) {
  struct stat status;
  if (!stat(output.c_str(), &status) && !S_ISREG(status.st_mode)) return;
  for (const std::string& input : inputs) {
    if (!is_same_file(output, input) && !is_same_name(output, input)) continue;
    capi::bad_argument("writing ", output, " would overwrite the input ", input);
  }
}

Replacement::Part::~Part() {
  if (!path.empty()) unlink(path.c_str());
  if (descriptor >= 0) close(descriptor);
}

Replacement::Replacement(const std::string& path, std::string_view contents)
    : path_(path), target_(follow_links(path)) {
  if (is_descriptor(target_)) {  // Opening it anew would lose its position.
    const std::string number = target_.substr(target_.rfind('/') + 1);
    if (!access(target_.c_str(), F_OK)) part_.descriptor = dup(std::atoi(number.c_str()));
  } else if (is_stream(target_)) {
    part_.descriptor = open(target_.c_str(), O_WRONLY | O_CLOEXEC);
  } else if (const bool exists = !access(target_.c_str(), F_OK);
             !exists || !access(target_.c_str(), W_OK)) {
    create_part(exists);
  }
  if (part_.descriptor < 0 || !write_all(part_.descriptor, contents)) capi::refuse_file(path);
  if (part_.path.empty()) return;
  copy_permissions(target_, part_.descriptor);
  if (fsync(part_.descriptor)) capi::refuse_file(path);
}

void Replacement::create_part(bool is_private) {
  const std::string folder = folder_of(target_);
  // Once for a run of writes to one folder, so that they take linear time.
  static std::string searched;
  if (std::exchange(searched, folder) != folder) delete_abandoned(folder);
  for (std::random_device random;;) {
    const std::string path = folder + part_name(this_machine(), random(), random());
    const int file =
        open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, is_private ? 0600 : 0666);
    if (file < 0) return;
    flock(file, LOCK_EX);               // Where nobody can lock, nobody deletes.
    if (!access(path.c_str(), F_OK)) {  // Else another writer saw it before it was locked.
      part_.path = path;
      part_.descriptor = file;
      return;
    }
    close(file);
  }
}

void Replacement::commit() {
  if (part_.path.empty()) return;
  if (std::rename(part_.path.c_str(), target_.c_str())) capi::refuse_file(path_);
  part_.path.clear();
  const int folder = open(folder_of(target_).c_str(), O_RDONLY | O_CLOEXEC);
  if (folder < 0) return;
  fsync(folder);  // The rename. Not every folder can be opened, or synced.
  close(folder);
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
  Replacement(path, core::format_tuning(file)).commit();
}

}  // namespace oarlock::bench
