// The strided copy behind the ops that move data. It works on bytes, so it is compiled once.
#pragma once

#include <oarlock/op.h>
#include <oarlock/vec.h>

#include "../dims.h"
#include "../numbers.h"

namespace builtin {

using Byte = unsigned char;

// Copying this much takes about as long as handing a chunk to another thread.
inline constexpr int64_t kCopyChunkBytes = 32 << 10;

// From here on the C library's memcpy repays its call.
inline constexpr int64_t kMemcpyBytes = 1024;

// Copies size..2 * size bytes with two moves that overlap.
template <int kSize>
inline void copy_ends(Byte* to, const Byte* from, int64_t bytes) {
  __builtin_memcpy(to, from, kSize);
  __builtin_memcpy(to + bytes - kSize, from + bytes - kSize, kSize);
}

// memcpy for lengths that are often short, and the same from one call to the next.
[[gnu::always_inline]] inline void copy_bytes(Byte* to, const Byte* from, int64_t bytes) {
  using V = ol::Vec<uint8_t>;
  if (bytes >= kMemcpyBytes) {
    __builtin_memcpy(to, from, bytes);
  } else if (bytes >= V::size) {
    for (int64_t i = 0; i < bytes - V::size; i += V::size) V::load(from + i).store(to + i);
    V::load(from + bytes - V::size).store(to + bytes - V::size);
  } else if (bytes >= 32) {
    copy_ends<32>(to, from, bytes);
  } else if (bytes >= 16) {
    copy_ends<16>(to, from, bytes);
  } else if (bytes >= 8) {
    copy_ends<8>(to, from, bytes);
  } else if (bytes >= 4) {
    copy_ends<4>(to, from, bytes);
  } else {
    for (int64_t i = 0; i < bytes; ++i) to[i] = from[i];
  }
}

// A unit is what is copied whole: an element, or a run of them. kSize 0 is any size.
template <int kSize>
struct Unit {
  static constexpr int fixed = kSize;
  int64_t bytes;

  int64_t size() const { return kSize ? kSize : bytes; }
  [[gnu::always_inline]] void operator()(Byte* to, const Byte* from) const {
    if constexpr (kSize == 0) {
      copy_bytes(to, from, bytes);
    } else {
      __builtin_memcpy(to, from, kSize);
    }
  }
};

// Calls body(unit), with the size known to the compiler where it fits a register.
template <class Body>
void with_unit(int64_t bytes, Body body) {
  switch (bytes) {
    case 1:
      return body(Unit<1>{bytes});
    case 2:
      return body(Unit<2>{bytes});
    case 4:
      return body(Unit<4>{bytes});
    case 8:
      return body(Unit<8>{bytes});
    default:
      return body(Unit<0>{bytes});
  }
}

// Packs the units that lie at these offsets in bytes.
template <class Copy>
void copy_picked(Byte* to, const Byte* from, const int64_t* offsets, int64_t count, Copy unit) {
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) unit(to + i * unit.size(), from + offsets[i]);
}

// One loop of a copy. The strides are in bytes; `from` may be zero or negative.
struct CopyLoop {
  int64_t count, to, from;
};

// Loops from the outermost in. Those that continue each other are merged as they are added.
class CopyNest {
 public:
  explicit CopyNest(int64_t unit_bytes) : unit_bytes_(unit_bytes) {}

  void add(CopyLoop loop) {
    if (loop.count == 0) empty_ = true;
    if (loop.count == 1 || empty_) return;
    if (depth_ && inner().to == loop.count * loop.to && inner().from == loop.count * loop.from) {
      loop.count *= loops_[--depth_].count;
    }
    loops_[depth_++] = loop;
  }

  // Takes out a loop for the caller to run. Where there is none, it is one that runs once.
  CopyLoop take(int index) {
    if (index < 0) return {1, 0, 0};
    const CopyLoop loop = loops_[index];
    for (--depth_; index < depth_; ++index) loops_[index] = loops_[index + 1];
    return loop;
  }
  CopyLoop take_inner() { return take(depth_ - 1); }

  // Makes a unit of an innermost loop that is dense on both sides and no longer than this.
  void widen_unit(int64_t most_bytes) {
    if (depth_ && inner().to == unit_bytes_ && inner().from == unit_bytes_ &&
        inner().count * unit_bytes_ <= most_bytes) {
      unit_bytes_ *= take_inner().count;
    }
  }

  bool empty() const { return empty_; }
  int depth() const { return depth_; }
  int64_t unit_bytes() const { return unit_bytes_; }
  const CopyLoop& operator[](int index) const { return loops_[index]; }
  int64_t count() const {
    int64_t product = 1;
    for (int i = 0; i < depth_; ++i) product *= loops_[i].count;
    return product;
  }

