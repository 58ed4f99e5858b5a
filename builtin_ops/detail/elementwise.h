// Runs an elementwise function over broadcast operands. The walk knows no dtype and hands out dense
// runs, so that each op and dtype compiles to just one loop.
#pragma once

#include <oarlock/op.h>
#include <oarlock/vec.h>

#include "broadcast.h"
#include "dtypes.h"

namespace builtin {

// Elements in a chunk that is worth a thread: of a plain load and store, and of an exp or the like.
constexpr int64_t kLightGrain = 1 << 15, kHeavyGrain = 1 << 12;

// An operand's part of a run. With a mask of 0, `data` is one vector that stands for all of it.
struct Stream {
  const void* data;
  int64_t mask;

  template <class T>
  const T* at(int64_t i) const {
    return static_cast<const T*>(data) + (i & mask);
  }
};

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

// Computes n elements into `out`. `state` is whatever the caller gave to `map_runs`.
using Run = void (*)(const Stream* in, void* out, int64_t n, const void* state);

// Calls function(T()) for the integer type T of that many bytes.
template <class F>
OL_VEC_INLINE void with_itemsize(int64_t itemsize, F function) {
  if (itemsize == 4) return function(int32_t());
  if (itemsize == 8) return function(int64_t());
  if (itemsize == 1) return function(int8_t());
  function(int16_t());
}

// Cuts the result into tiles, each of them one run: a piece of a long row, or many short rows.
template <int N>
class Tiling {
 public:
  Tiling(const Operand (&in)[N], const Broadcast<N + 1>& walk) : in_(in), tile_(walk), all_(walk) {
    axis_ = walk.rank - 1;
    const bool gathers = axis_ > 0 && walk.dims[axis_] < kShortRow;
    while (gathers && axis_ > 0 && inner_ * walk.dims[axis_] <= kGathered) {
      inner_ *= walk.dims[axis_--];
    }
    length_ = walk.dims[axis_];
    step_ = gathers ? kGathered / inner_ : kLongestRun;
    if (step_ > length_) step_ = length_;

    tile_.dims[axis_] = step_;
    all_.rank = axis_ + 1;
    all_.dims[axis_] = (length_ + step_ - 1) / step_;
    for (int k = 0; k <= N; ++k) all_.strides[axis_][k] *= step_;
    for (int k = 0; k < N; ++k) {
      bool is_dense = true, is_constant = true;
      for (int axis = axis_; axis < walk.rank; ++axis) {
        if (tile_.dims[axis] == 1) continue;
        is_dense = is_dense && walk.strides[axis][k] != 0;
        is_constant = is_constant && walk.strides[axis][k] == 0;
      }
      reads_[k] = is_dense ? kDense : is_constant ? kConstant : kScattered;
    }
  }

  int64_t count() const { return all_.size(); }
  int64_t tile_size() const { return step_ * inner_; }

  void run(int64_t begin, int64_t end, unsigned char* out, int64_t itemsize, Run function,
           const void* state) const {
    Buffer buffers[N];
    for (int k = 0; k < N; ++k) {
      if (reads_[k] == kScattered) list_offsets(k, buffers[k].offsets);
    }
    Cursor<N + 1> at(all_, begin);
    for (int64_t tile = begin; tile < end; ++tile, at.next()) {
      const int64_t left = length_ - at.index(axis_) * step_;
      const int64_t n = (left < step_ ? left : step_) * inner_;
      Stream streams[N];
      for (int k = 0; k < N; ++k) {
        const unsigned char* source = in_[k].data + at.offset(k) * in_[k].itemsize;
        if (reads_[k] != kDense) fill(buffers[k], k, source, n);
        streams[k] = {reads_[k] == kDense ? source : buffers[k].data, -(reads_[k] != kConstant)};
      }
      function(streams, out + at.offset(N) * itemsize, n, state);
    }
  }

 private:
  // Below kShortRow elements, a call for each row costs more than gathering the operands.
  static constexpr int64_t kShortRow = 32, kGathered = 512, kLongestRun = 1 << 12;

