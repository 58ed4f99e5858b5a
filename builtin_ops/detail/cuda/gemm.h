// The tiled product behind matmul and conv.
//
// A block of 16 x 16 threads computes a square tile of the result, in registers. It goes through
// the depth in slabs of 1,024 elements of each operand, so that a thread fetches one quad of each.
// The next slabs are on their way from memory while these are multiplied from shared memory.
#pragma once

#include "activation.h"
#include "arithmetic.h"

// The side of a tile. 0 takes the largest that still gives the card enough blocks.
#define TILE_KNOB(op) OL_VARIANT_KNOB(op, default, tile, 0, 32, 64, 128)

namespace builtin::cuda {

using Quad = Pack<float, 4>;

inline constexpr int kTileThreads = 16;  // along each side
inline constexpr int kSlab = kTileThreads * kTileThreads * Quad::size;

// Smaller tiles add their sums to a Total every kChain terms. The largest has no registers for
// that, and so is kept from products that are deeper than kDeepest.
inline constexpr int kChain = 256, kLargestSide = 128, kDeepest = 1 << 14;

// The rows of a left operand, or the columns of a right one: `outer` of them, each `depth` long.
struct Matrix {
  const float* data;
  int64_t outer, depth;
  int64_t stride;
  bool along_depth;  // the direction in which its elements are neighbours, and its quads run
  bool in_packs;     // every quad is whole and aligned

  Matrix(const float* data, int64_t outer, int64_t depth, int64_t stride, bool along_depth)
      : data(data),
        outer(outer),
        depth(depth),
        stride(stride),
        along_depth(along_depth),
        in_packs(aligned(data) && stride % 4 == 0 && (along_depth ? depth : outer) % 4 == 0) {}

  // Where one thread reads, as far as it is the same in every slab.
  struct Cursor {
    const float* data;
    int64_t outer;
  };
  __device__ Cursor cursor(int64_t offset, int64_t at) const { return {data + offset, at}; }

  // Zeros lie beyond the matrix.
  __device__ Quad read(const Cursor& cursor, int64_t k) const {
    Quad quad = {};
    if (cursor.outer >= outer || k >= depth) return quad;
    const float* from =
        cursor.data + (along_depth ? cursor.outer * stride + k : k * stride + cursor.outer);
    if (in_packs) return Quad::load(from);
    const int64_t left = along_depth ? depth - k : outer - cursor.outer;
#pragma unroll
    for (int j = 0; j < Quad::size; ++j) {
      if (j < left) quad[j] = from[j];
    }
    return quad;
  }
};

// Where one of a batch of products has its operands, and its part of the result.
struct Origin {
  int64_t left, right, row, column;
};

// `count` products of the same size. Left is read as a Matrix is, and Batch gives each one's
// Origin.
template <class Left, class Batch>
struct Products {
  int64_t count;
  Left left;
  Matrix right;
  Batch batch;
  Store store;
};

// One operand's part in a block: its slabs as [depth][outer], and this thread's quad in them.
template <int kSide>
struct Slabs {
  static constexpr int kDepth = kSlab / kSide;
  // The padding spreads the stores of quads that run along the depth over the banks.
  using Memory = float[2][kDepth][kSide + Quad::size];
  // A thread's rows or columns come in runs, which its neighbours' follow: no two share a bank.
  static constexpr int kOwn = kSide / kTileThreads, kRun = kOwn < 4 ? kOwn : 4;
  using Run = Pack<float, kRun>;

  Memory& memory;
  bool along_depth;
  int outer, depth;

  __device__ Slabs(Memory& memory, bool along_depth) : memory(memory), along_depth(along_depth) {
    const int first = threadIdx.x * Quad::size;
    outer = along_depth ? first / kDepth : first % kSide;
    depth = along_depth ? first % kDepth : first / kSide;
  }

  __device__ void write(int slab, Quad quad) const {
    if (!along_depth) return quad.store(&memory[slab][depth][outer]);
#pragma unroll
    for (int j = 0; j < Quad::size; ++j) memory[slab][depth + j][outer] = quad[j];
  }

  // Where in the tile a thread's i-th row or column is.
  static __device__ int place(int thread, int i) {
    return (i / kRun * kTileThreads + thread) * kRun + i % kRun;
  }

