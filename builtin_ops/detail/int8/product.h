// An 8-bit convolution as a product of its windows by its packed weight. A matrix product is one
// whose window is a single pixel.
//
// A task takes a block of rows past all of its panels. A byte is multiplied by many weights, so the
// block is copied wherever x doesn't hold it as the kernel's words already.
#pragma once

#include "../window.h"
#include "store.h"

namespace builtin::integer {

struct Layer {
  const uint8_t* x;
  Window window;
  int64_t images, channels, groups, outputs;  // the channels of x and of y, over all groups

  int64_t pixels() const { return images * window.pixels_out(); }
  int64_t terms() const { return window.taps() * (channels / groups); }
  const uint8_t* x_end() const { return x + images * window.pixels_in() * channels; }
};

// Some output pixels of one line, and one line of their windows.
struct WindowLine {
  int64_t row;           // of the first pixel, counted from the first that was asked for
  Range pixels;          // along the line
  int64_t tap;           // the first of the window's line
  const uint8_t* input;  // the line of x, or null for one of padding
};

template <class F>
void for_window_lines(const Layer& layer, Range pixels, F function) {
  const auto [d, h, w] = layer.window.axes;
  for (int64_t first = pixels.begin, count; first < pixels.end; first += count) {
    const int64_t line = first / w.out, begin = first % w.out, sheet = line / h.out;
    count = least(w.out - begin, pixels.end - first);
    for (int64_t i = 0; i < d.kernel; ++i) {
      const int64_t z = d.origin(sheet % d.out) + i * d.dilation;
      for (int64_t j = 0; j < h.kernel; ++j) {
        const int64_t y = h.origin(line % h.out) + j * h.dilation;
        const uint8_t* input = nullptr;
        if (z >= 0 && z < d.in && y >= 0 && y < h.in) {
          input = layer.x + ((sheet / d.out * d.in + z) * h.in + y) * w.in * layer.channels;
        }
        function(WindowLine{
            first - pixels.begin, {begin, begin + count}, (i * h.kernel + j) * w.kernel, input});
      }
    }
  }
}

// Those of some pixels for which the taps `first` to `last` of a line all miss the padding.
inline Range pixels_inside(const WindowAxis& w, const WindowLine& line, int64_t first,
                           int64_t last) {
  Range inside{line.pixels.begin, line.input ? line.pixels.end : line.pixels.begin};
  while (inside.size() && w.origin(inside.begin) + first * w.dilation < 0) ++inside.begin;
  while (inside.size() && w.origin(inside.end - 1) + last * w.dilation >= w.in) --inside.end;
  return inside;
}

// Copies the windows of one group to rows that lie `stride` apart, each with a vector to spare
// after it: runs are written in whole vectors, in ascending order.
[[gnu::noinline]] inline void gather(const Layer& layer, int64_t group, Range pixels,
                                     uint8_t padding, uint8_t* rows, int64_t stride) {
  using V = ol::Vec<uint8_t>;
  const WindowAxis w = layer.window.axes[2];
  const int64_t channels = layer.channels, inputs = channels / layer.groups;
  const uint8_t* const x_end = layer.x_end();
  const auto fill = [=](uint8_t* to, int64_t count) {
    for (int64_t i = 0; i < count; i += V::size) V(padding).store(to + i);
  };
  const auto copy = [=](uint8_t* to, const uint8_t* from, int64_t count) {
    if (x_end - from < count + V::size) return void(__builtin_memcpy(to, from, count));
    for (int64_t i = 0; i < count; i += V::size) V::load(from + i).store(to + i);
  };
  const bool is_one_run = layer.groups == 1 && w.dilation == 1;
  for_window_lines(layer, pixels, [=](WindowLine line) {
    uint8_t* to = rows + line.row * stride + line.tap * inputs;
    const auto tap_by_tap = [&](int64_t begin, int64_t end) {
      for (int64_t pixel = begin; pixel < end; ++pixel, to += stride) {
        for (int64_t k = 0, at = w.origin(pixel); k < w.kernel; ++k, at += w.dilation) {
          if (line.input && at >= 0 && at < w.in) {
            copy(to + k * inputs, line.input + at * channels + group * inputs, inputs);
          } else {
            fill(to + k * inputs, inputs);
          }
        }
      }
    };
    const Range inside = is_one_run ? pixels_inside(w, line, 0, w.kernel - 1)
                                    : Range{line.pixels.end, line.pixels.end};
    tap_by_tap(line.pixels.begin, inside.begin);
    const int64_t run = w.kernel * inputs;
    if (run <= V::size && line.input && x_end - line.input >= w.in * channels + V::size) {
      // As in the first layer of a network.
      for (int64_t pixel = inside.begin; pixel < inside.end; ++pixel, to += stride) {
        V::load(line.input + w.origin(pixel) * channels).store(to);
      }
    } else {
      for (int64_t pixel = inside.begin; pixel < inside.end; ++pixel, to += stride) {
        copy(to, line.input + w.origin(pixel) * channels, run);
      }
    }
    tap_by_tap(inside.end, line.pixels.end);
  });
}

// What OL_PREPARE leaves: the sum of each column of the weight, and then the weight, as the kernel
// wants it.
struct Prepared {
  const int32_t* column_sums;
  const int8_t* weight;

