// A batch of matrix products, by the path that suits their shape.
#pragma once

#include "../elementwise/broadcast.h"
#include "gemm.h"
#include "thin.h"

namespace builtin::gemm {

// The matrices of an operand follow one another. `walk` gives, for each matrix of y, the index of
// its a and of its b.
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
    a.data += cursor.offset(0) * a.stride * (a.transposed ? k : m);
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

// A task by the micro-kernel, packing each block of b into `scratch` as it comes to it.
template <class T>
void multiply_task(const Tile<T>& tile, const Task<T>& task, const Split& blocks, T* scratch,
                   int64_t y_stride) {
  // A b of one panel is packed as it lies, and a copy would only align it.
  const bool is_panel = !task.b.transposed && task.b.stride == task.columns &&
                        task.columns <= tile.width() && task.columns % ol::Vec<T>::size == 0;
  const auto region = strided_region(task.rows, task.columns, y_stride);
  sum_blocks(task.store, region, blocks.parts, [&](int64_t block, const Store<T>& store) {
    const Range terms = blocks[block];
    Matrix<T> b = task.b.at(terms.begin, 0);
    if (!is_panel || task.rows > 32) {
      pack<T>(b, {scratch, terms.size(), task.columns, tile.width()});
      b.data = scratch;
    }
    multiply_block(tile, task.a.at(0, terms.begin), task.rows, {0, terms.size()}, b.data,
                   terms.size(), task.columns, store, y_stride);
  });
}

// One small product of very many terms: each thread sums a part of them.
template <class T>
void multiply_deep(const Tile<T>& tile, const Batch<T>& batch, int threads) {
  const int64_t m = batch.sizes.m, n = batch.sizes.n, size = round_up(m * n, 64);
  const Split parts{batch.sizes.k, 1, threads};
  const ol::Scratch<T> sums(threads * size);
  share(threads, threads, [&](int64_t begin, int64_t end) {
    const ol::Scratch<T> scratch(packed_size<T>(kDepth / 2, n));
    for (int64_t part = begin; part < end; ++part) {
      const Range terms = parts[part];
      const Task<T> task{
          m, n, batch.a.at(0, terms.begin), batch.b.at(terms.begin, 0), {sums.data() + part * size},
          0, 0};
      multiply_task(tile, task, Split{terms.size(), 1, 1}.within(kDepth / 2), scratch.data(), n);
    }
  });
  ol::for_lanes<T>(m * n, [&](int64_t i, auto lanes) {
    ol::Vec<T> total;
    for (int part = 0; part < threads; ++part) {
      total += ol::Vec<T>::load(&sums[part * size + i], lanes);
    }
    total.store(batch.store.y + i, lanes);
  });
  complete(batch.store, m, n, n);
}

// By the micro-kernel. `packed` is null, or all of b as `prepare` packed it for this tile.
template <class T>
void multiply_tiled(const Tile<T>& tile, const Batch<T>& batch, const T* packed) {
  const Sizes& sizes = batch.sizes;
  // With few rows the time goes into fetching b, which is faster in shallow and wide blocks.
  const int64_t depth = packed || batch.b.transposed ? sizes.k : most(4 * sizes.m, 64);
  const Plan plan = make_plan(tile, sizes, least(ol::knob("depth"), depth), packed != nullptr);
  share(sizes.count * plan.tasks_per_product(), plan.threads, [&](int64_t begin, int64_t end) {
    const ol::Scratch<T> scratch(packed ? 0 : plan.terms.longest() * plan.columns.longest());
    for_tasks(batch, plan, begin, end, [&](const Task<T>& task) {
      if (!packed) return multiply_task(tile, task, plan.terms, scratch.data(), sizes.n);
      const T* b =
          packed + task.b_index * packed_size<T>(sizes.k, sizes.n) + task.first_column * sizes.k;
      const Range columns{task.first_column, task.first_column + task.columns};
      const auto region = strided_region(task.rows, task.columns, sizes.n);
      sum_blocks(task.store, region, plan.terms.parts, [&](int64_t block, const Store<T>& store) {
        const Range terms = plan.terms[block];
        multiply_block(tile, task.a.at(0, terms.begin), task.rows, terms, b, sizes.k, task.columns,
                       store, sizes.n,
                       look_at_b(tile, plan, task.rows, columns, terms, b, sizes.k));
      });
    });
  });
}

// In a large transposed a, each term of a strip is in another page. So it is first copied by rows,
// which is what packing it as one wide panel does.
template <class T>
void multiply_transposed(const Tile<T>& tile, Batch<T> batch, const T* packed) {
  constexpr int64_t kBandRows = 64;
  const Sizes& sizes = batch.sizes;
  const int64_t stride = round_up(sizes.k, ol::Vec<T>::size), bands = ceil_div(sizes.m, kBandRows);
  const int64_t count = Cursor<2>(batch.walk, sizes.count - 1).offset(0) + 1;
  const ol::Scratch<T> copy(count * sizes.m * stride);
  share(count * bands, useful_threads<T>(8.0 * copy.size()), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t matrix = i / bands, row = i % bands * kBandRows;
      T* const to = copy.data() + (matrix * sizes.m + row) * stride;
      pack<T>({batch.a.data + matrix * sizes.m * sizes.k + row, sizes.m, true},
              {to, least(kBandRows, sizes.m - row), sizes.k, stride});
    }
  });
  batch.a = {copy.data(), stride};
  multiply_tiled(tile, batch, packed);
}

