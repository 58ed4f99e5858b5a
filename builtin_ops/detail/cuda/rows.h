// Kernels that work on whole rows, which they hold in registers: memory is read and written once.
//
// The threads along a block's x share a row: part of a warp for a narrow one, and up to 1,024 for a
// wide one. A row that is wider still goes by in spans, which are then read again.
#pragma once

#include "arithmetic.h"
#include "grid.h"

// `block` is the size of a block whose rows each take a warp or less.
#define ROW_KNOBS(op) OL_KNOB(op, block, 128, 64, 256)

namespace builtin::cuda {

inline constexpr int kMostLanes = 1024;

// Folds N values over the threads of a row, and gives each thread the results. The whole block
// calls.
template <class How, class T, int N>
__device__ void fold_row(T (&values)[N]) {
  const auto fold_warp = [&] {
    for (int distance = least(blockDim.x, kWarp) / 2; distance; distance /= 2) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        values[i] = How()(values[i], __shfl_xor_sync(kWholeWarp, values[i], distance));
      }
    }
  };
  fold_warp();
  if (blockDim.x <= kWarp) return;
  __shared__ T of_warps[N][kMostLanes / kWarp];
  const unsigned lane = threadIdx.x % kWarp;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (lane == 0) of_warps[i][threadIdx.x / kWarp] = values[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < N; ++i) {
    values[i] = lane < blockDim.x / kWarp ? of_warps[i][lane] : T(How::template identity<T>);
  }
  __syncthreads();
  fold_warp();
}

template <class How, class T>
__device__ T folded_row(T value) {
  T values[] = {value};
  fold_row<How>(values);
  return values[0];
}

// A thread's share of a span of a row: kItems values, as packs of kWidth that neighbours
// interleave. kWhole says that the span is the row.
template <class T, int kItems, int kWidth, bool kWhole>
struct Share {
  using P = Pack<T, kWidth>;
  static constexpr bool is_whole = kWhole;
  static constexpr int kPacks = kItems / kWidth;

  P packs[kPacks];
  int length;  // of the span

  // Reads each span of a row of n in turn, and calls visit(where it starts). A whole row is read
  // only by the call with kFirst, and keeps what is written to it.
  template <bool kFirst = false, class Visit>
  __device__ void for_spans(const T* row, int64_t n, const Visit& visit) {
    const int span = blockDim.x * kItems;
    int64_t start = 0;
    do {
      if (kFirst || !kWhole) {
        length = int(least(n - start, span));
        for_packs([&](P& pack, int at) { pack = P::load(row + start + at); });
      }
      visit(start);
    } while (!kWhole && (start += span) < n);
  }

  // Calls visit(pack, its place in the span).
  template <class Visit>
  __device__ void for_packs(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const int at = (i * blockDim.x + threadIdx.x) * kWidth;
      if (at < length) visit(packs[i], at);
    }
  }

  template <class Visit>
  __device__ void for_values(const Visit& visit) {
    for_packs([&](P& pack, int) {
#pragma unroll
      for (int j = 0; j < kWidth; ++j) visit(pack[j]);
    });
  }
};

// Threads past the last row get a row of no elements, since they still take part in the folds.
template <class S, class Body>
__global__ void __launch_bounds__(kMostLanes) rows_kernel(int64_t rows, int64_t n, Body body) {
  const int64_t step = int64_t{gridDim.x} * blockDim.y;
  for (int64_t first = int64_t{blockIdx.x} * blockDim.y; first < rows; first += step) {
    const int64_t row = first + threadIdx.y;
    S share;
    body(share, row < rows ? row * n : 0, row < rows ? n : 0);
  }
}

template <class S, class Body>
void launch_shares(int64_t rows, int64_t n, const Body& body) {
  const int64_t wanted = least(ceil_div(n, S::kPacks * S::P::size), kMostLanes);
  int64_t lanes = 1;
  while (lanes < wanted) lanes += least(lanes, kWarp);
  const int64_t together = lanes > kWarp ? 1 : ol::knob("block") / lanes;
  ol::launch(rows_kernel<S, Body>, blocks_for(rows, together), dim3(lanes, together), 0, rows, n,
             body);
}

// Calls body(share, the row's offset, its length) for each row. The op has ROW_KNOBS. `is_aligned`
// is about the start of each tensor that the body reads or writes by packs.
template <class T, class Body>
void launch_rows(int64_t rows, int64_t n, bool is_aligned, const Body& body) {
  constexpr int kWidth = Pack<T>::size;
  if constexpr (std::is_same_v<T, float>) {
    const bool in_packs = is_aligned && n % kWidth == 0;
    // Twice the registers keep a row in one warp, which needs no barrier, or in one span.
    const bool doubled = (n > 16 * kWarp && n <= 32 * kWarp) || n > 16 * kMostLanes;
    if (in_packs && n > 32 * kMostLanes)
      return launch_shares<Share<T, 16, kWidth, false>>(rows, n, body);
    if (in_packs && doubled) return launch_shares<Share<T, 32, kWidth, true>>(rows, n, body);
    if (in_packs) return launch_shares<Share<T, 16, kWidth, true>>(rows, n, body);
    if (n <= 16 * kMostLanes) return launch_shares<Share<T, 16, 1, true>>(rows, n, body);
  }
  launch_shares<Share<T, 32 / sizeof(T), 1, false>>(rows, n, body);
}

}  // namespace builtin::cuda