  static int64_t head_bytes(int64_t columns) { return round_up(4 * columns, 64); }

  explicit Prepared(int64_t columns)
      : column_sums(ol::prepared<int32_t>()),
        weight(ol::prepared<int8_t>() + head_bytes(columns)) {}
};

// Allocates it, fills in the sums, and gives the room for the weight. Kernels rely on `bits`.
[[gnu::noinline]] inline int8_t* start_preparing(ol::In<int8_t> weight, int64_t bits,
                                                 int64_t bytes) {
  const int64_t terms = weight.rows(), columns = weight.dim(-1);
  OL_CHECK(terms <= kMostTerms, "the weight has shape ", weight, ", so each sum has ", terms,
           " terms, expected at most ", kMostTerms);
  int8_t* const head = ol::allocate_prepared<int8_t>(Prepared::head_bytes(columns) + bytes);
  int32_t* const __restrict sums = reinterpret_cast<int32_t*>(head);
  for (int64_t j = 0; j < columns; ++j) sums[j] = 0;
  int8_t low = 0, high = 0;
  for (int64_t k = 0; k < terms; ++k) {
    const int8_t* const __restrict row = weight.data() + k * columns;
    for (int64_t j = 0; j < columns; ++j) {
      sums[j] += row[j];
      low = row[j] < low ? row[j] : low, high = row[j] > high ? row[j] : high;
    }
  }
  OL_CHECK(bits == 8 || (low >= -64 && high <= 64), "the weight holds ",
           int(high > 64 ? high : low), ", expected -64 to 64 with weight_bits = 7");
  return head + Prepared::head_bytes(columns);
}

template <class Method>
void pack_weight(ol::In<int8_t> weight, int64_t groups, int64_t bits) {
  const int64_t terms = weight.rows(), outputs = weight.dim(-1) / groups;
  const int64_t panels = ceil_div(outputs, kPanelWidth), bytes = PanelLayout<Method>(terms).bytes;
  int8_t* const packed = start_preparing(weight, bits, groups * panels * bytes);
  ol::parallel_for(groups * panels, (1 << 15) / (bytes + 1) + 1, [&](int64_t begin, int64_t end) {
    const ol::Scratch<int8_t> spare(bytes);
    for (int64_t i = begin; i < end; ++i) {
      const int64_t first = i % panels * kPanelWidth;
      pack<Method>(weight.data() + i / panels * outputs + first, weight.dim(-1), terms,
                   least(kPanelWidth, outputs - first), spare.data(), packed + i * bytes);
    }
  });
}

// A block of the rows of a, for one thread.
template <class Method>
class RowBlock {
 public:
  RowBlock(const Layer& layer, int64_t most_rows)
      : layer_(layer),
        terms_(layer.terms()),
        room_(4 * gemm::odd_lines(ceil_div(terms_ + Bytes::size, 4))),
        is_in_place_(layer.window.is_pointwise() && (kConverts || terms_ % 4 == 0)),
        windows_(is_in_place_ ? 0 : most_rows * room_),
        words_(kConverts ? most_rows * room_ : 0) {}