// The most rows for which combining beats packing a large b.
inline constexpr int kCombinedRows = 4 * kThin;

// Splits one side alone, and only if there are too few products to go round.
template <class T>
Plan make_thin_plan(const Sizes& sizes) {
  // Fetching an element costs about as much as this many multiply-adds, and a product as 256.
  constexpr int kFetch = 3;
  // A task's part of y is read and written again for every few terms, so it is kept small.
  constexpr int64_t kTaskOutputs = 16384;
  const auto [count, m, n, k] = sizes;
  const double work = double(most(m, n)) * (least(m, n) + kFetch) * (k + 4) + 256;
  const int threads = useful_threads<T>(count * work);
  const int64_t parts = count % threads && count < 8 * threads ? threads : 1;
  Plan plan{{m, 8, 1}, {n, 4 * ol::Vec<T>::size, 1}, {k, 1, 1}, threads};
  if (m > n || m > kCombinedRows) {
    plan.rows = plan.rows.into(parts);
  } else {
    plan.columns = plan.columns.into(parts).within(kTaskOutputs / m);
  }
  return plan;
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

// A copy, with rows and columns swapped, of a matrix that has few of either.
template <class T>
const T* transposed(const T* from, int64_t rows, int64_t columns, T* to) {
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) to[j * rows + i] = from[i * columns + j];
  }
  return to;
}

// Dot products need a by rows and b by columns. A side that is not is thin, and gets copied.
template <class T>
void multiply_by_dots(const Batch<T>& batch) {
  const Sizes& sizes = batch.sizes;
  const Plan plan = make_thin_plan<T>(sizes);
  const int64_t a_size = batch.a.transposed && sizes.m > 1 ? sizes.m * sizes.k : 0;
  const int64_t b_size = !batch.b.transposed && sizes.n > 1 ? sizes.n * sizes.k : 0;
  share(sizes.count * plan.tasks_per_product(), plan.threads, [&](int64_t begin, int64_t end) {
    const ol::Scratch<T> copy(a_size + b_size);
    for_tasks(batch, plan, begin, end, [&](const Task<T>& task) {
      const T* a = a_size ? transposed(task.a.data, sizes.k, sizes.m, copy.data()) : task.a.data;
      const T* b =
          b_size ? transposed(task.b.data, sizes.k, sizes.n, copy.data() + a_size) : task.b.data;
      dots(a, task.rows, b, task.columns, sizes.k, task.store, sizes.n);
    });
  });
}

inline constexpr int kShortTerms = 16;

