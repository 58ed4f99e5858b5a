// Cuts products into tasks for the threads, and tasks into blocks for the caches.
//
// A block of b, some hundred rows by some hundred columns, stays in the L2 cache while every strip
// of a passes over it. A strip serves all the block's panels in a row, so a needs no packing, and
// may be something that is no matrix at all, such as the windows of a convolution.
#pragma once

#include "../reduction/long_sums.h"
#include "pack.h"
#include "tile.h"

namespace builtin::gemm {

// The knob `block_kib` is the size of a block of b: half of a target's usual L2 cache.
inline constexpr int64_t kBlockKib = ol::Vec<float>::size == 16 ? 512 : 256;

// The knob `depth` is a block's count of terms. This leaves it four tiles wide on AVX2 and AVX-512.
inline constexpr int64_t kDepth = ol::Vec<float>::size == 16 ? 512 : 1024;

// The most terms of a block, which the micro-kernel adds one by one. Few products are as deep as
// kDeepProduct, so those can afford shorter blocks than speed alone would choose.
inline constexpr int64_t kLongestBlock = 1024, kDeepProduct = 1 << 15;
inline int64_t longest_block(int64_t k) { return k > kDeepProduct ? kLongestChain : kLongestBlock; }

// The vector multiply-adds that repay the handing of work to another thread.
inline constexpr double kWorkPerThread = 1 << 14;

template <class T>
int useful_threads(double multiply_adds) {
  const double shares = multiply_adds / (ol::Vec<T>::size * kWorkPerThread);
  return shares < 2 ? 1 : shares < ol::num_threads() ? int(shares) : ol::num_threads();
}

// Calls function(begin, end) over 0..n, on the pool only if `threads` is more than 1.
template <class F>
void share(int64_t n, int threads, F function) {
  ol::parallel_for(n, threads >= ol::num_threads() ? 1 : ceil_div(n, threads), function);
}

// `size` items in `parts` nearly equal parts, which begin at multiples of `unit`.
struct Split {
  int64_t size, unit, parts;

  int64_t longest() const { return ceil_div(ceil_div(size, unit), parts) * unit; }
  Range operator[](int64_t part) const {
    if (parts == 1) return {0, size};
    const int64_t units = ceil_div(size, unit), each = units / parts, longer = units % parts;
    const auto start = [&](int64_t i) { return (i * each + least(i, longer)) * unit; };
    return {start(part), least(start(part + 1), size)};
  }
  Split into(int64_t count) const {
    return {size, unit, most(least(count, ceil_div(size, unit)), 1)};
  }
  // The same with no part over `limit`, if a unit is not, and a multiple of as many parts.
  Split within(int64_t limit) const {
    return size <= limit ? *this : into(parts * ceil_div(longest() / unit, most(limit / unit, 1)));
  }
};

// Parts of `size` columns that begin at panels of this width, and are never narrower than one
// unless the whole is. The last has what is left over.
struct PanelSplit {
  int64_t size, width;
  Split panels;

  PanelSplit(int64_t columns, int64_t panel_width, int64_t parts)
      : size(columns), width(panel_width), panels(Split{most(size / width, 1), 1, 1}.into(parts)) {}

  int64_t parts() const { return panels.parts; }
  Range operator[](int64_t part) const {
    const Range own = panels[part];
    return {own.begin * width, own.end == panels.size ? size : own.end * width};
  }
};

// A stride of at least `size` floats that is an odd count of cache lines, so that the rows which it
// parts don't compete for the same sets.
inline int64_t odd_lines(int64_t size) { return (ceil_div(size, 16) | 1) * 16; }

// `count` products y[m, n] = a[m, k] b[k, n].
struct Sizes {
  int64_t count, m, n, k;
};

// A task is a part of the rows by a part of the columns of one product.
struct Plan {
  Split rows, columns, terms;
  int threads;

