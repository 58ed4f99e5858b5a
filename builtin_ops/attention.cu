// Attention on CUDA, for float32. The scores never reach memory: keys go by in tiles, and each
// query keeps a running maximum, sum and result.
//
// A warp takes kQueries queries. Its lanes stand for a tile's keys while it works out the scores,
// and for columns of the values while it adds those up.
#include "detail/cuda/arithmetic.h"
#include "detail/cuda/grid.h"
#include "detail/nan_rows.h"

namespace builtin::cuda {

inline constexpr int kQueries = 4, kMostWarps = 8;
inline constexpr int kStrips = 4;  // of kWarp columns; wider values take several blocks
using PerQuery = Pack<float, kQueries>;

// Each of q, k, v, mask, scored and y is a matrix for each head, with its own stride between rows.
struct Heads {
  const float *q, *k, *v;
  const float* added;  // the mask is one of these two, or neither
  const bool* allowed;
  const bool* scored;
  float* y;
  Walk<6> walk;  // where each head's matrices start, in the order above
  int64_t count, queries, keys, depth, width;
  int64_t q_stride, k_stride, v_stride, y_stride;
  int64_t mask_query_stride, mask_key_stride, scored_query_stride, scored_key_stride;
  bool causal;
  float scale;
  NanRows nan_rows;

  __host__ __device__ int64_t bands() const { return ceil_div(width, kStrips * kWarp); }

  // -inf for a key that the query may not see.
  __device__ float score(float product, const Walk<6>::Offsets& start, int64_t query,
                         int64_t key) const {
    if (query >= queries || key >= keys || (causal && key > query)) return kLowest<float>;
    const int64_t at = start.of[3] + query * mask_query_stride + key * mask_key_stride;
    if (allowed && !allowed[at]) return kLowest<float>;
    if (scored && !scored[start.of[4] + query * scored_query_stride + key * scored_key_stride]) {
      product = 0;
    }
    return product * scale + (added ? added[at] : 0);
  }

