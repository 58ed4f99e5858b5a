// Runs a function of vectors over every element of its operands.
#pragma once

#include <oarlock/op.h>
#include <oarlock/vec.h>

#include "../dtypes.h"
#include "tiling.h"

namespace builtin {

// Elements in a chunk that is worth a thread: of a plain load and store, and of an exp or the like.
constexpr int64_t kLightGrain = 1 << 14, kHeavyGrain = 1 << 12;

// Stores value(i, lanes), a vector of T, to y[i...] for all of 0..n. The first and last vectors may
// overlap their neighbours, which spares a partial store and lets a long row's other stores be
// aligned. Those two are computed first, since y may be an input.
template <class T, class U, class F>
OL_VEC_INLINE __attribute__((flatten)) void store_all(U* y, int64_t n, F value) {
  constexpr int kSize = VecOf<T>::size;
  constexpr ol::AllLanes<kSize> all;
  if (n < kSize) return value(0, n & (kSize - 1)).store(y, n & (kSize - 1));
  const VecOf<T> first = value(0, all), last = value(n - kSize, all);
  int64_t i = kSize;
  if (n >= 8 * kSize) {
    i -= reinterpret_cast<uintptr_t>(y) / sizeof(U) % kSize;
    for (; std::is_same_v<T, float> && i <= n - 4 * kSize; i += 4 * kSize) {
      const VecOf<T> a = value(i, all), b = value(i + kSize, all);
      const VecOf<T> c = value(i + 2 * kSize, all), d = value(i + 3 * kSize, all);
      a.store(y + i), b.store(y + i + kSize), c.store(y + i + 2 * kSize),
          d.store(y + i + 3 * kSize);
    }
  }
  for (; i < n - kSize; i += kSize) value(i, all).store(y + i);
  first.store(y);
  last.store(y + n - kSize);
}

// Reads an operand of a Tile, row by row. A row of one repeated element is a vector of it, to which
// a mask of 0 ties every index: so one loop serves, whichever operands are repeated.
template <class T>
class Reader {
 public:
  explicit Reader(Rows rows)
      : next_(static_cast<const T*>(rows.data)), stride_(rows.stride), mask_(-!rows.repeats) {}

  // `spare` has room for a vector.
  OL_VEC_INLINE void next_row(T* spare) {
    row_ = mask_ ? next_ : spare;
    if (!mask_) VecOf<T>(element(next_)).store(spare);
    next_ += stride_;
  }

  template <class V = VecOf<T>, class Lanes>
  OL_VEC_INLINE V load(int64_t i, Lanes lanes) const {
    return V::load(row_ + (i & mask_), lanes);
  }

 private:
  // T may stand for another type of its size.
  static OL_VEC_INLINE T element(const T* at) {
    T value;
    __builtin_memcpy(&value, at, sizeof value);
    return value;
  }

  const T *next_, *row_ = nullptr;
  int64_t stride_, mask_;
};

// The Kernel for a function of vectors of T, whose operands are numbered K.
template <class T, class U, class F, int... K>
void vector_kernel(const Tile& tile, const void* state) {
  const F function = *static_cast<const F*>(state);
  const int64_t n = tile.n;
  Reader<T> in[] = {Reader<T>(tile.in[K])...};
  alignas(64) T spare[sizeof...(K)][VecOf<T>::size];
  for (U *y = static_cast<U*>(tile.out), *end = y + tile.rows * n; y != end; y += n) {
    (in[K].next_row(spare[K]), ...);
    store_all<T>(y, n, [&](int64_t i, auto lanes) { return function(in[K].load(i, lanes)...); });
  }
}

// y = function(a, b) on vectors.
template <class T, class U, class F>
void map(ol::In<T> a, ol::In<T> b, ol::Out<U> y, F function) {
  for_tiles<2>({a, b}, y, kLightGrain, vector_kernel<T, U, F, 0, 1>, &function);
}

// y = function(x) on vectors.
template <class T, class U, class F>
void map(ol::In<T> x, ol::Out<U> y, int64_t grain, F function) {
  ol::parallel_for(x.size(), grain, [=](int64_t begin, int64_t end) {
    store_all<T>(&y[begin], end - begin, [from = &x[begin], function](int64_t i, auto lanes) {
      return function(VecOf<T>::load(from + i, lanes));
    });
  });
}

}  // namespace builtin