  // Loops have two steps or more, and a tensor has fewer than 2^63 bytes.
  static constexpr int kMaxDepth = 64;

 private:
  const CopyLoop& inner() const { return loops_[depth_ - 1]; }

  CopyLoop loops_[kMaxDepth];
  int64_t unit_bytes_;
  int depth_ = 0;
  bool empty_ = false;
};

// Walks a nest from any of its steps on, keeping both offsets.
class CopyCursor {
 public:
  CopyCursor(const CopyNest& nest, int64_t step) : nest_(nest) {
    for (int i = nest.depth() - 1; i >= 0; --i) {
      index_[i] = step % nest[i].count;
      step /= nest[i].count;
      to += index_[i] * nest[i].to;
      from += index_[i] * nest[i].from;
    }
  }

  void advance() {
    for (int i = nest_.depth() - 1; i >= 0; --i) {
      const CopyLoop& loop = nest_[i];
      to += loop.to, from += loop.from;
      if (++index_[i] < loop.count) return;
      to -= loop.count * loop.to, from -= loop.count * loop.from;
      index_[i] = 0;
    }
  }

  int64_t to = 0, from = 0;

 private:
  const CopyNest& nest_;
  int64_t index_[CopyNest::kMaxDepth];
};

// With constant strides the compiler vectorises the copy.
template <int kSize, int kStep>
void copy_stepping(Byte* __restrict to, const Byte* __restrict from, CopyLoop rows, int64_t count) {
  for (int64_t row = 0; row < rows.count; ++row) {
    for (int64_t i = 0; i < count; ++i) {
      __builtin_memcpy(to + row * rows.to + i * kSize, from + row * rows.from + i * kStep * kSize,
                       kSize);
    }
  }
}

// Two loops, on this thread.
[[gnu::noinline]] inline void copy_plane(Byte* to, const Byte* from, CopyLoop rows,
                                         CopyLoop columns, int64_t unit_bytes) {
  if (columns.to == unit_bytes && columns.from == unit_bytes) {
    unit_bytes *= columns.count;
    columns = rows, rows = {1, 0, 0};
  }
  with_unit(unit_bytes, [=](auto unit) {
    constexpr int size = decltype(unit)::fixed;
    if constexpr (size > 0) {
      if (columns.to == size && columns.count >= 16) {
        if (columns.from == 0) return copy_stepping<size, 0>(to, from, rows, columns.count);
        if (columns.from == -size) return copy_stepping<size, -1>(to, from, rows, columns.count);
        if (columns.from == 2 * size) return copy_stepping<size, 2>(to, from, rows, columns.count);
      }
    }
    const CopyLoop outer = rows, inner = columns;  // locals: a store of bytes may alias a capture
    Byte* const target = to;
    const Byte* const source = from;
    for (int64_t row = 0; row < outer.count; ++row) {
      for (int64_t i = 0; i < inner.count; ++i) {
        unit(target + row * outer.to + i * inner.to, source + row * outer.from + i * inner.from);
      }
    }
  });
}

// Runs the nest on all threads. No byte is written twice, or both read and written.
[[gnu::noinline]] inline void copy_strided(Byte* to, const Byte* from, CopyNest& nest) {
  if (nest.empty()) return;
  nest.widen_unit(kCopyChunkBytes);
  const int64_t unit = nest.unit_bytes();
  const CopyLoop columns = nest.take_inner(), rows = nest.take_inner();
  const int64_t all_rows = nest.count() * rows.count;

  const auto copy = [&](int64_t begin, int64_t end, int64_t first_column, int64_t last_column) {
    const CopyLoop part = {last_column - first_column, columns.to, columns.from};
    CopyCursor plane(nest, begin / rows.count);
    for (int64_t row = begin % rows.count; begin < end; row = 0, plane.advance()) {
      const int64_t count = rows.count - row < end - begin ? rows.count - row : end - begin;
      copy_plane(to + (plane.to + row * rows.to + first_column * columns.to),
                 from + (plane.from + row * rows.from + first_column * columns.from),
                 {count, rows.to, rows.from}, part, unit);
      begin += count;
    }
  };
  if (all_rows >= 8 * ol::num_threads() || all_rows >= columns.count) {
    ol::parallel_for(all_rows, 1 + kCopyChunkBytes / (columns.count * unit),
                     [&](int64_t begin, int64_t end) { copy(begin, end, 0, columns.count); });
  } else {
    ol::parallel_for(columns.count, 1 + kCopyChunkBytes / (all_rows * unit),
                     [&](int64_t begin, int64_t end) { copy(0, all_rows, begin, end); });
  }
}

}  // namespace builtin
