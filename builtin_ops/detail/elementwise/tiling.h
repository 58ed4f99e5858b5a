// Cuts an elementwise op on broadcast operands into tiles of plain rows. It knows no dtype, so that
// each op and dtype compiles to just one loop.
#pragma once

#include <oarlock/op.h>

#include "../numbers.h"
#include "broadcast.h"

namespace builtin {

// An operand's part of a tile: rows `stride` elements apart, each dense or one repeated element.
struct Rows {
  const void* data;
  int64_t stride;
  bool repeats;

  // One element, for a kernel whose dtype no vector holds.
  template <class T>
  T at(int64_t row, int64_t column) const {
    T value;
    const int64_t index = row * stride + (repeats ? 0 : column);
    __builtin_memcpy(&value, static_cast<const char*>(data) + index * sizeof(T), sizeof(T));
    return value;
  }
};

// `rows` rows of n elements, which are dense in the result.
struct Tile {
  const Rows* in;
  void* out;
  int64_t rows, n;
};

// `state` is whatever `for_tiles` was given.
using Kernel = void (*)(const Tile& tile, const void* state);

struct Operand {
  const unsigned char* data;
  int64_t itemsize;
  ol::Dims shape;

  template <class T>
  Operand(const T* values, const ol::Dims& dims)
      : data(reinterpret_cast<const unsigned char*>(values)), itemsize(sizeof(T)), shape(dims) {}
  template <class T>
  Operand(ol::In<T> x) : Operand(x.data(), x) {
    itemsize = x.itemsize();
  }
};

// A tile is `step_` of the `length_` indices along `axis_`, with all `inner_` elements after it: a
// piece of a long row, or some whole rows. Where rows are too short for vectors, the broadcast
// operands are gathered, so that the whole tile is one row. Operand N of a walk is the result.
template <int N>
class Tiling {
 public:
  Tiling(const Operand (&in)[N], const Broadcast<N + 1>& walk)
      : in_(in), tile_(walk), tiles_(walk), axis_(walk.rank - 1) {
    const int64_t n = walk.dims[axis_];
    bool is_bias = walk.rank == 2;
    for (int k = 0; k < N; ++k) is_bias = is_bias && walk.strides[axis_][k] != 0;
    gathers_ = axis_ > 0 &&
               (n < (is_bias ? kShortBias : kShortRow) || n * walk.dims[axis_ - 1] < kSmallTile);
    int64_t room = gathers_ ? kGathered : kLargestTile;
    for (int k = 0; gathers_ && k < N; ++k) {
      if (in[k].itemsize > 8) room = sizeof Buffer::data / in[k].itemsize;
    }
    const int outermost = gathers_ || axis_ == 0 ? 0 : axis_ - 1;
    while (axis_ > outermost && inner_ * walk.dims[axis_] <= room) inner_ *= walk.dims[axis_--];
    length_ = walk.dims[axis_];
    step_ = length_ < room / inner_ ? length_ : room / inner_;

    tile_.dims[axis_] = step_;
    tiles_.rank = axis_ + 1;
    tiles_.dims[axis_] = (length_ - 1) / step_ + 1;
    for (int k = 0; k <= N; ++k) tiles_.strides[axis_][k] *= step_;
  }

  int64_t count() const { return tiles_.size(); }
  int64_t tile_size() const { return step_ * inner_; }

