// Memory for the small things of one call. An ordinary call never reaches the heap.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <type_traits>
#include <vector>

namespace oarlock::core {

class Arena {
 public:
  Arena() {}  // not defaulted, which would let `Arena{}` zero the buffer
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  // Uninitialised, and never destroyed.
  template <class T>
  T* array(size_t count) {
    static_assert(std::is_trivially_destructible_v<T> && alignof(T) <= kAlignment);
    const size_t bytes = (count * sizeof(T) + kAlignment - 1) / kAlignment * kAlignment;
    if (bytes > left_) grow(bytes);
    left_ -= bytes;
    next_ += bytes;
    return reinterpret_cast<T*>(next_ - bytes);
  }

  template <class T>
  T* filled(size_t count, const T& value) {
    T* items = array<T>(count);
    std::uninitialized_fill_n(items, count, value);
    return items;
  }

  template <class T>
  T* copy(const T* first, size_t count) {
    T* items = array<T>(count);
    for (size_t i = 0; i < count; ++i) items[i] = first[i];
    return items;
  }

  template <class T>
  T* make(const T& value) {
    return new (array<T>(1)) T(value);
  }

  struct Mark {
    std::byte* next;
    size_t left, blocks;
  };
  Mark mark() const { return {next_, left_, overflow_.size()}; }
  // Frees all that was made since the mark.
  void rewind(const Mark& mark) {
    next_ = mark.next;
    left_ = mark.left;
    overflow_.resize(mark.blocks);
  }

 private:
  static constexpr size_t kAlignment = 8;
  static constexpr size_t kBlockBytes = 4096;

  [[gnu::noinline]] void grow(size_t bytes) {
    left_ = std::max(bytes, kBlockBytes);
    next_ = overflow_.emplace_back(std::make_unique<std::byte[]>(left_)).get();
  }

  alignas(kAlignment) std::byte first_[kBlockBytes];
  std::byte* next_ = first_;
  size_t left_ = kBlockBytes;
  std::vector<std::unique_ptr<std::byte[]>> overflow_;
};

}  // namespace oarlock::core