  const uint8_t* data;
  int64_t stride;
  int32_t row_sums[kMostRows];

  void take(int64_t group, Range rows, uint8_t padding, bool needs_sums) {
    if (is_in_place_) {
      data = layer_.x + rows.begin * layer_.channels + group * terms_, stride = layer_.channels;
    } else {
      gather(layer_, group, rows, padding, windows_.data(), room_);
      data = windows_.data(), stride = room_;
    }
    const int64_t terms = terms_;
    for (int64_t r = 0; r < rows.size() && needs_sums; ++r) {
      int32_t sum = -Method::kShift * int32_t(terms);
      for (int64_t k = 0; k < terms; ++k) sum += data[r * stride + k];
      row_sums[r] = sum;
    }
    if constexpr (kConverts) {
      for (int64_t r = 0; r < rows.size(); ++r) {
        const uint8_t* const __restrict from = data + r * stride;
        Term* const __restrict to = words_.data() + r * room_;
        for (int64_t k = 0; k < terms; ++k) to[k] = Term(from[k] - Method::kShift);
      }
      data = reinterpret_cast<const uint8_t*>(words_.data()), stride = room_ * sizeof(Term);
    }
  }

 private:
  using Term = typename Method::Term;
  static constexpr bool kConverts = !__is_same(Term, uint8_t);

  // A row's last word may reach beyond its terms, to whatever is there. Those weights are 0.
  const Layer& layer_;
  int64_t terms_, room_;
  bool is_in_place_;
  ol::Scratch<uint8_t> windows_;
  ol::Scratch<Term> words_;
};

// The knob `rows` is the height of a block, unless that would take more than half of the L2 cache.
template <class Method>
void multiply(const Layer& layer, const Ending& ending) {
  const int64_t terms = layer.terms(), outputs = layer.outputs / layer.groups;
  const PanelLayout<Method> layout(terms);
  const Prepared prepared(layer.outputs);
  const Store store(ending, layer.outputs, terms, prepared.column_sums, Method::kShift);
  gemm::Plan plan = gemm::share_out<int32_t>({Method::kRows, kChunk / kLanes, {}},
                                             {layer.groups, layer.pixels(), outputs, layout.words});
  plan.rows =
      plan.rows.within(least(ol::knob("rows"), (gemm::kBlockKib << 8) / (layout.words + 1)));
  const int64_t each = plan.tasks_per_product(), panels = ceil_div(outputs, kPanelWidth);
  gemm::share(layer.groups * each, plan.threads, [&](int64_t begin, int64_t end) {
    RowBlock<Method> block(layer, plan.rows.longest());
    alignas(64) int32_t sums[kMostRows * kChunk];
    if (outputs % kChunk) __builtin_memset(sums, 0, plan.rows.longest() * kChunk * 4);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t group = task / each;
      const Range rows = plan.rows[task % plan.rows.parts];
      const Range columns = plan.columns[task % each / plan.rows.parts];
      block.take(group, rows, ending.a_zero_point[0], store.needs_row_sums());
      const int8_t* const first_panel =
          prepared.weight + (group * panels + columns.begin / kPanelWidth) * layout.bytes;
      const int8_t* panel = first_panel;
      // The strips fetch the next panel, each a part of it.
      const int64_t step =
          ceil_div(layout.bytes, most(layout.words * ceil_div(rows.size(), Method::kRows), 1));
      for (int64_t first = columns.begin; first < columns.end; first += kChunk) {
        const int64_t count = least(kChunk, columns.end - first), column = group * outputs + first;
        for (int64_t j = 0; j < count; j += kPanelWidth, panel += layout.bytes) {
          const bool is_last = first + j + kPanelWidth >= columns.end;
          const uintptr_t next = uintptr_t(is_last ? first_panel : panel + layout.bytes);
          TileWork work{block.data, block.stride, layout.words, panel, store.start(column + j),
                        sums + j,   {next, step}};
          multiply_panel<Method>(work, rows.size());
        }
        store.put(sums, block.row_sums, rows, column, count);
      }
    }
  });
}

}  // namespace builtin::integer
