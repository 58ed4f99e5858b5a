// Applies a function to each element of one tensor, or of two that broadcast. A thread takes 16
// bytes where sizes and addresses allow, and else one element. The output may be the first input.
#pragma once

#include "grid.h"

namespace builtin::cuda {

// The first `packs` tasks are packs, and the others are the elements after those.
template <class T, class F>
struct Unary {
  const T* x;
  T* y;
  int64_t packs;
  F function;

  __device__ void operator()(int64_t task) const {
    constexpr int kSize = Pack<T>::size;
    if (task >= packs) {
      const int64_t i = task + packs * (kSize - 1);
      y[i] = function(x[i]);
      return;
    }
    Pack<T> pack = Pack<T>::load(x + task * kSize);
#pragma unroll
    for (int j = 0; j < kSize; ++j) pack[j] = function(pack[j]);
    pack.store(y + task * kSize);
  }
};

template <class T, class F>
void map(ol::In<T> x, ol::Out<T> y, F function) {
  const int64_t packs = aligned(x.data(), y.data()) ? y.size() / Pack<T>::size : 0;
  launch_each(y.size() - packs * (Pack<T>::size - 1),
              Unary<T, F>{x.data(), y.data(), packs, function});
}

template <class T, class F>
struct Binary {
  const T *a, *b;
  T* y;
  Walk<2> walk;
  bool in_packs;
  F function;

  // Along the last dim, an operand is either dense or one value.
  __device__ Pack<T> read(const T* from, int operand) const {
    if (walk.strides[walk.rank - 1][operand]) return Pack<T>::load(from);
    Pack<T> pack;
#pragma unroll
    for (int j = 0; j < Pack<T>::size; ++j) pack[j] = *from;
    return pack;
  }

  __device__ void operator()(int64_t task) const {
    const int64_t i = in_packs ? task * Pack<T>::size : task;
    const auto at = walk(i);
    if (!in_packs) {
      y[i] = function(a[at.of[0]], b[at.of[1]]);
      return;
    }
    Pack<T> left = read(a + at.of[0], 0);
    const Pack<T> right = read(b + at.of[1], 1);
#pragma unroll
    for (int j = 0; j < Pack<T>::size; ++j) left[j] = function(left[j], right[j]);
    left.store(y + i);
  }
};

template <class T, class F>
void map(ol::In<T> a, ol::In<T> b, ol::Out<T> y, F function) {
  const Walk<2> walk = Broadcast<2>(y, {a, b});
  const bool in_packs = walk.rank > 0 && walk.dims[walk.rank - 1] % Pack<T>::size == 0 &&
                        aligned(a.data(), b.data(), y.data());
  launch_each(in_packs ? y.size() / Pack<T>::size : y.size(),
              Binary<T, F>{a.data(), b.data(), y.data(), walk, in_packs, function});
}

}  // namespace builtin::cuda
