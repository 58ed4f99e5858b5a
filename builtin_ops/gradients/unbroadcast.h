// The gradient of a broadcast is a sum over the axes that it repeated.
#pragma once

#include "../detail/elementwise/elementwise.h"
#include "../detail/reduction/reduce.h"
#include "linear.h"

namespace builtin {

template <class T>
void set_to_zero(T* data, int64_t count) {
  if (count) __builtin_memset(static_cast<void*>(data), 0, count * sizeof(T));
}

template <class T>
void set_to_zero(ol::Out<T> x) {
  if (x.size()) __builtin_memset(x.data(), 0, x.size() * x.itemsize());
}

// Sums x, which has `dims`, into y, whose `y_dims` broadcast to them.
template <class T>
[[gnu::noinline]] void sum_to(const T* x, const ol::Dims& dims, T* y, const ol::Dims& y_dims) {
  const int64_t terms = count_of(dims), results = count_of(y_dims);
  if (terms == 0) return set_to_zero(y, results);
  if (terms == results) return void(__builtin_memcpy(y, x, terms * sizeof(T)));
  uint64_t mask = 0;
  for (int axis = 0, from_end = -dims.rank(); from_end < 0; ++axis, ++from_end) {
    mask |= uint64_t{-from_end > y_dims.rank() || y_dims[from_end] == 1} << axis;
  }
  reduce_runs(kFolder<Sum, T>, x, dims, mask, y, results);
}

// The same for tensors of any dtype that has a gradient. y may be absent.
template <class T>
void sum_to(ol::In<T> x, ol::Out<T> y) {
  apply_linear(x, y, [&](const auto* from, auto* to) { sum_to(from, x, to, y); });
}

// Sums terms that have `dims` into `grad`, if that is wanted. fill(terms) computes them.
template <class T, class Fill>
void sum_terms(const ol::Dims& dims, T* grad, const ol::Dims& grad_dims, Fill fill) {
  const int64_t count = count_of(dims);
  if (!grad || count == 0) return set_to_zero(grad, grad ? count_of(grad_dims) : 0);
  const bool repeats = count != count_of(grad_dims);
  const ol::Scratch<T> terms(repeats ? count : 0);
  fill(repeats ? terms.data() : grad);
  if (repeats) sum_to(terms.data(), dims, grad, grad_dims);
}

// The same for terms that a kernel computes from operands that broadcast to `shape`.
template <int N, class T>
void sum_terms(const Operand (&in)[N], ol::Shape shape, ol::Out<T> grad, Kernel kernel,
               const void* state = nullptr) {
  if (!grad.size()) return;
  sum_terms(shape, grad.data(), grad,
            [&](T* terms) { for_tiles(in, shape, terms, sizeof(T), kLightGrain, kernel, state); });
}

// The Kernel of a function of three vectors. Plainer than vector_kernel, and quicker to compile.
template <class T, ol::Vec<T> (*Term)(ol::Vec<T>, ol::Vec<T>, ol::Vec<T>)>
void term_kernel(const Tile& tile, const void*) {
  Reader<T> a(tile.in[0]), b(tile.in[1]), c(tile.in[2]);
  T spare[3][ol::Vec<T>::size];
  for (int64_t row = 0; row < tile.rows; ++row) {
    a.next_row(spare[0]), b.next_row(spare[1]), c.next_row(spare[2]);
    T* const to = static_cast<T*>(tile.out) + row * tile.n;
    ol::for_lanes<T>(tile.n, [&](int64_t i, auto lanes) {
      Term(a.load(i, lanes), b.load(i, lanes), c.load(i, lanes)).store(to + i, lanes);
    });
  }
}

}  // namespace builtin
