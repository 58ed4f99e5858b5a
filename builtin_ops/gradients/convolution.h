// The gradient of conv. With u for the unfolded x, the one by the weight is u' grad_y, and the one
// by x is grad_y weight', folded back.
#pragma once

#include "../detail/reduction/column_sums.h"
#include "chain_rule.h"
#include "unfolding.h"

namespace builtin {

// One group of a convolution, with its weight and its part of grad_y as dense matrices. What is
// null is not wanted.
template <class T>
struct Group {
  Unfolding unfolding;
  int64_t images;
  const T *x, *x_end;
  Factor<T> weight;
  const T* grad_y;
  T *y, *grad_x, *grad_weight;

  // Goes through the pixels of some images, in blocks whose rows stay in the cache.
  void run(Range of_images, T* weight_sum) const {
    constexpr int64_t kBlockBytes = 128 << 10, kFewestRows = 384;
    const int64_t depth = weight.rows, outputs = weight.columns, each = unfolding.pixels_in_image();
    const int64_t first = of_images.begin * each, count = of_images.size() * each;
    const bool copies = !unfolding.is_identity();
    const int64_t fitting = most(kBlockBytes / sizeof(T) / depth, kFewestRows);
    const gemm::Split blocks = gemm::Split{count, 1, 1}.within(copies ? fitting : count);
    const ol::Scratch<T> rows(copies ? blocks.longest() * depth + ol::Vec<T>::size : 0);
    ArraySum<T> sum(weight_sum, weight_sum ? depth * outputs : 0, blocks.parts);
    for (int64_t block = 0; block < blocks.parts; ++block) {
      const Range pixels{first + blocks[block].begin, first + blocks[block].end};
      const Factor<T> u{copies ? rows.data() : x + pixels.begin * depth, pixels.size(), depth};
      const Factor<T> g{grad_y + pixels.begin * outputs, pixels.size(), outputs};
      if (copies && (y || weight_sum)) unfolding.unfold(x, x_end, pixels, rows.data());
      if (y) product(u, weight, y + pixels.begin * outputs);
      if (weight_sum) product(u.transpose(), g, sum.next()), sum.add();
      if (!grad_x) continue;
      product(g, weight.transpose(), copies ? rows.data() : grad_x + pixels.begin * depth);
      if (copies) unfolding.fold(rows.data(), pixels, grad_x);
    }
  }

  // Threads take whole images, each with a sum of its own for the weight. Where those sums would
  // outweigh the images, there is one part, whose products are shared out in its place.
  void run() const {
    const int64_t size = weight.rows * weight.columns,
                  pixels = images * unfolding.pixels_in_image();
    const int threads = gemm::useful_threads<T>(2.0 * pixels * size);
    const gemm::Split parts = gemm::Split{images, 1, 1}.into(
        pixels >= 256 * threads && (images % threads == 0 || images > 4 * threads) ? threads : 1);
    if (parts.parts == 1) return run({0, images}, grad_weight);
    const ol::Scratch<T> sums(grad_weight ? (parts.parts - 1) * size : 0);
    ol::parallel_for(parts.parts, 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        run(parts[i], i && grad_weight ? &sums[(i - 1) * size] : grad_weight);
      }
    });
    for (int64_t at = 0; at < sums.size(); at += size) add_to(grad_weight, &sums[at], size);
  }
};

// The columns of one group, as a dense matrix: a copy, unless there is only one group.
template <class T>
class GroupColumns {
 public:
  GroupColumns(const T* all, int64_t rows, int64_t columns, int64_t groups)
      : all_(const_cast<T*>(all)),
        rows_(rows),
        stride_(columns),
        width_(columns / groups),
        copy_(all && groups > 1 ? rows * width_ : 0) {}

  T* data() const { return copy_.size() ? copy_.data() : all_; }
  const T* fetch(int64_t group) const {
    for (int64_t row = 0; row < rows_ && copy_.size(); ++row) {
      __builtin_memcpy(&copy_[row * width_], at(row, group), width_ * sizeof(T));
    }
    return data();
  }
  void put_back(int64_t group) const {
    for (int64_t row = 0; row < rows_ && copy_.size(); ++row) {
      __builtin_memcpy(at(row, group), &copy_[row * width_], width_ * sizeof(T));
    }
  }

 private:
  T* at(int64_t row, int64_t group) const { return all_ + row * stride_ + group * width_; }

  T* all_;
  int64_t rows_, stride_, width_;
  ol::Scratch<T> copy_;
};

// Gives those of the plain convolution y, grad_x and grad_weight that are not null.
template <class T>
void by_groups(const Window& window, ol::In<T> x, ol::In<T> weight, int64_t groups, const T* grad_y,
               T* y, T* grad_x, T* grad_weight) {
  const int64_t inputs = weight.dim(-2), outputs = weight.dim(-1), depth = weight.rows();
  const Unfolding unfolding(window, x.dim(-1), inputs);
  const int64_t pixels = x.dim(0) * unfolding.pixels_in_image();
  const GroupColumns<T> weights(weight.data(), depth, outputs, groups);
  const GroupColumns<T> upstream(grad_y, pixels, outputs, groups),
      results(y, pixels, outputs, groups);
  const GroupColumns<T> sums(grad_weight, depth, outputs, groups);
  if (grad_x && !unfolding.is_identity()) set_to_zero(grad_x, x.size());
  for (int64_t group = 0; group < groups; ++group) {
    Group<T>{unfolding,
             x.dim(0),
             x.data() + group * inputs,
             x.data() + x.size(),
             {weights.fetch(group), depth, outputs / groups},
             upstream.fetch(group),
             results.data(),
             grad_x ? grad_x + group * inputs : nullptr,
             sums.data()}
        .run();
    results.put_back(group), sums.put_back(group);
  }
}