// Tiny matrices b, by one long a or by many tiny ones: the rows of all of y are one loop.
template <class T>
void multiply_short_rows(const Batch<T>& batch) {
  const Sizes& sizes = batch.sizes;
  const int64_t rows = sizes.count * sizes.m;
  const int threads = useful_threads<T>(double(rows) * (sizes.k + 8) * ol::Vec<T>::size);
  share(rows, threads, [&](int64_t begin, int64_t end) {
    const auto [count, m, n, k] = sizes;
    const Matrix<T> all = batch.a;
    const bool copies_b = batch.b.transposed && n > 1;
    T copy[kShortTerms * ol::Vec<T>::size];
    T* y = batch.store.y + begin * n;
    const T* const y_end = batch.store.y + end * n;
    Cursor<2> cursor(batch.walk, begin / m);
    for (int64_t row = begin % m, left = end - begin; left > 0; row = 0, cursor.next()) {
      const Matrix<T> a{all.data + cursor.offset(0) * m * k, all.stride, all.transposed};
      const T* b = batch.b.data + cursor.offset(1) * k * n;
      if (copies_b) b = transposed(b, n, k, copy);
      const int64_t last = least(m, row + left);
      left -= last - row;
      for (; row + 4 <= last; row += 4, y += 4 * n)
        short_rows<T, 4>(a.at(row, 0), k, b, n, y, y_end);
      for (; row < last; ++row, y += n) short_rows<T, 1>(a.at(row, 0), k, b, n, y, y_end);
    }
    complete(batch.store.at(0, begin * n), end - begin, n, n);
  });
}

// A column y = a b is also the row y' = b' a', in which a transposed a is stored by rows.
template <class T>
Batch<T> as_row(Batch<T> batch) {
  const auto [count, m, n, k] = batch.sizes;
  for (int axis = 0; axis < batch.walk.rank; ++axis) {
    int64_t* strides = batch.walk.strides[axis];
    const int64_t first = strides[0];
    strides[0] = strides[1], strides[1] = first;
  }
  return {{count, 1, m, k}, batch.walk, {batch.b.data, k}, {batch.a.data, m}, batch.store};
}

inline bool suits_short_rows(const Sizes& sizes) {
  const auto [count, m, n, k] = sizes;
  constexpr int kLanes = ol::Vec<float>::size;
  const bool fills_tiles = n == kLanes && m > 8 && k > 8;
  const bool fills_dots = n == 1 && m >= 8 && k >= 8;
  return n <= kLanes && k <= kShortTerms && !fills_tiles && !fills_dots;
}

inline bool suits_dots(const Sizes& sizes, bool a_transposed, bool b_transposed) {
  const bool few_rows = sizes.m <= kThin;
  const bool few_columns = sizes.n <= kThin && sizes.n < ol::Vec<float>::size;
  // Each dot product ends in a sum across lanes, which enough terms must pay for.
  if (few_columns) return (few_rows || !a_transposed) && sizes.k >= 8 * sizes.n;
  return few_rows && b_transposed && sizes.k >= 16;
}

inline bool suits_combining(const Sizes& sizes, bool packed) {
  const auto [count, m, n, k] = sizes;
  const bool outer = k <= kOuterTerms && n >= kLongRow;
  const bool large_b = n >= 128 && k >= 64;
  return outer || (!packed && m <= (large_b ? kCombinedRows : kThin));
}

// Only float32 has paths of its own for thin and for deep products.
template <class T>
void multiply(const Tile<T>& tile, const Batch<T>& batch, const T* packed = nullptr) {
  const auto [count, m, n, k] = batch.sizes;
  const bool ta = batch.a.transposed, tb = batch.b.transposed;
  if constexpr (sizeof(T) == 4 && std::is_floating_point_v<T>) {
    if (n == 1 && ta && !batch.store.bias) return multiply_by_combining(as_row(batch));
    if (suits_short_rows(batch.sizes)) return multiply_short_rows(batch);
    if (suits_dots(batch.sizes, ta, tb)) return multiply_by_dots(batch);
    if (count == 1 && m <= 64 && n <= 64 && k >= 4096 && m > kThin && !packed) {
      return multiply_deep(tile, batch, useful_threads<T>(double(m) * n * k));
    }
    if (!tb && suits_combining(batch.sizes, packed)) return multiply_by_combining(batch);
  }
  if (ta && m > 48) return multiply_transposed(tile, batch, packed);
  multiply_tiled(tile, batch, packed);
}

}  // namespace builtin::gemm
