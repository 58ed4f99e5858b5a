// Turns the exact sums of an 8-bit product into its result, while they are in the L1 cache: the
// zero points, scales, bias, residual and activation, and the rounding to bytes.
#pragma once

#include "../activation.h"
#include "tile.h"

namespace builtin::integer {

// The most rows of sums that are made at once, each of kChunk columns.
inline constexpr int64_t kMostRows = 96;

// One value, or one for each row or column.
template <class T>
struct Each {
  const T* data;
  int64_t step;

  T operator[](int64_t i) const { return data[i * step]; }
};

// An absent tensor gives 0.
template <class T>
[[gnu::noinline]] Each<T> one_or_each(const char* name, ol::In<T> tensor, int64_t count,
                                      const char* what) {
  static constexpr T kAbsent = 0;
  OL_CHECK(!tensor || tensor.size() == 1 || tensor.size() == count, name, " has shape ", tensor,
           ", expected one value, or one for each of the ", count, what);
  return {tensor ? tensor.data() : &kAbsent, tensor.size() > 1};
}

// A residual or a result: floats, or bytes that stand for (byte - zero_point) * scale.
struct Scaled {
  const void* data;
  bool is_bytes;
  float scale;
  int zero_point;
};

// All that a product does after its sums, as the op's arguments give it.
struct Ending {
  Each<float> a_scale;
  Each<uint8_t> a_zero_point;
  Each<float> b_scale;
  Each<int8_t> b_zero_point;
  const float* bias;
  Scaled residual, y;
  Activation<float> activation;
};

// With row and column sums, sum (a - za)(b - zb) = sum a b - za sum (b - zb) - zb sum a. The parts
// may wrap, since the whole fits.
class Store {
 public:
  // `column_sums` are b's. The kernels multiply a - `shift` by b, or by b - zb if `is_centred`.
  [[gnu::noinline]] Store(const Ending& ending, int64_t columns, int64_t terms,
                          const int32_t* column_sums, int shift, bool is_centred = false)
      : ending_(ending),
        columns_(columns),
        padded_(columns + kChunk),
        shift_(shift),
        words_(3 * padded_),
        floats_(2 * padded_) {
    const Scaled &residual = ending.residual, &y = ending.y;
    // A clamp and a positive factor may change places, so the factor joins the other scales.
    const float inverse = 1 / y.scale;
    is_direct_ = ending.activation.only_clamps() &&
                 (!y.is_bytes || (inverse > 0x1p-64f && inverse < 0x1p64f));
    const float unit = is_direct_ && y.is_bytes ? inverse : 1;
    rounder_ = Rounder<uint8_t>(y.zero_point)
                   .within(ending.activation.low() * unit, ending.activation.high() * unit);
    residual_scale_ = residual.scale * unit;
    const int zero = ending.a_zero_point.step ? 0 : ending.a_zero_point[0] - shift;
    __builtin_memset(words_.data(), 0, words_.size() * 4);
    __builtin_memset(floats_.data(), 0, floats_.size() * 4);
    int32_t *const start = words_.data(), *const sums = start + padded_,
                   *const zeros = sums + padded_;
    float *const factors = floats_.data(), *const bias = factors + padded_;
    const Each<int8_t> b_zero_point = ending.b_zero_point;
    const Each<float> b_scale = ending.b_scale;
    const float shared_scale = ending.a_scale.step ? unit : ending.a_scale[0] * unit;
    int any_zero = 0;
    for (int64_t j = 0; j < columns; ++j) any_zero |= zeros[j] = b_zero_point[j];
    for (int64_t j = 0; j < columns; ++j) sums[j] = column_sums[j] - int32_t(terms) * zeros[j];
    for (int64_t j = 0; j < columns; ++j) start[j] = -zero * sums[j];
    for (int64_t j = 0; j < columns; ++j) factors[j] = b_scale[j] * shared_scale;
    for (int64_t j = 0; j < columns && ending.bias; ++j) bias[j] = ending.bias[j] * unit;
    needs_row_sums_ = any_zero && !is_centred;
  }

  bool needs_row_sums() const { return needs_row_sums_; }