  // An element of y, from its weighted sum and the sum of the weights. `column` is its part of v.
  __device__ float normalised(float weighted, float sum, const float* column) const {
    if (sum > 0 || nan_rows == NanRows::kKeep) return weighted / sum;
    if (nan_rows == NanRows::kZeroIfMasked) return sum == 0 ? 0 : sum;
    float result = 0;
    for (int64_t key = 0; key < keys; ++key) result += 0 * column[key * v_stride];
    return result;
  }
};

template <class How>
__device__ float folded_warp(float value) {
#pragma unroll
  for (int distance = kWarp / 2; distance; distance /= 2) {
    value = How()(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

using Tile = float[kWarp][kWarp + 1];  // the padding puts a column's elements in different banks

// The block copies the corner of a matrix that has so many rows and columns left; zeros lie beyond.
__device__ void fill(Tile& tile, const float* from, int64_t stride, int64_t rows, int64_t columns) {
  __syncthreads();
  for (int row = threadIdx.y; row < kWarp; row += blockDim.y) {
    tile[row][threadIdx.x] =
        row < rows && threadIdx.x < columns ? from[row * stride + threadIdx.x] : 0;
  }
  __syncthreads();
}

__global__ void __launch_bounds__(kWarp* kMostWarps) attention_kernel(Heads heads) {
  __shared__ Tile tile;
  __shared__ PerQuery of_warps[kMostWarps][kWarp];
  PerQuery* const ours = of_warps[threadIdx.y];  // parts of the queries, and then their weights
  const int lane = threadIdx.x, together = blockDim.y * kQueries;
  const int64_t groups = ceil_div(heads.queries, together), bands = heads.bands();

  for (int64_t task = blockIdx.x; task < heads.count * groups * bands; task += gridDim.x) {
    const auto start = heads.walk(task / bands / groups);
    const int64_t query = task / bands % groups * together + threadIdx.y * kQueries;
    const int64_t column = task % bands * kStrips * kWarp;
    float top[kQueries];
    Total<float> sum[kQueries], result[kStrips][kQueries];
#pragma unroll
    for (int i = 0; i < kQueries; ++i) top[i] = kLowest<float>;

    for (int64_t key = 0; key < heads.keys; key += kWarp) {
      PerQuery scores = {};
      for (int64_t d = 0; d < heads.depth; d += kWarp) {
        fill(tile, heads.k + start.of[1] + key * heads.k_stride + d, heads.k_stride,
             heads.keys - key, heads.depth - d);
#pragma unroll
        for (int i = 0; i < kQueries; ++i) {
          const bool exists = query + i < heads.queries && d + lane < heads.depth;
          ours[lane][i] =
              exists ? heads.q[start.of[0] + (query + i) * heads.q_stride + d + lane] : 0;
        }
        __syncwarp();
#pragma unroll 8
        for (int j = 0; j < kWarp; ++j) {
          const PerQuery parts = ours[j];
#pragma unroll
          for (int i = 0; i < kQueries; ++i) scores[i] += parts[i] * tile[lane][j];
        }
      }

#pragma unroll
      for (int i = 0; i < kQueries; ++i) {
        const float score = heads.score(scores[i], start, query + i, key + lane);
        const float before = top[i];
        top[i] = Max()(before, folded_warp<Max>(score));
        const float base = top[i] == kLowest<float> ? 0 : top[i], fade = expf(before - base);
        scores[i] = expf(score - base);
        sum[i] *= fade, sum[i] += scores[i];
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) result[strip][i] *= fade;
      }
      __syncwarp();
      ours[lane] = scores;

#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        const int64_t first = column + strip * kWarp;
        if (first >= heads.width) break;
        fill(tile, heads.v + start.of[2] + key * heads.v_stride + first, heads.v_stride,
             heads.keys - key, heads.width - first);
        PerQuery of_tile = {};
#pragma unroll 8
        for (int j = 0; j < kWarp; ++j) {
          const PerQuery weights = ours[j];
#pragma unroll
          for (int i = 0; i < kQueries; ++i) of_tile[i] += weights[i] * tile[j][lane];
        }
#pragma unroll
        for (int i = 0; i < kQueries; ++i) result[strip][i] += of_tile[i];
      }
    }

#pragma unroll
    for (int i = 0; i < kQueries; ++i) {
      const float total = folded_warp<Sum>(sum[i].value());
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        const int64_t at = column + strip * kWarp + lane;
        if (query + i >= heads.queries || at >= heads.width) continue;
        heads.y[start.of[5] + (query + i) * heads.y_stride + at] =
            heads.keys
                ? heads.normalised(result[strip][i].value(), total, heads.v + start.of[2] + at)
                : 0;
      }
    }
  }
}

// The step of a broadcast tensor along an axis that counts from the end.
int64_t step_along(ol::Shape x, int axis) {
  return -axis <= x.rank() && x.dim(axis) != 1 ? dense_strides(x)[axis] : 0;
}

void set_mask(Heads& heads, const float* mask) { heads.added = mask; }
void set_mask(Heads& heads, const bool* mask) { heads.allowed = mask; }

// `heads` has all but what these arguments give.
template <class M>
void attend(Heads heads, ol::In<M> mask, bool causal, ol::Optional<double> scale,
            ol::In<bool> scored, ol::Str nan_rows) {
  set_mask(heads, mask.data());
  heads.mask_query_stride = step_along(mask, -2), heads.mask_key_stride = step_along(mask, -1);
  heads.scored = scored.data(), heads.nan_rows = nan_rows_named(nan_rows);
  heads.scored_query_stride = step_along(scored, -2);
  heads.scored_key_stride = step_along(scored, -1);
  heads.count = heads.walk.size();
  heads.causal = causal;
  heads.scale = float(scale.value_or(1 / __builtin_sqrt(heads.depth ? heads.depth : 1)));
  const int64_t warps = ol::knob("block") / kWarp;
  const int64_t tasks = heads.count * ceil_div(heads.queries, warps * kQueries) * heads.bands();
  ol::launch(attention_kernel, blocks_for(tasks), dim3(kWarp, warps), 0, heads);
}

template <class M>
void attention(ol::In<float> q, ol::In<float> k, ol::In<float> v, ol::In<M> mask, bool causal,
               ol::Optional<double> scale, ol::In<bool> scored, ol::Str nan_rows, bool,
               ol::Out<float> y) {
  Heads heads{};
  heads.q = q.data(), heads.k = k.data(), heads.v = v.data(), heads.y = y.data();
  heads.queries = y.dim(-2), heads.keys = v.dim(-2), heads.depth = q.dim(-1);
  heads.q_stride = step_along(q, -2), heads.k_stride = step_along(k, -2);
  heads.width = heads.v_stride = heads.y_stride = v.dim(-1);
  for (int axis = -y.rank(); axis < -2; ++axis) {
    heads.walk.add(y.dim(axis),
                   {step_along(q, axis), step_along(k, axis), step_along(v, axis),
                    step_along(mask, axis), step_along(scored, axis), step_along(y, axis)});
  }
  attend(heads, mask, causal, scale, scored, nan_rows);
}
OL_CUDA(attention, attention<float>, attention<bool>);
OL_KNOB(attention, block, 128, 64, 256);

template <class M>
void self_attention(ol::In<float> qkv, ol::In<M> mask, int64_t count, bool causal,
                    ol::Optional<double> scale, ol::In<bool> scored, ol::Str nan_rows, bool,
                    ol::Out<float> y) {
  const int64_t width = y.dim(-1), d = width / count;
  Heads heads{};
  heads.q = qkv.data(), heads.k = heads.q + width, heads.v = heads.k + width, heads.y = y.data();
  heads.queries = y.dim(-2), heads.keys = qkv.dim(-2);
  heads.depth = heads.width = d;
  heads.q_stride = step_along(qkv, -2);
  heads.k_stride = heads.v_stride = 3 * width, heads.y_stride = width;
  for (int axis = -y.rank(); axis < -2; ++axis) {
    const int64_t step = step_along(qkv, axis);
    heads.walk.add(y.dim(axis), {step, step, step, step_along(mask, axis - 1),
                                 step_along(scored, axis - 1), step_along(y, axis)});
  }
  heads.walk.add(count, {d, d, d, step_along(mask, -3), step_along(scored, -3), d});
  attend(heads, mask, causal, scale, scored, nan_rows);
}
OL_CUDA(self_attention, self_attention<float>, self_attention<bool>);
OL_KNOB(self_attention, block, 128, 64, 256);

}  // namespace builtin::cuda