  __device__ void read(int slab, int k, int thread, float (&values)[kOwn]) const {
#pragma unroll
    for (int i = 0; i < kOwn; i += kRun) {
      const Run run = Run::load(&memory[slab][k][place(thread, i)]);
#pragma unroll
      for (int j = 0; j < kRun; ++j) values[i + j] = run[j];
    }
  }
};

// Out of line, since it would be unrolled for each accumulator, and serves only ragged results.
static __device__ __noinline__ void store_one(Store store, int64_t row, int64_t column, float sum) {
  store(row, column, Pack<float, 1>{{sum}});
}

template <int kSide, class Left, class Batch>
__global__ void __launch_bounds__(kTileThreads* kTileThreads, 2)
    tiles_kernel(Products<Left, Batch> products, bool stores_packs) {
  using S = Slabs<kSide>;
  __shared__ __align__(16) typename S::Memory left_memory;
  __shared__ __align__(16) typename S::Memory right_memory;
  const Left& left = products.left;
  const Matrix& right = products.right;
  const S a(left_memory, left.along_depth), b(right_memory, right.along_depth);
  const int down = threadIdx.x / kTileThreads, across = threadIdx.x % kTileThreads;
  const int64_t high = ceil_div(left.outer, kSide);
  const int64_t wide = ceil_div(right.outer, kSide);

  for (int64_t tile = blockIdx.x; tile < products.count * high * wide; tile += gridDim.x) {
    const Origin origin = products.batch(tile / wide / high);
    const int64_t top = tile / wide % high * kSide, start = tile % wide * kSide;
    const auto row = left.cursor(origin.left, top + a.outer);
    const auto column = right.cursor(origin.right, start + b.outer);

    float sums[S::kOwn][S::kOwn] = {};
    Total<float> totals[S::kOwn][S::kOwn];
    Quad next_a = left.read(row, a.depth), next_b = right.read(column, b.depth);
    int slab = 0;
    for (int64_t done = 0; done < right.depth; slab ^= 1) {
      // One barrier is enough: whoever read this slab last did so before the previous one.
      a.write(slab, next_a), b.write(slab, next_b);
      __syncthreads();
      done += S::kDepth;
      next_a = left.read(row, done + a.depth), next_b = right.read(column, done + b.depth);
#pragma unroll
      for (int k = 0; k < S::kDepth; ++k) {
        float u[S::kOwn], v[S::kOwn];
        a.read(slab, k, down, u), b.read(slab, k, across, v);
#pragma unroll
        for (int i = 0; i < S::kOwn; ++i) {
#pragma unroll
          for (int j = 0; j < S::kOwn; ++j) sums[i][j] += u[i] * v[j];
        }
      }
      if constexpr (kSide < kLargestSide) {
        const bool is_last = done >= right.depth;
        if (done % kChain && !is_last) continue;
#pragma unroll
        for (int i = 0; i < S::kOwn; ++i) {
#pragma unroll
          for (int j = 0; j < S::kOwn; ++j) {
            totals[i][j] += sums[i][j];
            sums[i][j] = is_last ? totals[i][j].value() : 0;
          }
        }
      }
    }
    __syncthreads();

#pragma unroll
    for (int i = 0; i < S::kOwn; ++i) {
#pragma unroll
      for (int j = 0; j < S::kOwn; j += S::kRun) {
        const int64_t m = top + S::place(down, i), n = start + S::place(across, j);
        if (m >= left.outer || n >= right.outer) continue;
        typename S::Run run;
#pragma unroll
        for (int r = 0; r < S::kRun; ++r) run[r] = sums[i][j + r];
        if (stores_packs) {
          products.store(origin.row + m, origin.column + n, run);
          continue;
        }
#pragma unroll
        for (int r = 0; r < S::kRun; ++r) {
          if (n + r < right.outer)
            store_one(products.store, origin.row + m, origin.column + n + r, run[r]);
        }
      }
    }
  }
}

// `side` is a value of TILE_KNOB.
template <class Left, class Batch>
void multiply(const Products<Left, Batch>& products, int64_t side) {
  constexpr int64_t kEnoughTiles = 128;  // about one for each multiprocessor of an A100 or H100
  const int64_t rows = products.left.outer, columns = products.right.outer;
  const auto tiles = [&](int64_t side) {
    return products.count * ceil_div(rows, side) * ceil_div(columns, side);
  };
  if (side == 0) {
    side = kLargestSide;
    while (side > 32 && (tiles(side) < kEnoughTiles || least(rows, columns) <= side / 2)) side /= 2;
  }
  if (side == kLargestSide && products.right.depth > kDeepest) side /= 2;
  const auto kernel = side == kLargestSide ? tiles_kernel<kLargestSide, Left, Batch>
                      : side == 64         ? tiles_kernel<64, Left, Batch>
                                           : tiles_kernel<32, Left, Batch>;
  ol::launch(kernel, blocks_for(tiles(side)), kTileThreads * kTileThreads, 0, products,
             products.store.takes_packs() && columns % 4 == 0);
}

}  // namespace builtin::cuda
