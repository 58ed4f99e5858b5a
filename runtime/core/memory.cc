#include "runtime/core/memory.h"

#include <algorithm>

#include "core/error.h"

namespace oarlock::runtime {
namespace {

constexpr int64_t kMostBytes = PTRDIFF_MAX / 2 - kLeastAlignment;  // so that no sum overflows

[[noreturn]] void refuse(int64_t bytes) {
  core::fail(core::Fault::kMemory, "cannot allocate ", bytes, " bytes");
}

int64_t padded(int64_t bytes) {
  if (bytes > kMostBytes) refuse(bytes);
  return (std::max<int64_t>(bytes, 1) + kLeastAlignment - 1) / kLeastAlignment * kLeastAlignment;
}

}  // namespace

Buffer allocate(int64_t bytes, int64_t alignment) {
  void* data = nullptr;
  if (posix_memalign(&data, std::max(alignment, kLeastAlignment),
                     static_cast<size_t>(padded(bytes))))
    refuse(bytes);
  return Buffer(static_cast<std::byte*>(data));
}

Layout::Block Layout::take(int64_t bytes, int64_t alignment) {
  bytes = padded(bytes);
  if (alignment <= kLeastAlignment) return take_anywhere(bytes);
  const Block room = take_anywhere(padded(bytes + alignment - kLeastAlignment));
  const int64_t before = -room.offset & (alignment - 1), after = room.bytes - before - bytes;
  if (before) give_back({room.offset, before});
  if (after) give_back({room.offset + before + bytes, after});
  return {room.offset + before, bytes};
}

Layout::Block Layout::take_anywhere(int64_t bytes) {
  if (const auto fit = by_size_.lower_bound({bytes, 0}); fit != by_size_.end()) {
    const Block gap = remove_gap(gaps_.find(fit->second));
    if (gap.bytes > bytes) add_gap({gap.offset + bytes, gap.bytes - bytes});
    return {gap.offset, bytes};
  }
  const bool ends_in_gap = !gaps_.empty() && gaps_.rbegin()->first + gaps_.rbegin()->second == end_;
  const int64_t offset = ends_in_gap ? remove_gap(std::prev(gaps_.end())).offset : end_;
  end_ = padded(offset + bytes);
  return {offset, bytes};
}

void Layout::give_back(Block block) {
  if (const auto after = gaps_.find(block.offset + block.bytes); after != gaps_.end()) {
    block.bytes += remove_gap(after).bytes;
  }
  if (auto before = gaps_.lower_bound(block.offset); before != gaps_.begin()) {
    --before;
    if (before->first + before->second == block.offset) {
      const Block gap = remove_gap(before);
      block = {gap.offset, gap.bytes + block.bytes};
    }
  }
  add_gap(block);
}

void Layout::add_gap(Block gap) {
  gaps_.emplace(gap.offset, gap.bytes);
  by_size_.emplace(gap.bytes, gap.offset);
}

Layout::Block Layout::remove_gap(std::map<int64_t, int64_t>::iterator gap) {
  const Block block{gap->first, gap->second};
  by_size_.erase({block.bytes, block.offset});
  gaps_.erase(gap);
  return block;
}

}  // namespace oarlock::runtime