  int64_t tasks_per_product() const { return rows.parts * columns.parts; }
};

// The grid of tasks, with no regard to caches, in which the busiest thread has least to do. Each
// product may stand for a `bundle` of them.
template <class T>
Plan share_out(const Tile<T>& tile, const Sizes& sizes, int64_t bundle = 1) {
  // Packing b costs about as much as multiplying it by this many rows; fetching a, as columns.
  constexpr double kPackRows = 12, kFetchColumns = ol::Vec<T>::size;
  const auto [count, m, n, k] = sizes;
  const double outputs = double(count) * bundle * m * round_up(n, ol::Vec<T>::size);
  const int threads = useful_threads<T>(outputs * (k + 4));
  Split rows{m, tile.rows, 1}, columns{n, tile.width(), 1};
  double best = __builtin_inf();
  for (int parts = 1; parts <= threads && threads > 1 && count < 8 * threads; ++parts) {
    for (int across = 1; across <= parts && threads % parts == 0; ++across) {
      if (parts % across) continue;
      const Split r{m, tile.rows, parts / across}, c{n, tile.width(), across};
      const double cost = ceil_div(count * parts, threads) * (r.longest() + kPackRows) *
                          (least(c.longest(), n) + kFetchColumns);
      if (cost < best) best = cost, rows = r, columns = c;
    }
  }
  return {rows.into(rows.parts), columns.into(columns.parts), {k, 1, 1}, threads};
}

template <class T>
int64_t block_elements() {
  return ol::knob("block_kib") * 1024 / sizeof(T);
}

// With more strips than this, the wait for a block of b is too rare to matter.
inline constexpr int64_t kMostWaitingStrips = 64;

// The same, cut further so that b's part of a task goes in blocks of the knob `block_kib`. A block
// has `depth` terms, or more if it has few columns. Where b is packed already, blocks that are
// fetched ahead are half as large, so that two fit.
template <class T>
Plan make_plan(const Tile<T>& tile, const Sizes& sizes, int64_t depth, bool is_packed,
               int64_t bundle = 1) {
  // A task with more rows would push its part of y out of the caches between two blocks.
  constexpr int64_t kTaskRows = 2048;
  const Plan grid = share_out(tile, sizes, bundle);
  const bool is_halved = is_packed && grid.rows.longest() <= kMostWaitingStrips * tile.rows;
  const int64_t block = block_elements<T>() >> is_halved;
  depth >>= is_halved;
  depth = least(most(depth, block / grid.columns.longest()), longest_block(sizes.k));
  const Split terms = Split{sizes.k, ol::Vec<T>::size, 1}.within(depth);
  return {grid.rows.within(kTaskRows), grid.columns.within(block / most(terms.longest(), 1)), terms,
          grid.threads};
}

// Weights come from memory, and few rows leave no time to wait for them. So while `rows` rows pass
// over a block of `terms` terms, they fetch the one at `next`, in panels of `depth` rows.
template <class T>
Lookahead look_at_b(const Tile<T>& tile, int64_t rows, int64_t terms, const T* next,
                    int64_t depth) {
  const int64_t strips = ceil_div(rows, tile.rows), row_bytes = tile.width() * sizeof(T);
  if (strips == 0 || strips > kMostWaitingStrips) return {};
  const int64_t step = ceil_div(row_bytes, strips);
  return {uintptr_t(next), step, depth * row_bytes, step * terms};
}

// The same for a block of a plan's task, whose first panel is at `b`.
template <class T>
Lookahead look_at_b(const Tile<T>& tile, const Plan& plan, int64_t rows, Range columns, Range terms,
                    const T* b, int64_t depth) {
  const bool is_last = terms.end == plan.terms.size;
  if (is_last && columns.end == plan.columns.size) return {};
  const T* const next = b + (is_last ? columns.size() * depth : terms.end * tile.width());
  return look_at_b(tile, rows, terms.size(), next, depth);
}

// Applies a store to sums that are already in y.
template <class T>
[[gnu::noinline]] void complete(const Store<T>& store, int64_t rows, int64_t columns,
                                int64_t y_stride) {
  if (!store.bias && !store.addend && !store.activation) return;
  for (int64_t row = 0; row < rows; ++row) {
    ol::for_lanes<T>(columns, [&](int64_t j, auto lanes) {
      store.put(ol::Vec<T>::load(store.y + row * y_stride + j, lanes), row * y_stride, j, lanes);
    });
    store.finish(row * y_stride, columns);
  }
}

// The part of y that a sum fills: `rows` runs of `columns`, each of which starts at offset(row).
template <class Offset>
struct Region {
  int64_t rows, columns;
  Offset offset;
};

inline auto strided_region(int64_t rows, int64_t columns, int64_t stride) {
  const auto offset = [stride](int64_t row) { return row * stride; };
  return Region<decltype(offset)>{rows, columns, offset};
}

// Calls chain(i), which sums a part of the terms into y, for each i below `chains`. Then y gets the
// total of those sums, activated.
template <class T, class Offset, class Chain>
[[gnu::noinline]] void sum_chains(T* y, const Activation<T>* activation,
                                  const Region<Offset>& region, int64_t chains, Chain chain) {
  const Totals totals(region.rows, region.columns);
  for (int64_t i = 0; i < chains; ++i) {
    chain(i);
    for (int64_t row = 0; row < region.rows; ++row) totals.add(row, y + region.offset(row));
  }
  for (int64_t row = 0; row < region.rows; ++row) {
    totals.store(row, y + region.offset(row));
    complete<T>({y + region.offset(row), nullptr, nullptr, activation}, 1, region.columns, 0);
  }
}

// Calls multiply(block, store) for each block of terms, so that y ends up as `whole` says. The
// first block adds bias and residual, and each later one what is in y.
template <class T, class Offset, class Multiply>
void sum_blocks(const Store<T>& whole, const Region<Offset>& region, int64_t blocks,
                Multiply multiply) {
  const auto chain = [&](Range part, const Activation<T>* activation) {
    for (int64_t block = part.begin; block < part.end; ++block) {
      const T* const addend = block == 0 ? whole.addend : block == part.begin ? nullptr : whole.y;
      multiply(block, Store<T>{whole.y, block == 0 ? whole.bias : nullptr, addend,
                               block == part.end - 1 ? activation : nullptr});
    }
  };
  if constexpr (std::is_floating_point_v<T>) {
    if (blocks > kLongestChain) {
      const Split chains = Split{blocks, 1, 1}.within(kLongestChain);
      return sum_chains(whole.y, whole.activation, region, chains.parts,
                        [&](int64_t i) { chain(chains[i], nullptr); });
    }
  }
  chain({0, blocks}, whole.activation);
}

// y[rows, columns] = a[rows, k..k + depth] times rows k..k + depth of the panels, where `a` starts
// at column k. The rows of y lie `y_stride` apart.
template <class T>
[[gnu::noinline]] void multiply_block(const Tile<T>& tile, Matrix<T> a, int64_t rows, Range terms,
                                      const T* panels, int64_t panel_depth, int64_t columns,
                                      const Store<T>& store, int64_t y_stride,
                                      Lookahead lookahead = {}) {
  if (std::is_floating_point_v<T> && terms.size() > kLongestBlock) {
    const Split blocks = Split{terms.size(), 1, 1}.within(longest_block(terms.size()));
    return sum_blocks(store, strided_region(rows, columns, y_stride), blocks.parts,
                      [&](int64_t block, const Store<T>& to) {
                        const auto [begin, end] = blocks[block];
                        multiply_block(tile, a.at(0, begin), rows,
                                       {terms.begin + begin, terms.begin + end}, panels,
                                       panel_depth, columns, to, y_stride);
                      });
  }
  const int64_t row_step = a.transposed ? 1 : a.stride;
  Segment<T> segment{{}, terms.begin, terms.size()};
  Strip<T> strip{0, {}, &segment, 1, 0, a.transposed ? a.stride : 1};
  strip.a_advance = tile.rows * row_step, strip.y_advance = tile.rows * y_stride;
  for (int64_t first = 0; first < rows; first += strip.rows * strip.repeats) {
    strip.take(rows - first, tile.rows, kMostRepeats);
    for (int r = 0; r < tile.rows; ++r) {
      const int64_t row = first + least(r, strip.rows - 1);
      segment.a[r] = a.data + row * row_step;
      strip.offsets[r] = row * y_stride;
    }
    multiply_strip(tile, strip, panels, panel_depth, columns, store, lookahead);
    lookahead.pass_strips(strip.repeats);
  }
}

}  // namespace builtin::gemm
