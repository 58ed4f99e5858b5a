// A tensor, a block of scratch or a shared variable, with the latest accesses to each part of it.
#pragma once

#include <cstdlib>
#include <memory>

#include "module.h"
#include "order.h"

namespace oarlock::watcher {

struct Cell {
  Access write, atomic;
  Access read, far_read;  // the latest, and the farthest away of those that it doesn't follow

  // An access that races with the new one, or null.
  [[gnu::always_inline]] const Access* conflict(Kind kind, const Order& order) const {
    if (!order.precedes(write)) return &write;
    const bool writes = kind == Kind::kWrite;
    if (writes || (kind == Kind::kRead && atomic.kind == Kind::kAccumulate)) {
      if (!order.precedes(atomic)) return &atomic;
    }
    if (!writes && kind != Kind::kAccumulate) return nullptr;
    for (const Access* other : {&read, &far_read}) {
      if ((writes || other->kind == Kind::kRead) && !order.precedes(*other)) return other;
    }
    return nullptr;
  }

  [[gnu::always_inline]] void record(const Access& access, const Order& order) {
    if (!access.reads()) {
      (access.kind == Kind::kWrite ? write : atomic) = access;
      return;
    }
    if (!order.precedes(read) &&
        (order.distance(read) >= order.distance(far_read) || order.precedes(far_read))) {
      far_read = read;
    }
    read = access;
  }
};

enum class Space : uint8_t {
  kInput,
  kGlobal,
  kLasting,    // from cudaMalloc, which may be kept for later calls
  kVariables,  // the library's own data, where __device__ variables lie among the host's
  kShared,
  kUnwatched,  // constants, and the built-in variables
};

class Region {
 public:
  std::string name;
  char* first;
  size_t bytes;
  Space space;
  size_t itemsize;    // 0 if it isn't known
  bool used = false;  // by this launch, if it is a shared variable

  Region(std::string name, void* data, size_t bytes, Space space, size_t itemsize = 0)
      : name(std::move(name)),
        first(static_cast<char*>(data)),
        bytes(bytes),
        space(space),
        itemsize(itemsize) {}

  bool holds(const char* address, size_t count) const {
    const size_t offset = address - first;
    return offset < bytes && count <= bytes - offset;
  }
  size_t gap(const char* address) const {
    return address < first ? first - address : std::max(address - first - ptrdiff_t(bytes), 0L);
  }

  // The cells of an access, which are as wide as the narrowest so far. None if memory has run out.
  std::pair<Cell*, Cell*> cells(const char* address, size_t count) {
    const size_t offset = address - first;
    const int shift = __builtin_ctzl(offset | count | kWidestCell);
    if ((!cells_ || shift < shift_) && !refine(shift)) return {};
    return {&cells_[offset >> shift_], &cells_[(offset + count) >> shift_]};
  }

  void forget() { cells_.reset(); }

  // `x[3]`, by elements of the tensor or else of the access.
  std::string element(const char* address, size_t count) const {
    if (space == Space::kVariables) return name;
    const ptrdiff_t offset = address - first, size = itemsize ? itemsize : count;
    if (offset % size) return format("byte %td of %s", offset, name.c_str());
    const char* pattern = name.find(' ') == name.npos ? "%s[%td]" : "%s, item %td";
    return (space == Space::kShared ? "shared " : "") +
           format(pattern, name.c_str(), offset / size);
  }

 private:
  static constexpr size_t kWidestCell = 16, kMostCells = 1 << 23;
  struct Free {
    void operator()(Cell* cells) const { std::free(cells); }
  };

  [[gnu::noinline]] bool refine(int shift) {
    const size_t count = (bytes >> shift) + 1;
    if (count > kMostCells) return false;
    std::unique_ptr<Cell[], Free> finer(static_cast<Cell*>(std::calloc(count, sizeof(Cell))));
    if (!finer) return false;
    for (size_t i = 0; cells_ && i < count; ++i) finer[i] = cells_[i >> (shift_ - shift)];
    cells_ = std::move(finer);
    shift_ = shift;
    return true;
  }

  std::unique_ptr<Cell[], Free> cells_;
  int shift_ = 0;
};

}  // namespace oarlock::watcher
