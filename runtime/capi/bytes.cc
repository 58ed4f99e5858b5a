#include "runtime/capi/bytes.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "runtime/capi/status.h"
#include "runtime/core/memory.h"

namespace oarlock::capi {

void refuse_file(const std::string& path) {
  const int cause = errno;
  refuse(cause == ENOMEM ? OARLOCK_ERROR_MEMORY : OARLOCK_ERROR_FILE, path, ": ",
         std::strerror(cause));
}

Bytes map_file(const std::string& path) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) refuse_file(path);
  const std::unique_ptr<const int, void (*)(const int*)> closer(&file,
                                                                [](const int* x) { close(*x); });
  struct stat status;
  if (fstat(file, &status)) refuse_file(path);
  if (!S_ISREG(status.st_mode)) refuse(OARLOCK_ERROR_FILE, path, ": it is not a regular file");
  if (static_cast<uint64_t>(status.st_size) > PTRDIFF_MAX) {
    refuse(OARLOCK_ERROR_MEMORY, path, ": it is too large for a 32-bit process");
  }
  const auto size = static_cast<size_t>(status.st_size);
  if (!size) return {};
  void* data = mmap(nullptr, size, PROT_READ, MAP_SHARED, file, 0);
  if (data == MAP_FAILED) refuse_file(path);
  return {{static_cast<char*>(data), size}, {data, [size](void* x) { munmap(x, size); }}, true};
}

Bytes copy_bytes(std::string_view view) {
  runtime::Buffer copy = runtime::allocate(view.size());
  char* data = reinterpret_cast<char*>(copy.get());
  view.copy(data, view.size());
  return {{data, view.size()}, std::move(copy), false};
}

}  // namespace oarlock::capi
