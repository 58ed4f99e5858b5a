// 3x3 convolutions with fewer multiplications, by Winograd's F(Side x Side, 3x3).
//
// The output is cut into patches of Side x Side pixels. Their inputs, (Side + 2)^2 pixels, and the
// filter are transformed so that each of those places is a product of its own: patches by input
// channels by output channels. A last transform makes the patches of the products.
#pragma once

#include "direct.h"

namespace builtin::convolution::winograd {

using V = ol::Vec<float>;

// Along one axis: Toom-Cook's evaluation of the filter at some points, and the transposes of that
// evaluation (`output`) and of the interpolation (`input`).
template <int Side>
struct Transforms;

// At 0, 1, -1 and infinity.
template <>
struct Transforms<2> {
  static OL_VEC_INLINE void filter(const V (&g)[3], V (&u)[4]) {
    u[0] = g[0], u[3] = g[2];
    u[1] = (g[0] + g[2] + g[1]) * 0.5f, u[2] = (g[0] + g[2] - g[1]) * 0.5f;
  }
  static OL_VEC_INLINE void input(const V (&d)[4], V (&t)[4]) {
    t[0] = d[0] - d[2], t[1] = d[1] + d[2], t[2] = d[2] - d[1], t[3] = d[3] - d[1];
  }
  static OL_VEC_INLINE void output(const V (&m)[4], V (&y)[2]) {
    y[0] = m[0] + m[1] + m[2], y[1] = m[1] - m[2] + m[3];
  }
};

// At 0, a, -a, b, -b and infinity. With a * b near 1 they lose less to rounding than 1 and 2 do,
// and these have exact powers.
template <>
struct Transforms<4> {
  static constexpr float a = 0.625f, b = 1.5f, aa = a * a, bb = b * b;

  static OL_VEC_INLINE void filter(const V (&g)[3], V (&u)[6]) {
    constexpr float kAtA = 1 / (2 * aa * (aa - bb)), kAtB = 1 / (2 * bb * (bb - aa));
    const V even_a = fma(g[2], aa, g[0]), even_b = fma(g[2], bb, g[0]);
    u[0] = g[0] * (1 / (aa * bb)), u[5] = g[2];
    u[1] = fma(g[1], a, even_a) * kAtA, u[2] = fma(g[1], -a, even_a) * kAtA;
    u[3] = fma(g[1], b, even_b) * kAtB, u[4] = fma(g[1], -b, even_b) * kAtB;
  }
  static OL_VEC_INLINE void input(const V (&d)[6], V (&t)[6]) {
    const V even_a = fma(d[2], -bb, d[4]), odd_a = fma(d[1], -bb, d[3]);
    const V even_b = fma(d[2], -aa, d[4]), odd_b = fma(d[1], -aa, d[3]);
    t[0] = fma(fma(d[0], -bb, d[2]), -aa, even_a), t[5] = fma(odd_a, -aa, fma(d[3], -bb, d[5]));
    t[1] = fma(odd_a, a, even_a), t[2] = fma(odd_a, -a, even_a);
    t[3] = fma(odd_b, b, even_b), t[4] = fma(odd_b, -b, even_b);
  }
  static OL_VEC_INLINE void output(const V (&m)[6], V (&y)[4]) {
    const V even_a = m[1] + m[2], odd_a = (m[1] - m[2]) * a;
    const V even_b = m[3] + m[4], odd_b = (m[3] - m[4]) * b;
    y[0] = m[0] + even_a + even_b, y[1] = odd_a + odd_b;
    y[2] = fma(even_a, aa, even_b * bb), y[3] = fma(odd_a, aa, fma(odd_b, bb, m[5]));
  }
};

// Transforms the columns of the square that load(row, column) gives, and then its rows. Each row of
// the result goes to take(row, vectors).
template <int From, int To, void (*Transform)(const V (&)[From], V (&)[To]), class Load, class Take>
OL_VEC_INLINE void transform_square(Load load, Take take) {
  V half[To][From];
  BUILTIN_UNROLL for (int j = 0; j < From; ++j) {
    V column[From], transformed[To];
    BUILTIN_UNROLL for (int i = 0; i < From; ++i) column[i] = load(i, j);
    Transform(column, transformed);
    BUILTIN_UNROLL for (int i = 0; i < To; ++i) half[i][j] = transformed[i];
  }
  _Pragma("GCC unroll 1") for (int i = 0; i < To; ++i) {
    V row[To];
    Transform(half[i], row);
    take(i, row);
  }
}

// In an OL_PREPARE function: a packed matrix of input by output channels for each place.
template <int Side>
void transform_weight(ol::In<float> weight) {
  constexpr int kSpan = Side + 2;
  const int64_t inputs = weight.dim(2), outputs = weight.dim(3);
  const int64_t size = gemm::packed_size<float>(inputs, outputs);
  const gemm::Panels<float> first{ol::allocate_prepared<float>(kSpan * kSpan * size), inputs,
                                  outputs, gemm::fitting_tile<float>(outputs).width()};
  // The places lie a power of two apart, and so compete for one set of the cache. Hence some rows
  // of a panel are staged, and then written out place by place.
  constexpr int64_t kRows = 32;
  const int64_t step = gemm::odd_lines(kRows * first.width);
  const int threads = gemm::useful_threads<float>(8.0 * kSpan * kSpan * size);
  gemm::share(ceil_div(inputs, kRows), threads, [&](int64_t begin, int64_t end) {
    const ol::Scratch<float> staged(kSpan * kSpan * step);
    for (int64_t top = begin * kRows; top < end * kRows; top += kRows) {
      const int64_t rows = least(kRows, inputs - top);
      for (int64_t left = 0; left < outputs; left += first.width) {
        const int64_t width = first.width_at(left);
        for (int64_t r = 0; r < rows; ++r) {
          for (int64_t c = 0; c < width; c += V::size) {
            const float* const from = weight.data() + (top + r) * outputs + left + c;
            transform_square<3, kSpan, Transforms<Side>::filter>(
                [&](int i, int j) {
                  const float* const tap = from + (i * 3 + j) * inputs * outputs;
                  prefetch_lines<1>(tap, first.width * sizeof(float));
                  return V::load(tap, outputs - left - c);
                },
                [&](int i, const V(&row)[kSpan]) {
                  float* const to = staged.data() + i * kSpan * step + r * width + c;
                  BUILTIN_UNROLL for (int j = 0; j < kSpan; ++j) row[j].store(to + j * step);
                });
          }
        }
        for (int place = 0; place < kSpan * kSpan; ++place) {
          __builtin_memcpy(first.data + place * size + left * inputs + top * width,
                           staged.data() + place * step, rows * width * sizeof(float));
        }
      }
    }
  });
}

// Patches are counted by image, row and column.
struct Patch {
  int64_t image, top, left;

