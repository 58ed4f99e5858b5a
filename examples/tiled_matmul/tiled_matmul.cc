// A matrix product, c = a @ b, that leaves its tile shape and its block sizes to the tuner.
//
// Copy this file and tiled_matmul_ref.py to start a tunable op of your own. What must be known at
// compile time (the register tile) is a macro knob; what can be read at run time is an OL_KNOB.
//
//   oarlock tune tiled_matmul.cc --knob ROWS=4,2,6,8 --knob VECTORS=2,3,4 --shape m=256,k=256,n=256
#include <oarlock/op.h>
#include <oarlock/vec.h>

// A load without these knobs gets one tile.
#ifndef ROWS
#define ROWS 4
#endif
#ifndef VECTORS
#define VECTORS 2
#endif

namespace {

using Vec = ol::Vec<float>;

int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The default, which is right for every shape: each row of c is a sum of scaled rows of b.
void by_rows(ol::In<float> a, ol::In<float> b, ol::Out<float> c) {
  const int64_t k = b.dim(0), n = b.dim(1);
  ol::parallel_for(a.dim(0), /*grain=*/8, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      float* out = c.data() + row * n;
      for (int64_t j = 0; j < n; ++j) out[j] = 0;
      for (int64_t p = 0; p < k; ++p) {
        const float scale = a[row * k + p];
        const float* in = b.data() + p * n;
        for (int64_t j = 0; j < n; ++j) out[j] += scale * in[j];
      }
    }
  });
}

// A tile of c that stays in registers: kRows by kVectors vectors. The unroll pragmas are what keeps
// gcc from putting it on the stack.
struct Tile {
  static constexpr int kRows = ROWS, kVectors = VECTORS;
  static constexpr int64_t kColumns = kVectors * Vec::size;

  // Copies `depth` rows of b's next kColumns, with zeros past its edge, so that they are adjacent.
  static void pack(const float* b, int64_t n, int64_t depth, int64_t columns, float* panel) {
    for (int64_t p = 0; p < depth; ++p) {
      for (int64_t j = 0; j < kColumns; j += Vec::size) {
        Vec::load(b + p * n + j, columns - j).store(panel + p * kColumns + j);
      }
    }
  }

  // Adds a[:rows, :depth] @ panel to c[:rows, :columns], or with `first` stores it there.
  static void multiply(const float* a, int64_t k, const float* panel, int64_t depth, float* c,
                       int64_t n, int64_t rows, int64_t columns, bool first) {
    const float* lines[kRows];  // those past the edge repeat the last, and are not stored
    for (int i = 0; i < kRows; ++i) lines[i] = a + min(i, rows - 1) * k;
    Vec sums[kRows][kVectors];
    for (int64_t p = 0; p < depth; ++p) {
#pragma GCC unroll 16
      for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 16
        for (int v = 0; v < kVectors; ++v) {
          sums[i][v] =
              fma(Vec::load(panel + p * kColumns + v * Vec::size), lines[i][p], sums[i][v]);
        }
      }
    }
    float tile[kRows][kColumns];
#pragma GCC unroll 16
    for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) sums[i][v].store(tile[i] + v * Vec::size);
    }
    for (int64_t i = 0; i < rows; ++i) {
      ol::for_lanes<float>(columns, [&](int64_t j, auto lanes) {
        const Vec before = first ? Vec() : Vec::load(c + i * n + j, lanes);
        (before + Vec::load(tile[i] + j)).store(c + i * n + j, lanes);
      });
    }
  }
};

// Each task computes a block of c, block_m by block_n, in steps of block_k along the sum. The best
// sizes are those at which its piece of a and its packed piece of b stay in this CPU's caches.
void tiled(ol::In<float> a, ol::In<float> b, ol::Out<float> c) {
  constexpr int64_t kRows = Tile::kRows, kColumns = Tile::kColumns;
  const int64_t m = a.dim(0), k = b.dim(0), n = b.dim(1);
  if (k == 0) return by_rows(a, b, c);
  const int64_t block_m = ceil_div(ol::knob("block_m"), kRows) * kRows;
  const int64_t block_n = ceil_div(ol::knob("block_n"), kColumns) * kColumns;
  const int64_t block_k = min(ol::knob("block_k"), k);
  const int64_t across = ceil_div(n, block_n);

  ol::parallel_for(ceil_div(m, block_m) * across, /*grain=*/1, [&](int64_t begin, int64_t end) {
    ol::Scratch<float> packed(block_k * block_n);
    for (int64_t block = begin; block < end; ++block) {
      const int64_t top = block / across * block_m, bottom = min(top + block_m, m);
      const int64_t left = block % across * block_n, right = min(left + block_n, n);
      for (int64_t p = 0; p < k; p += block_k) {
        const int64_t depth = min(block_k, k - p);
        const auto panel = [&](int64_t j) { return packed.data() + (j - left) * depth; };
        for (int64_t j = left; j < right; j += kColumns) {
          Tile::pack(b.data() + p * n + j, n, depth, right - j, panel(j));
        }
        for (int64_t i = top; i < bottom; i += kRows) {
          for (int64_t j = left; j < right; j += kColumns) {
            Tile::multiply(a.data() + i * k + p, k, panel(j), depth, c.data() + i * n + j, n,
                           min(kRows, bottom - i), min(kColumns, right - j), p == 0);
          }
        }
      }
    }
  });
}

}  // namespace

OL_OP(matmul, "(a: f32[m, k], b: f32[k, n]) -> (c: f32[m, n])", by_rows);
OL_VARIANT(matmul, tiled, tiled);

// A knob's first value is its default. These belong to one variant: OL_KNOB would give them to
// `default` too, which doesn't read them, and the tuner would time it 36 times over.
OL_VARIANT_KNOB(matmul, tiled, block_m, 64, 24, 128, 256);
OL_VARIANT_KNOB(matmul, tiled, block_n, 128, 48, 256);
OL_VARIANT_KNOB(matmul, tiled, block_k, 128, 32, 512);