// Each channel has a filter of its own, so vectors run along the channels.
template <class T>
void depthwise_grad(const Window& window, ol::In<T> x, ol::In<T> weight, const T* grad_y,
                    ol::Out<T> grad_x, ol::Out<T> grad_weight) {
  using V = ol::Vec<T>;
  const int64_t channels = x.dim(-1), size = weight.size();
  const Unfolding taps(window, channels, channels);
  const int64_t each = taps.pixels_in_image(), image_size = taps.image_size();
  const ol::Scratch<double> totals(size);
  column_sums(
      x.dim(0), each * size, size, totals.data(), [&](int64_t i, int64_t end, double* sums) {
        const ol::Scratch<T> chain(size);
        const T *const values = x.data(), *const filters = weight.data();
        T *const by_x = grad_x.data(), *const by_weight = grad_weight ? chain.data() : nullptr;
        const auto add_run = [=](int64_t pixel, int64_t column, int64_t offset, int64_t count) {
          for (const int64_t stop = column + count; column < stop;
               column += channels, offset += channels) {
            ol::for_lanes<T>(channels, [=](int64_t c, auto lanes) {
              const V g = V::load(grad_y + pixel * channels + c, lanes);
              const auto add = [&](const T* factor, T* to) {
                fma(g, V::load(factor + c, lanes), V::load(to + c, lanes)).store(to + c, lanes);
              };
              if (by_weight) add(values + offset, by_weight + column);
              if (by_x) add(filters + column, by_x + offset);
            });
          }
        };
        for (; i < end; ++i) {
          if (by_x) set_to_zero(by_x + i * image_size, image_size);
          for (int64_t first = i * each, last = first + each; first < last;
               first += kLongestChain) {
            set_to_zero(chain.data(), size);
            taps.for_runs({first, least(first + kLongestChain, last)}, add_run);
            for (int64_t j = 0; j < size; ++j) sums[j] += chain[j];
          }
        }
      });
  store_sums(totals.data(), grad_weight);
}

template <class T>
void conv_grad(ol::In<T> x, ol::In<T> weight, ol::In<T> bias, ol::In<T> residual, ol::In<T> grad_y,
               ol::List<int64_t> strides, ol::List<int64_t> pads, ol::List<int64_t> dilations,
               ol::Str auto_pad, int64_t groups, ol::Str activation, ol::Optional<double> alpha,
               ol::Optional<double> beta, double scale, ol::Out<T> grad_x, ol::Out<T> grad_weight,
               ol::Out<T> grad_bias, ol::Out<T> grad_residual) {
  const Window window = convolution_window(x, weight, {strides, pads, dilations, auto_pad});
  const int64_t outputs = weight.dim(-1), size = grad_y.size();
  const ol::Dims dims = result_dims(window, x, outputs, residual);
  check_shape("grad_y", grad_y, dims);
  const bool has_terms = size && x.size();

  // What went into a fused activation was never stored, so it is computed again.
  const ol::Scratch<T> inner(activation == "none" && scale == 1 ? 0 : size);
  const T* const g = inner.size() ? inner.data() : grad_y.data();
  if (inner.size() && activation != "none") {
    set_to_zero(inner.data(), size);
    if (has_terms) by_groups<T>(window, x, weight, groups, g, inner.data(), nullptr, nullptr);
    for (int64_t at = 0; bias && at < size; at += outputs) add_to(&inner[at], bias.data(), outputs);
    add_to(inner.data(), residual.data(), residual.size());
    chain_through(activation, alpha, beta, inner.data(), grad_y.data(), size);
  }
  const T* const unscaled = activation == "none" ? grad_y.data() : g;
  for (int64_t i = 0; i < inner.size(); ++i) inner[i] = unscaled[i] * T(scale);
  if (grad_bias) sum_to(g, dims, grad_bias.data(), grad_bias);
  if (grad_residual) sum_to(g, dims, grad_residual.data(), dims);
  if (!has_terms) return set_to_zero(grad_x), set_to_zero(grad_weight);
  if (!grad_x && !grad_weight) return;
  if (groups > 1 && weight.dim(-2) == 1 && outputs == groups) {
    return depthwise_grad(window, x, weight, g, grad_x, grad_weight);
  }
  by_groups<T>(window, x, weight, groups, g, nullptr, grad_x.data(), grad_weight.data());
}

OL_GRAD(conv,
        "(x, weight, bias, residual, grad_y, strides, pads, dilations, auto_pad, groups,"
        " activation, alpha, beta, scale)"
        " -> (grad_x | None, grad_weight | None, grad_bias | None, grad_residual | None)",
        FLOATS(conv_grad));
OL_KNOB(conv_grad, depth, gemm::kDepth, gemm::kDepth / 4);
OL_KNOB(conv_grad, block_kib, gemm::kBlockKib, gemm::kBlockKib / 2);

}  // namespace builtin