  Patch(const Pass& pass, int side, int64_t index) {
    const int64_t across = ceil_div(pass.axes[2].out, side), row = index / across;
    const int64_t down = ceil_div(pass.axes[1].out, side);
    image = row / down, top = row % down * side, left = index % across * side;
  }

  // A pixel of its input, or of padding.
  const float* input(const Pass& pass, const Operands<float>& operands, int i, int j) const {
    const auto& [d, h, w] = pass.axes;
    const int64_t y = top + i - h.pad_begin, x = left + j - w.pad_begin;
    if (uint64_t(y) >= uint64_t(h.in) || uint64_t(x) >= uint64_t(w.in)) return operands.zeros;
    return operands.x + ((image * h.in + y) * w.in + x) * pass.x_channels;
  }
};

// The outputs of a patch that would drown in the rounding of a far larger input beside their
// window, as a bit for each, by rows. `blank` has those whose windows hold only zeros.
struct Drowned {
  uint32_t all = 0, blank = 0;
};

// Beside inputs 128 times as large as its own, an output has four digits left. Sizes are compared
// as sums of squares.
inline constexpr float kLeastShare = 1.0f / (128 * 128);

template <int Span>
[[gnu::noinline]] Drowned windows_below(float least, const float* const (&pixels)[Span][Span],
                                        int64_t channels) {
  constexpr int kSide = Span - 2;
  Drowned drowned;
  for (int bit = 0; bit < kSide * kSide; ++bit) {
    V squares[3];
    for_overlapping_lanes<float>(channels, [&](int64_t c) {
      BUILTIN_UNROLL for (int tap = 0; tap < 9; ++tap) {
        const V x = V::load(pixels[bit / kSide + tap / 3][bit % kSide + tap % 3] + c);
        squares[tap % 3] = fma(x, x, squares[tap % 3]);
      }
    });
    const float own = reduce_sum(squares[0] + squares[1] + squares[2]);
    drowned.all |= uint32_t{own < least} << bit, drowned.blank |= uint32_t{own == 0} << bit;
  }
  return drowned;
}

// Every window holds a pixel of the core, which runs from (2, 2) to (Span / 2, Span / 2). So the
// windows need a look only where one of those is small.
template <int Span>
OL_VEC_INLINE Drowned find_drowned(const float* const (&pixels)[Span][Span], int64_t channels) {
  constexpr int kCore = Span / 2 - 1;
  V core[kCore * kCore], rest[8];
  for_overlapping_lanes<float>(channels, [&](int64_t c) {
    BUILTIN_UNROLL for (int i = 0; i < Span; ++i) {
      BUILTIN_UNROLL for (int j = 0; j < Span; ++j) {
        const bool is_core = i >= 2 && i < 2 + kCore && j >= 2 && j < 2 + kCore;
        V& squares = is_core ? core[(i - 2) * kCore + j - 2] : rest[(i * Span + j) % 8];
        const V x = V::load(pixels[i][j] + c);
        squares = fma(x, x, squares);
      }
    }
  });
  V total =
      ((rest[0] + rest[1]) + (rest[2] + rest[3])) + ((rest[4] + rest[5]) + (rest[6] + rest[7]));
  BUILTIN_UNROLL for (const V& squares : core) total += squares;
  const float least = reduce_sum(total) * kLeastShare;
  bool is_even = true;
  BUILTIN_UNROLL for (const V& squares : core) is_even &= any(squares >= least);
  return is_even ? Drowned() : windows_below(least, pixels, channels);
}

// Writes a patch's row in the matrix of each place. Those lie `step` apart.
template <int Side>
[[gnu::noinline]] Drowned transform_input(const Pass& pass, const Operands<float>& operands,
                                          const Patch& patch, float* rows, int64_t step) {
  constexpr int kSpan = Side + 2;
  const float* pixels[kSpan][kSpan];
  for (int i = 0; i < kSpan; ++i) {
    for (int j = 0; j < kSpan; ++j) pixels[i][j] = patch.input(pass, operands, i, j);
  }
  for_overlapping_lanes<float>(pass.x_channels, [&](int64_t c) {
    // What the next patch adds to each line is one run of memory, of which this takes its part.
    BUILTIN_UNROLL for (int i = 0; i < kSpan; ++i) {
      prefetch_lines<(Side * sizeof(V) + 63) / 64>(pixels[i][kSpan - 1],
                                                   (pass.x_channels + c * Side) * sizeof(float));
    }
    transform_square<kSpan, kSpan, Transforms<Side>::input>(
        [&](int i, int j) { return V::load(pixels[i][j] + c); },
        [&](int i, const V(&row)[kSpan]) {
          float* const to = rows + i * kSpan * step + c;
          BUILTIN_UNROLL for (int j = 0; j < kSpan; ++j) row[j].store(to + j * step);
        });
  });
  return find_drowned(pixels, pass.x_channels);
}

// Output (i, j) of a patch by the definition, for a vector of channels from `column` on.
[[gnu::noinline, gnu::cold]] inline V sum_directly(const Pass& pass,
                                                   const Operands<float>& operands,
                                                   const Patch& patch, int i, int j,
                                                   int64_t column) {
  const int64_t inputs = pass.x_channels, outputs = operands.y_channels;
  const float* x[9];
  for (int tap = 0; tap < 9; ++tap) x[tap] = patch.input(pass, operands, i + tap / 3, j + tap % 3);
  V sums[9], total;
  for (int64_t c = 0; c < inputs; ++c) {
    BUILTIN_UNROLL for (int tap = 0; tap < 9; ++tap) {
      const V weights = V::load(operands.weight + (tap * inputs + c) * outputs + column);
      sums[tap] = fma(x[tap][c], weights, sums[tap]);
    }
  }
  BUILTIN_UNROLL for (int tap = 0; tap < 9; ++tap) total += sums[tap];
  return total;
}

// Stores these columns of a patch, from its row in the product of each place.
//
// The transforms spread a NaN or an infinity over the patch, and may overflow where the definition
// doesn't. But they never lose one, so it is enough to redo what is not finite, and what is
// drowned.
template <int Side>
[[gnu::noinline]] void transform_output(const Pass& pass, const Operands<float>& operands,
                                        const Patch& patch, const float* rows, int64_t step,
                                        Range columns, Drowned drowned) {
  constexpr int kSpan = Side + 2;
  const int64_t height = least(Side, pass.axes[1].out - patch.top);
  const int64_t width = least(Side, pass.axes[2].out - patch.left);
  const int64_t line = pass.y_steps[1], pixel = pass.y_steps[2];
  const gemm::Store<float> store =
      operands.store.at(0, patch.image * pass.y_image + patch.top * line + patch.left * pixel);
  int64_t offsets[Side];
  for (int j = 0; j < Side; ++j) offsets[j] = least(j, width - 1) * pixel;
  for_overlapping_lanes<float>(columns.size(), [&](int64_t c) {
    transform_square<kSpan, Side, Transforms<Side>::output>(
        [&](int i, int j) { return V::load(rows + (i * kSpan + j) * step + c); },
        [&](int i, V(&row)[Side]) {
          if (i >= height) return;
          V total = row[0];
          BUILTIN_UNROLL for (int j = 1; j < Side; ++j) total += row[j];
          const bool is_finite = all(total - total == 0.0f);
          if (__builtin_expect(!is_finite || drowned.all, false)) {
            BUILTIN_UNROLL for (int j = 0; j < Side; ++j) {
              const uint32_t bit = 1u << (i * Side + j);
              if (j >= width || (is_finite && !(drowned.all & bit))) continue;
              row[j] = is_finite && drowned.blank & bit
                           ? V()
                           : sum_directly(pass, operands, patch, i, j, columns.begin + c);
            }
          }
          put_pixels(store.at(0, i * line), row, offsets, columns.begin + c,
                     ol::AllLanes<V::size>());
        });
  });
  for (int i = 0; i < height; ++i) {
    store.finish(i * line + columns.begin, columns.size(), width, pixel);
  }
}

// A 2-D pass with stride 1 and at least a vector of input and of output channels. A task is up to
// the knob `patches` by a part of the output channels.
template <int Side>
void convolve(const Pass& pass, const Operands<float>& operands, const float* transformed) {
  constexpr int kPlaces = (Side + 2) * (Side + 2);
  const int64_t inputs = pass.x_channels, outputs = operands.y_channels;
  const int64_t count =
      pass.images * ceil_div(pass.axes[1].out, Side) * ceil_div(pass.axes[2].out, Side);
  const gemm::Tile<float>& tile = gemm::fitting_tile<float>(outputs);
  const int threads = gemm::useful_threads<float>(double(kPlaces) * count * inputs * outputs);

  // Threads that share patches transform them twice, and those that share columns fetch their
  // weights twice.
  const int64_t wanted = ceil_div(count, ol::knob("patches"));
  const gemm::PanelSplit across(outputs, tile.width(), wanted < threads ? threads : 1);
  const gemm::Split down =
      gemm::Split{count, 2, 1}.into(round_up(wanted, ceil_div(threads, across.parts())));

  // A place's product overwrites the input of the place before it.
  const int64_t stride = gemm::odd_lines(most(inputs, outputs));
  const int64_t step = gemm::odd_lines(down.longest() * stride);
  const int64_t size = gemm::packed_size<float>(inputs, outputs);
  const int64_t band = round_up(ceil_div(gemm::kBlockKib * 64, inputs), tile.width());

  gemm::share(across.parts() * down.parts, threads, [&](int64_t begin, int64_t end) {
    const ol::Scratch<float> buffer((kPlaces + 1) * step);
    const ol::Scratch<Drowned> drowned(down.longest());
    for (int64_t task = begin; task < end; ++task) {
      const Range patches = down[task % down.parts], columns = across[task / down.parts];
      for (int64_t i = 0; i < patches.size(); ++i) {
        drowned[i] = transform_input<Side>(pass, operands, {pass, Side, patches.begin + i},
                                           buffer.data() + step + i * stride, step);
      }
      for (int place = 0; place < kPlaces; ++place) {
        float* const product = buffer.data() + place * step;
        for (int64_t first = columns.begin; first < columns.end; first += band) {
          const int64_t width = least(band, round_up(columns.end - first, V::size));
          const float* const b = transformed + place * size;
          const float* const next = first + band < columns.end ? b + (first + band) * inputs
                                    : place + 1 < kPlaces ? b + size + columns.begin * inputs
                                                          : transformed + columns.begin * inputs;
          gemm::multiply_block<float>(
              tile, {product + step, stride}, patches.size(), {0, inputs}, b + first * inputs,
              inputs, width,
              {product + first - columns.begin, nullptr, nullptr, nullptr, /*is_cached=*/true},
              stride, gemm::look_at_b(tile, patches.size(), inputs, next, inputs));
        }
      }
      for (int64_t i = 0; i < patches.size(); ++i) {
        transform_output<Side>(pass, operands, {pass, Side, patches.begin + i},
                               buffer.data() + i * stride, step, columns, drowned[i]);
      }
    }
  });
}

}  // namespace builtin::convolution::winograd