  void run(int64_t begin, int64_t end, unsigned char* out, int64_t itemsize, Kernel kernel,
           const void* state) const {
    Rows rows[N];
    Buffer buffers[N];
    for (int k = 0; k < N; ++k) {
      rows[k] = {nullptr, tile_.strides[axis_][k], tile_.strides[tile_.rank - 1][k] == 0};
      if (gathers_ && list_offsets(k, buffers[k])) rows[k] = {buffers[k].data, 0, false};
    }
    const bool is_one_row = gathers_ || inner_ == 1;
    Cursor<N + 1> at(tiles_, begin);
    for (int64_t tile = begin; tile < end; ++tile, at.next()) {
      const int64_t left = length_ - at.index(axis_) * step_, steps = left < step_ ? left : step_;
      for (int k = 0; k < N; ++k) {
        const unsigned char* source = in_[k].data + at.offset(k) * in_[k].itemsize;
        if (rows[k].data == buffers[k].data) {
          gather(buffers[k], source, in_[k].itemsize, steps * inner_);
        } else {
          rows[k].data = source;
        }
      }
      void* const to = out + at.offset(N) * itemsize;
      kernel(is_one_row ? Tile{rows, to, 1, steps * inner_} : Tile{rows, to, steps, inner_}, state);
    }
  }

 private:
  // Gathering costs about a cycle an element, a row some twenty, and a tile a hundred. A bias is
  // gathered only once.
  static constexpr int64_t kShortRow = 16, kShortBias = 64, kSmallTile = 64;
  static constexpr int64_t kGathered = 1024, kLargestTile = 8192;

  // An operand's elements in the order of a tile's.
  struct Buffer {
    alignas(64) unsigned char data[kGathered * sizeof(int64_t)];
    int16_t offsets[kGathered];
    const unsigned char* source = nullptr;
    int64_t size = 0;
  };

  // Returns false for an operand that needs no gathering: it is dense in a tile, or one element.
  bool list_offsets(int k, Buffer& buffer) const {
    int64_t last = 0;
    for (int axis = axis_; axis < tile_.rank; ++axis) {
      last += (tile_.dims[axis] - 1) * tile_.strides[axis][k];
    }
    if (last == 0 || last == tile_size() - 1) return false;
    int64_t size = 1;
    buffer.offsets[0] = 0;
    for (int axis = tile_.rank - 1; axis >= axis_; size *= tile_.dims[axis--]) {
      for (int64_t i = size; i < size * tile_.dims[axis]; ++i) {
        buffer.offsets[i] = int16_t(buffer.offsets[i - size] + tile_.strides[axis][k]);
      }
    }
    return true;
  }

  static void gather(Buffer& buffer, const unsigned char* source, int64_t itemsize, int64_t n) {
    if (source == buffer.source && n <= buffer.size) return;
    buffer.source = source;
    buffer.size = n;
    with_itemsize(itemsize, [&buffer, source, n](auto item) {
      constexpr int64_t kBytes = sizeof item;
#pragma GCC unroll 4
      for (int64_t i = 0; i < n; ++i) {
        __builtin_memcpy(buffer.data + i * kBytes, source + buffer.offsets[i] * kBytes, kBytes);
      }
    });
  }

  const Operand (&in_)[N];
  Broadcast<N + 1> tile_, tiles_;
  int axis_;
  bool gathers_;
  int64_t length_, step_, inner_ = 1;
};

template <int N>
[[gnu::noinline]] void for_tiles(const Operand (&in)[N], ol::Shape shape, void* out,
                                 int64_t itemsize, int64_t grain, Kernel kernel,
                                 const void* state) {
  ol::Dims shapes[N + 1];
  for (int k = 0; k < N; ++k) shapes[k] = in[k].shape;
  shapes[N] = shape;
  const Tiling<N> tiling(in, Broadcast<N + 1>(shape, shapes));
  const int64_t tiles_in_grain = (grain - 1) / tiling.tile_size() + 1;
  ol::parallel_for(tiling.count(), tiles_in_grain, [&](int64_t begin, int64_t end) {
    tiling.run(begin, end, static_cast<unsigned char*>(out), itemsize, kernel, state);
  });
}

// Runs the kernel on tiles that cover y, in chunks of at least `grain` elements.
template <int N, class T>
void for_tiles(const Operand (&in)[N], ol::Out<T> y, int64_t grain, Kernel kernel,
               const void* state = nullptr) {
  for_tiles(in, y, y.data(), y.itemsize(), grain, kernel, state);
}

}  // namespace builtin