  // What the sums of the columns from this one on are to start from.
  const int32_t* start(int64_t column) const { return words_.data() + column; }

  // Finishes `count` <= kChunk columns of these rows, and spoils `sums`.
  [[gnu::noinline]] void put(int32_t* sums, const int32_t* row_sums, Range rows, int64_t column,
                             int64_t count) const {
    if (needs_row_sums_ || ending_.a_zero_point.step) correct(sums, row_sums, rows, column);
    const Scaled &residual = ending_.residual, &y = ending_.y;
    if (count == kChunk) {
      return finish(sums, rows, column, block_at(residual, rows.begin, column),
                    block_at(y, rows.begin, column));
    }
    // Fewer columns go through buffers that have a whole chunk of them.
    constexpr int64_t kRows = 16;
    alignas(64) char spare[2][kRows * kChunk * 4];
    if (residual.data) __builtin_memset(spare[0], 0, sizeof spare[0]);
    for (int64_t row = rows.begin; row < rows.end; row += kRows, sums += kRows * kChunk) {
      const Range some{row, least(row + kRows, rows.end)};
      const Block addend = block_at(residual, row, column), result = block_at(y, row, column);
      const Block from{spare[0], kChunk * addend.itemsize, addend.itemsize};
      const Block to{spare[1], kChunk * result.itemsize, result.itemsize};
      if (residual.data) copy(addend, from, some.size(), count);
      finish(sums, some, column, from, to);
      copy(to, result, some.size(), count);
    }
  }

 private:
  // Rows of a residual or a result. The stride is in bytes.
  struct Block {
    char* data;
    int64_t stride, itemsize;
  };

  Block block_at(const Scaled& tensor, int64_t row, int64_t column) const {
    const int64_t itemsize = tensor.is_bytes ? 1 : 4;
    char* const data = static_cast<char*>(const_cast<void*>(tensor.data));
    return {data ? data + (row * columns_ + column) * itemsize : data, columns_ * itemsize,
            itemsize};
  }

  // Rows of 8 bytes or more go in pieces of 8, of which the last steps back to fit.
  static void copy(Block from, Block to, int64_t rows, int64_t count) {
    const int64_t bytes = count * to.itemsize;
    for (; rows > 0; --rows, from.data += from.stride, to.data += to.stride) {
      if (bytes < 8) __builtin_memcpy(to.data, from.data, bytes);
      for (int64_t i = 0; bytes >= 8 && i < bytes; i += 8) {
        __builtin_memcpy(to.data + least(i, bytes - 8), from.data + least(i, bytes - 8), 8);
      }
    }
  }

  // The zero points' share, as far as it differs from row to row.
  void correct(int32_t* sums, const int32_t* row_sums, Range rows, int64_t column) const {
    const int32_t *const column_sums = start(column) + padded_, *const zeros =
                                                                    column_sums + padded_;
    const auto subtract = [&](const int32_t* by_column, auto by_row) {
      for (int64_t r = 0; r < rows.size(); ++r) {
        const Words factor = by_row(r);
        BUILTIN_UNROLL for (int j = 0; j < kChunk; j += kLanes) {
          int32_t* const at = sums + r * kChunk + j;
          (Words::load(at) - factor * Words::load(by_column + j)).store(at);
        }
      }
    };
    const Each<uint8_t> zero = ending_.a_zero_point;
    if (zero.step) subtract(column_sums, [&](int64_t r) { return zero[rows.begin + r] - shift_; });
    if (needs_row_sums_) subtract(zeros, [&](int64_t r) { return row_sums[r]; });
  }

  [[gnu::noinline]] void finish(int32_t* sums, Range rows, int64_t column, Block residual,
                                Block y) const {
    const bool is_bytes = ending_.y.is_bytes;
    if (is_direct_ && is_bytes) return scale_any<uint8_t>(sums, rows, column, residual, y);
    const Block real = is_bytes ? Block{reinterpret_cast<char*>(sums), 4 * kChunk, 4} : y;
    scale_any<float>(sums, rows, column, residual, real);
    if (is_direct_) return;
    float* const values = reinterpret_cast<float*>(real.data);
    ending_.activation.apply(values, kChunk, rows.size(), real.stride / 4);
    for (int64_t r = 0; r < rows.size() && is_bytes; ++r) {
      quantize_run(values + r * kChunk, kChunk, ending_.y.scale, ending_.y.zero_point,
                   reinterpret_cast<uint8_t*>(y.data + r * y.stride));
    }
  }

