// The gradients of the movement family. They follow the functions of movement.cc.
#pragma once

#include "../detail/reduction/long_sums.h"
#include "unbroadcast.h"

namespace {

// Numbers the rows of x that stand among `places` more often than a chain is long, such as the one
// of a padding token, and gives their count. The other rows get -1.
int64_t number_frequent(const ol::Scratch<int64_t>& places, const ol::Scratch<int64_t>& numbers) {
  if (!numbers.size()) return 0;
  set_to_zero(numbers.data(), numbers.size());
  for (int64_t i = 0; i < places.size(); ++i) ++numbers[places[i]];
  int64_t count = 0;
  for (int64_t i = 0; i < numbers.size(); ++i)
    numbers[i] = numbers[i] > kLongestChain ? count++ : -1;
  return count;
}

// An index that stands twice gets the sum. Threads share out columns, so they never meet.
template <class T>
[[gnu::noinline]] void add_gathered(const T* grad_y, const ol::Scratch<int64_t>& places, Around x,
                                    T* grad_x) {
  const int64_t count = places.size();
  set_to_zero(grad_x, x.outer * x.n * x.inner);
  const ol::Scratch<int64_t> numbers(count > kLongestChain ? x.n : 0);
  const int64_t frequent = number_frequent(places, numbers);
  const auto add_columns = [&](int64_t outer, int64_t column, int64_t width, const Totals* totals) {
    T* const first = &grad_x[outer * x.n * x.inner + column];
    for (int64_t i = 0; i < count; ++i) {
      const T* from = &grad_y[(outer * count + i) * x.inner + column];
      if (totals && numbers[places[i]] >= 0) {
        totals->add(numbers[places[i]], from);
        continue;
      }
      T* to = first + places[i] * x.inner;
      for (int64_t j = 0; j < width; ++j) to[j] += from[j];
    }
    for (int64_t row = 0; totals && row < x.n; ++row) {
      if (numbers[row] >= 0) totals->store(numbers[row], first + row * x.inner);
    }
  };
  for_column_tiles({x.outer, count, x.inner}, 256, kLightGrain,
                   [&](int64_t outer, int64_t column, int64_t width) {
                     if (!frequent) return add_columns(outer, column, width, nullptr);
                     const Totals totals(frequent, width);
                     add_columns(outer, column, width, &totals);
                   });
}

template <class T, class I>
void gather_grad(ol::In<I> indices, ol::In<T> grad_y, int64_t axis, ol::Out<T> grad_x) {
  check_shape("grad_y", grad_y, gathered_dims(grad_x, indices, axis));
  const Around x = around(grad_x, axis);
  const ol::Scratch<int64_t> places(indices.size());
  for (int64_t i = 0; i < places.size(); ++i) places[i] = checked_index(indices[i], x.n, axis);
  apply_linear(grad_y, grad_x,
               [&](const auto* from, auto* to) { add_gathered(from, places, x, to); });
}
template <class T>
constexpr auto gather_grad_i64 = gather_grad<T, int64_t>;
template <class T>
constexpr auto gather_grad_i32 = gather_grad<T, int32_t>;

void slice_grad(Ints starts, Ints ends, Ints axes, Ints steps, Any grad_y, AnyOut grad_x) {
  const Selection chosen = select(grad_x, starts, ends, axes, steps);
  check_shape("grad_y", grad_y, chosen.counts);
  set_to_zero(grad_x);
  if (!grad_y.size()) return;
  const int64_t itemsize = grad_x.itemsize();
  const ol::Dims from = dense_strides(grad_y, itemsize), to = dense_strides(grad_x, itemsize);
  CopyNest nest(itemsize);
  int64_t offset = 0;
  for (int i = 0; i < grad_x.rank(); ++i) {
    offset += chosen.firsts[i] * to[i];
    nest.add({grad_y.dim(i), chosen.steps[i] * to[i], from[i]});
  }
  copy_strided(grad_x.data() + offset, grad_y.data(), nest);
}

void concat_grad(Any grad_y, int64_t axis, ol::List<AnyOut> grad_xs) {
  check_shape("grad_y", grad_y, joined_dims("xs", grad_xs, axis));
  split(grad_y, {}, axis, {}, grad_xs);
}

void split_grad(ol::List<Any> grad_ys, int64_t axis, AnyOut grad_x) {
  OL_CHECK(grad_ys.size(), "grad_ys is empty, expected a gradient for each part");
  check_shape("x", grad_x, joined_dims("grad_ys", grad_ys, axis));
  concat(grad_ys, axis, grad_x);
}

// The index in x that index i of y has its value from, along an axis, or -1 for the constant.
int64_t padded_from(const Padding& padding, int axis, int64_t i) {
  const int64_t n = padding.kept[axis];
  i -= padding.before[axis];
  if (i >= 0 && i < n) return padding.cropped[axis] + i;
  if (padding.border == Border::kConstant) return -1;
  return padding.cropped[axis] + repeated_at(padding.border, i, n);
}

// Adds the part of grad_y from `axis` on. `sources` has the offsets in x for each of these axes.
template <class T, class Total>
void add_padded(const T* grad_y, ol::Shape y, int axis, const int64_t* sources, Total* grad_x) {
  const int64_t n = y.dim(axis), inner = dims_product(y, axis + 1, y.rank());
  for (int64_t i = 0; i < n; ++i, grad_y += inner) {
    if (sources[i] < 0) continue;
    if (axis + 1 == y.rank()) {
      grad_x[sources[i]] += *grad_y;
    } else {
      add_padded(grad_y, y, axis + 1, sources + n, grad_x + sources[i]);
    }
  }
}

template <class T>
[[gnu::noinline]] void unpad(const T* grad_y, ol::Shape y, const Padding& padding, T* grad_x,
                             ol::Shape x) {
  if (x.rank() == 0) return void(grad_x[0] = grad_y[0]);
  set_to_zero(grad_x, x.size());
  if (!y.size()) return;
  int64_t count = 0;
  for (int64_t dim : padding.dims) count += dim;
  const ol::Scratch<int64_t> sources(count);
  const ol::Dims strides = dense_strides(x);
  int64_t* next = sources.data();
  for (int axis = 0; axis < x.rank(); ++axis) {
    for (int64_t i = 0; i < padding.dims[axis]; ++i) {
      *next++ = padded_from(padding, axis, i) * strides[axis];
    }
  }
  double most_copies = 1;  // of one element of x
  for (int axis = 0; axis < x.rank() && padding.border != Border::kConstant; ++axis) {
    most_copies *= padding.dims[axis] - padding.kept[axis] + 1;
  }
  if (most_copies <= kLongestChain) return add_padded(grad_y, y, 0, sources.data(), grad_x);
  const ol::Scratch<double> totals(x.size());
  set_to_zero(totals.data(), totals.size());
  add_padded(grad_y, y, 0, sources.data(), totals.data());
  for (int64_t i = 0; i < totals.size(); ++i) grad_x[i] = T(totals[i]);
}

template <class T>
void pad_grad(Ints pads, ol::Str mode, Ints axes, ol::In<T> grad_y, ol::Out<T> grad_x) {
  const Padding padding = padding_of(grad_x, pads, mode, axes);
  check_shape("grad_y", grad_y, padding.dims);
  apply_linear(grad_y, grad_x,
               [&](const auto* from, auto* to) { unpad(from, grad_y, padding, to, grad_x); });
}

template <class T>
void broadcast_to_grad(ol::In<T> grad_y, ol::Out<T> grad_x) {
  OL_CHECK(broadcasts_to(grad_x, grad_y), "grad_y has shape ", ol::Shape(grad_y),
           ", expected one that x ", ol::Shape(grad_x), " broadcasts to");
  sum_to(grad_y, grad_x);
}

}  // namespace

OL_GRAD(gather, "(indices, grad_y, axis) -> (grad_x)", DIFFERENTIABLE(gather_grad_i64),
        DIFFERENTIABLE(gather_grad_i32));
OL_GRAD(slice, "(starts, ends, axes, steps, grad_y) -> (grad_x)", slice_grad);
OL_GRAD(concat, "(grad_y, axis) -> (grad_xs)", concat_grad);
OL_GRAD(split, "(grad_ys, axis) -> (grad_x)", split_grad);
OL_GRAD(pad, "(pads, mode, axes, grad_y) -> (grad_x)", DIFFERENTIABLE(pad_grad));
OL_GRAD(broadcast_to, "(grad_y) -> (grad_x)", DIFFERENTIABLE(broadcast_to_grad));
