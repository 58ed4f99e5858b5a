// A batch of matrix products, by the path that suits their shape.
#pragma once

#include "broadcast.h"
#include "gemm.h"
#include "gemm_thin.h"

namespace builtin::gemm {

// The operands are dense. `walk` gives, for each matrix of y, the index of its a and of its b.
template <class T>
struct Batch {
  Sizes sizes;
  Broadcast<2> walk;
  Matrix<T> a, b;
  Store<T> store;
};

// The part of one product that a task computes, with each operand seen from that part's corner.
template <class T>
struct Task {
  int64_t rows, columns;
  Matrix<T> a, b;
  Store<T> store;
  int64_t b_index, first_column;
};

// Runs the tasks begin..end of a plan.
template <class T, class F>
void for_tasks(const Batch<T>& batch, const Plan& plan, int64_t begin, int64_t end, F function) {
  const auto [count, m, n, k] = batch.sizes;
  const int64_t each = plan.tasks_per_product();
  int64_t product = begin / each, down = begin % each / plan.columns.parts;
  int64_t across = begin % plan.columns.parts;
  Cursor<2> cursor(batch.walk, product);
  for (int64_t i = begin; i < end; ++i) {
    const Range rows = plan.rows[down], columns = plan.columns[across];
    Matrix<T> a = batch.a.at(rows.begin, 0), b = batch.b.at(0, columns.begin);
    a.data += cursor.offset(0) * m * k;
    b.data += cursor.offset(1) * k * n;
    function(Task<T>{rows.size(), columns.size(), a, b,
                     batch.store.at(columns.begin, (product * m + rows.begin) * n),
                     cursor.offset(1), columns.begin});
    if (++across < plan.columns.parts) continue;
    across = 0;
    if (++down < plan.rows.parts) continue;
    down = 0, ++product, cursor.next();
  }
}

// By the micro-kernel. `packed` is null, or all of b as `prepare` packed it for this tile.
template <class T>
void multiply_tiled(const Tile<T>& tile, const Batch<T>& batch, const T* packed = nullptr) {
  // A transposed a is copied in bands of whole strips, as its terms may lie pages apart.
  constexpr int64_t kBandRows = 48;
  const Sizes& sizes = batch.sizes;
  const Plan plan = make_plan(tile, sizes);
  const int64_t b_size = packed ? 0 : plan.terms.longest() * plan.columns.longest();
  const bool copies_a = batch.a.transposed && sizes.m > kBandRows;
  share(sizes.count * plan.tasks_per_product(), plan.threads, [&](int64_t begin, int64_t end) {
    const ol::Scratch<T> scratch(b_size + (copies_a ? plan.terms.longest() * kBandRows : 0));
    T* const band = scratch.data() + b_size;
    for_tasks(batch, plan, begin, end, [&](const Task<T>& task) {
      for (int64_t block = 0; block < plan.terms.parts; ++block) {
        const Range terms = plan.terms[block];
        const T* panels = scratch.data();
        if (packed) {
          panels = packed + task.b_index * packed_size<T>(sizes.k, sizes.n) +
                   task.first_column * sizes.k;
        } else {
          pack<T>(task.b.at(terms.begin, 0),
                  {scratch.data(), terms.size(), task.columns, tile.width()});
        }
        const Store<T> store = store_for_block(task.store, block, plan.terms.parts);
        const int64_t step = copies_a ? kBandRows : task.rows;
        for (int64_t row = 0; row < task.rows; row += step) {
          const int64_t rows = least(step, task.rows - row);
          Matrix<T> a = task.a.at(row, terms.begin);
          if (copies_a) {
            pack<T>({a.data, a.stride}, {band, terms.size(), rows, kBandRows});
            a = {band, round_up(rows, ol::Vec<T>::size), true};
          }
          multiply_block(tile, a, rows, packed ? terms : Range{0, terms.size()}, panels,
                         packed ? sizes.k : terms.size(), task.columns, store.at(0, row * sizes.n),
                         sizes.n);
        }
      }
    });
  });
}

// Splits the longer side alone, and only if there are too few products to go round.
template <class T>
Plan make_thin_plan(const Sizes& sizes) {
  // Fetching an element costs about as much as this many multiply-adds.
  constexpr int kFetch = 3;
  // Several rows of y this long stay in the L1 cache.
  constexpr int64_t kTaskColumns = 4096;
  const auto [count, m, n, k] = sizes;
  const double work = double(most(m, n)) * (least(m, n) + kFetch) * (k + 4) + 256;
  const int threads = useful_threads<T>(count * work);
  const int64_t parts = count % threads && count < 8 * threads ? threads : 1;
  const Split rows{m, 8, m > n ? parts : 1}, columns{n, 4 * ol::Vec<T>::size, m > n ? 1 : parts};
  return {rows.within(m + 8), columns.within(kTaskColumns), {k, 1, 1}, threads};
}

template <class T>
void multiply_by_combining(const Batch<T>& batch) {
  const Sizes& sizes = batch.sizes;
  const Plan plan = make_thin_plan<T>(sizes);
  share(sizes.count * plan.tasks_per_product(), plan.threads, [&](int64_t begin, int64_t end) {
    for_tasks(batch, plan, begin, end, [&](const Task<T>& task) {
      combine(task.a, task.rows, sizes.k, task.b, task.columns, task.store, sizes.n);
    });
  });
}

// Dot products need a by rows and b by columns. A side that is not is thin, and gets copied.
template <class T>
void multiply_by_dots(const Batch<T>& batch) {
  const Sizes& sizes = batch.sizes;
  const Plan plan = make_thin_plan<T>(sizes);
  const int64_t a_size = batch.a.transposed && sizes.m > 1 ? sizes.m * sizes.k : 0;
  const int64_t b_size = !batch.b.transposed && sizes.n > 1 ? sizes.n * sizes.k : 0;
  const auto transposed = [&](const T* from, int64_t count, T* to) {
    for (int64_t k = 0; k < sizes.k; ++k) {
      for (int64_t i = 0; i < count; ++i) to[i * sizes.k + k] = from[k * count + i];
    }
    return to;
  };
  share(sizes.count * plan.tasks_per_product(), plan.threads, [&](int64_t begin, int64_t end) {
    const ol::Scratch<T> copy(a_size + b_size);
    for_tasks(batch, plan, begin, end, [&](const Task<T>& task) {
      const T* a = a_size ? transposed(task.a.data, sizes.m, copy.data()) : task.a.data;
      const T* b = b_size ? transposed(task.b.data, sizes.n, copy.data() + a_size) : task.b.data;
      dots(a, task.rows, b, task.columns, sizes.k, task.store, sizes.n);
    });
  });
}

template <class T>
void multiply(const Tile<T>& tile, Batch<T> batch, const T* packed = nullptr) {
  if constexpr (sizeof(T) == 4 && kIsFloat<T>) {
    constexpr int kLanes = ol::Vec<T>::size;
    const auto [count, m, n, k] = batch.sizes;
    // A column of y is also a row of y' = b' a', which a transposed a is in order for.
    if (n == 1 && batch.a.transposed && m > 1 && !batch.store.bias) {
      for (int axis = 0; axis < batch.walk.rank; ++axis) {
        int64_t* strides = batch.walk.strides[axis];
        const int64_t first = strides[0];
        strides[0] = strides[1], strides[1] = first;
      }
      return multiply_by_combining<T>(
          {{count, 1, m, k}, batch.walk, {batch.b.data, k}, {batch.a.data, m}, batch.store});
    }
    const bool few_rows = m <= kThin, few_columns = n <= kThin && n < kLanes;
    const bool a_suits = !batch.a.transposed || few_rows;
    const bool b_suits = batch.b.transposed || few_columns;
    if ((few_rows || few_columns) && a_suits && b_suits && k >= (few_columns ? 8 * n : 16)) {
      return multiply_by_dots(batch);
    }
    const bool tiny = m <= 2 * kThin && n <= kLanes && k <= 16;
    if (!batch.b.transposed && (tiny || (few_rows && !packed))) return multiply_by_combining(batch);
  }
  multiply_tiled(tile, batch, packed);
}

}  // namespace builtin::gemm