  template <class Y>
  void scale_any(const int32_t* sums, Range rows, int64_t column, Block residual, Block y) const {
    if (!ending_.residual.data) return scale<void, Y>(sums, rows, column, residual, y);
    if (ending_.residual.is_bytes) return scale<uint8_t, Y>(sums, rows, column, residual, y);
    scale<float, Y>(sums, rows, column, residual, y);
  }

  // R is the residual's type, or void.
  template <class R, class Y>
  [[gnu::noinline]] void scale(const int32_t* sums, Range rows, int64_t column, Block residual,
                               Block y) const {
    constexpr bool kHasResidual = !__is_same(R, void), kIsRounded = sizeof(Y) == 1;
    const Each<float> a_scale = ending_.a_scale;
    const Rounder<uint8_t> rounder = rounder_;
    const float residual_scale = residual_scale_, zero = ending_.residual.zero_point;
    const float low = is_direct_ ? ending_.activation.low() : -__builtin_inff();
    const float high = is_direct_ ? ending_.activation.high() : __builtin_inff();
    Floats factors[4], bias[4];
    BUILTIN_UNROLL for (int v = 0; v < 4; ++v) {
      factors[v] = Floats::load(floats_.data() + column + v * kLanes);
      bias[v] = Floats::load(floats_.data() + padded_ + column + v * kLanes);
      // Beside the rounding to bytes, the error that this shortcut brings is nothing.
      if (kHasResidual && kIsRounded) bias[v] -= zero * residual_scale;
    }
    const int64_t y_block = rows.size() * y.stride, residual_block = rows.size() * residual.stride;
    for (int64_t row = rows.begin; row < rows.end; ++row, sums += kChunk, y.data += y.stride) {
      const Floats row_scale = a_scale[row];
      const auto value = [&](int j) __attribute__((always_inline)) {
        Floats x = ol::convert<float>(Words::load(sums + j));
        if (a_scale.step) x *= row_scale;
        x = fma(x, factors[j / kLanes], bias[j / kLanes]);
        if constexpr (kHasResidual) {
          const R* const from = reinterpret_cast<const R*>(residual.data) + j;
          Floats addend;
          if constexpr (sizeof(R) == 1) addend = ol::convert<float>(load_bytes(from));
          if constexpr (sizeof(R) == 4) addend = Floats::load(from);
          x = fma(kIsRounded ? addend : addend - zero, residual_scale, x);
        }
        return x;
      };
      Y* const to = reinterpret_cast<Y*>(y.data);
      prefetch_chunk<Y>(y.data, y_block);
      if constexpr (kIsRounded) {
        rounder.store_chunk(to, value);
      } else {
        BUILTIN_UNROLL for (int j = 0; j < kChunk; j += kLanes) {
          clamp_by_numbers<float>(value(j), low, high).store(to + j);
        }
      }
      if constexpr (kHasResidual) {
        prefetch_chunk<R>(residual.data, residual_block);
        residual.data += residual.stride;
      }
    }
  }

  // Asks for the chunk in the next block of rows, which may lie beyond its tensor.
  template <class T>
  static OL_VEC_INLINE void prefetch_chunk(const char* chunk, int64_t block_bytes) {
    BUILTIN_UNROLL for (unsigned i = 0; i < kChunk * sizeof(T); i += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(chunk) + block_bytes + i), 0, 2);
    }
  }

  const Ending& ending_;
  int64_t columns_, padded_;
  int shift_;
  ol::Scratch<int32_t> words_;  // for each column: its start, the sum of b - zb, and zb
  ol::Scratch<float> floats_;   // its factor and its bias
  bool is_direct_, needs_row_sums_;
  Rounder<uint8_t> rounder_;
  float residual_scale_;
};

}  // namespace builtin::integer