  enum Read { kDense, kConstant, kScattered };

  // An operand's elements in the order of a tile's. A bias fills it once, for all tiles.
  struct Buffer {
    alignas(64) unsigned char data[kGathered * sizeof(int64_t)];
    int16_t offsets[kGathered];
    const unsigned char* source = nullptr;
    int64_t size = 0;
  };

  void list_offsets(int k, int16_t* offsets) const {
    int64_t size = 1;
    offsets[0] = 0;
    for (int axis = tile_.rank - 1; axis >= axis_; --axis) {
      const int64_t grown = size * tile_.dims[axis];
      for (int64_t i = size; i < grown; ++i) {
        offsets[i] = int16_t(offsets[i - size] + tile_.strides[axis][k]);
      }
      size = grown;
    }
  }

  OL_VEC_INLINE void fill(Buffer& buffer, int k, const unsigned char* source, int64_t n) const {
    if (source == buffer.source && n <= buffer.size) return;
    buffer.source = source;
    buffer.size = n;
    with_itemsize(in_[k].itemsize, [&](auto item) {
      if (reads_[k] == kConstant) {
        __builtin_memcpy(&item, source, sizeof item);
        const ol::Vec<decltype(item)> repeated = item;
        __builtin_memcpy(buffer.data, &repeated, sizeof repeated);
        return;
      }
      for (int64_t i = 0; i < n; ++i) {
        __builtin_memcpy(buffer.data + i * sizeof item, source + buffer.offsets[i] * sizeof item,
                         sizeof item);
      }
    });
  }

  const Operand (&in_)[N];
  // A tile is `step_` of the `length_` indices along `axis_`, with all `inner_` elements after it.
  // Operand N of both walks is the result.
  Broadcast<N + 1> tile_, all_;
  int axis_;
  int64_t length_, step_, inner_ = 1;
  Read reads_[N];
};

template <int N>
[[gnu::noinline]] void map_runs(const Operand (&in)[N], ol::Shape shape, void* out,
                                int64_t itemsize, int64_t grain, Run function,
                                const void* state = nullptr) {
  ol::Dims shapes[N + 1];
  for (int k = 0; k < N; ++k) shapes[k] = in[k].shape;
  shapes[N] = shape;
  const Tiling<N> tiling(in, Broadcast<N + 1>(shape, shapes));
  const int64_t tiles_in_grain = (grain - 1) / tiling.tile_size() + 1;
  ol::parallel_for(tiling.count(), tiles_in_grain, [&](int64_t begin, int64_t end) {
    tiling.run(begin, end, static_cast<unsigned char*>(out), itemsize, function, state);
  });
}

template <class T, class U, class F, int... K>
void run_vectors(const Stream* in, void* out, int64_t n, const void* state) {
  const Stream streams[] = {in[K]...};
  const F function = *static_cast<const F*>(state);
  ol::for_lanes<Lane<T>>(n, [&](int64_t i, auto lanes) {
    function(VecOf<T>::load(streams[K].template at<T>(i), lanes)...)
        .store(static_cast<U*>(out) + i, lanes);
  });
}

// y = function(a, b) on vectors.
template <class T, class U, class F>
void map(ol::In<T> a, ol::In<T> b, ol::Out<U> y, F function) {
  map_runs<2>({a, b}, y, y.data(), sizeof(U), kLightGrain, run_vectors<T, U, F, 0, 1>, &function);
}

// y = function(x) on vectors.
template <class T, class U, class F>
void map(ol::In<T> x, ol::Out<U> y, int64_t grain, F function) {
  ol::parallel_for(x.size(), grain, [=](int64_t begin, int64_t end) {
    const T* const from = x.data() + begin;
    U* const to = y.data() + begin;
    const F local = function;  // which no store can alias
    ol::for_lanes<Lane<T>>(end - begin, [&](int64_t i, auto lanes) {
      local(VecOf<T>::load(from + i, lanes)).store(to + i, lanes);
    });
  });
}

}  // namespace builtin
