// An 8-bit convolution in which each channel has one filter of its own. A lane is a channel.
#pragma once

#include "product.h"

namespace builtin::integer {

// Each weight less its zero point, in a lane of its own: by chunk of channels, then by tap.
inline void widen_weight(ol::In<int8_t> weight, ol::In<int8_t> zero_point, int64_t bits) {
  const int64_t taps = weight.rows(), channels = weight.dim(-1);
  const Each<int8_t> zero = one_or_each("weight_zero_point", zero_point, channels, " outputs");
  const int64_t chunks = ceil_div(channels, kChunk);
  int32_t* to =
      reinterpret_cast<int32_t*>(start_preparing(weight, bits, chunks * taps * kChunk * 4));
  for (int64_t first = 0; first < channels; first += kChunk) {
    for (int64_t tap = 0; tap < taps; ++tap) {
      for (int64_t c = first; c < first + kChunk; ++c) {
        *to++ = c < channels ? weight[tap * channels + c] - zero[c] : 0;
      }
    }
  }
}

// The upper half of each lane of x is 0, so on x86 the cheaper product of halves is the whole one.
OL_VEC_INLINE Words add_product(Words x, Words weight, Words sums) {
#ifdef __SSE2__
  return widening_dot(ol::bit_cast<int16_t>(x), ol::bit_cast<int16_t>(weight), sums);
#else
  return fma(x, weight, sums);
#endif
}

// A chunk of channels of `rows` pixels, each of which has `taps` pointers in `inputs`.
inline void add_taps(const uint8_t* const* inputs, int64_t rows, int64_t taps, int64_t channel,
                     const int32_t* weight, const int32_t* start, int32_t* to) {
  for (int64_t r = 0; r < rows; ++r, to += kChunk) {
    Words sums[4];
    BUILTIN_UNROLL for (int v = 0; v < 4; ++v) sums[v] = Words::load(start + v * kLanes);
    for (const int32_t* w = weight; w != weight + taps * kChunk; w += kChunk) {
      const uint8_t* const x = *inputs++ + channel;
      BUILTIN_UNROLL for (int v = 0; v < 4; ++v) {
        sums[v] = add_product(load_bytes(x + v * kLanes), Words::load(w + v * kLanes), sums[v]);
      }
    }
    BUILTIN_UNROLL for (int v = 0; v < 4; ++v) sums[v].store(to + v * kLanes);
  }
}

inline void depthwise(const Layer& layer, const Ending& ending) {
  constexpr int64_t kRows = 32;
  const int64_t channels = layer.channels, taps = layer.window.taps();
  const int64_t reach = round_up(channels, kChunk);
  const Prepared prepared(channels);
  const int32_t* const weight = reinterpret_cast<const int32_t*>(prepared.weight);
  const Store store(ending, channels, taps, prepared.column_sums, 0, /*is_centred=*/true);

  // Whole chunks are read, so the last pixels are read from a copy that has room after it.
  const int64_t tail_size = least(reach, layer.x_end() - layer.x);
  const uint8_t* const tail = layer.x_end() - tail_size;
  const ol::Scratch<uint8_t> spare(3 * reach);
  uint8_t *const padding = spare.data(), *const tail_copy = padding + reach;
  __builtin_memset(spare.data(), ending.a_zero_point[0], spare.size());
  if (tail_size) __builtin_memcpy(tail_copy, tail, tail_size);

  const WindowAxis w = layer.window.axes[2];
  const gemm::Split blocks = gemm::Split{layer.pixels(), 1, 1}.within(kRows);
  const int threads = gemm::useful_threads<int32_t>(2.0 * layer.pixels() * reach * (taps + 4));
  gemm::share(blocks.parts, threads, [&](int64_t begin, int64_t end) {
    const ol::Scratch<const uint8_t*> inputs(kRows * taps);
    alignas(64) int32_t sums[kRows * kChunk];
    for (int64_t block = begin; block < end; ++block) {
      const Range rows = blocks[block];
      for_window_lines(layer, rows, [=, table = inputs.data()](WindowLine line) {
        for (int64_t k = 0; k < w.kernel; ++k) {
          const Range inside = pixels_inside(w, line, k, k);
          int64_t pixel = line.pixels.begin, place = line.row * taps + line.tap + k;
          for (; pixel < inside.begin; ++pixel, place += taps) table[place] = padding;
          for (; pixel < inside.end; ++pixel, place += taps) {
            const uint8_t* const input = line.input + (w.origin(pixel) + k * w.dilation) * channels;
            table[place] = input < tail ? input : tail_copy + (input - tail);
          }
          for (; pixel < line.pixels.end; ++pixel, place += taps) table[place] = padding;
        }
      });
      for (int64_t first = 0; first < channels; first += kChunk) {
        add_taps(inputs.data(), rows.size(), taps, first, weight + first * taps, store.start(first),
                 sums);
        store.put(sums, nullptr, rows, first, least(kChunk, channels - first));
      }
    }
  });
}

}  // namespace builtin::integer
