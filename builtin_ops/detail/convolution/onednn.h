// Convolutions by oneDNN 3, as the onednn-cpu-gomp package builds it.
#pragma once

#include <omp.h>
#include <pthread.h>

#include <dnnl.hpp>
#include <map>
#include <mutex>
#include <tuple>

#include "direct.h"

namespace builtin::convolution::onednn {

using Dims = dnnl::memory::dims;
using Layout = dnnl::memory::desc;

// oneDNN is held to one thread, and called from each of ours, so that a call's thread cap holds and
// two pools never spin against each other. The setting belongs to the calling thread.
class OneThread {
 public:
  OneThread() { omp_set_num_threads(1); }
  OneThread(const OneThread&) = delete;
  ~OneThread() { omp_set_num_threads(before_); }

 private:
  int before_ = omp_get_max_threads();
};

// Held while oneDNN makes anything, which fills caches that have locks. A fork waits for it.
inline std::mutex making;
inline void unlock_making() { making.unlock(); }
inline const int kForkHandlers =
    pthread_atfork([] { making.lock(); }, unlock_making, unlock_making);

inline const dnnl::engine& engine() {
  static const dnnl::engine* const cpu = new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return *cpu;
}

// oneDNN lists dims channels first, whatever their order in memory, and counts dilations from 0.
struct Problem {
  Dims x, y, weight, strides, dilations, pads_begin, pads_end;

  auto key() const { return std::tie(x, y, weight, strides, dilations, pads_begin, pads_end); }
  bool operator<(const Problem& other) const { return key() < other.key(); }
};

inline Layout channels_last(const Dims& dims) {
  using Tag = dnnl::memory::format_tag;
  constexpr Tag kByRank[] = {Tag::nwc, Tag::nhwc, Tag::ndhwc};
  return {dims, dnnl::memory::data_type::f32, kByRank[dims.size() - 3]};
}

// Groups, if there are several, then outputs, inputs and the window.
inline Dims weight_dims(ol::Shape weight, int64_t groups) {
  Dims dims{groups, weight.dim(-1) / groups, weight.dim(-2)};
  dims.insert(dims.end(), weight.dims(), weight.dims() + weight.rank() - 2);
  return {dims.begin() + (groups == 1), dims.end()};
}

// A weight of these dims, as `conv` takes it.
inline Layout plain_layout(const Dims& weight, size_t rank) {
  const size_t first = weight.size() - rank - 2;
  Dims strides(weight.size(), 1);
  if (first) strides[0] = weight[1];
  strides[first + 1] = weight[first] * (first ? weight[0] : 1);
  int64_t step = strides[first + 1] * weight[first + 1];
  for (size_t i = weight.size() - 1; i >= first + 2; step *= weight[i--]) strides[i] = step;
  return {weight, dnnl::memory::data_type::f32, strides};
}

inline dnnl::convolution_forward::primitive_desc describe(const Problem& p) {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  const Layout weight(p.weight, dnnl::memory::data_type::f32, dnnl::memory::format_tag::any);
  return {engine(),
          dnnl::prop_kind::forward_inference,
          dnnl::algorithm::convolution_direct,
          channels_last(p.x),
          weight,
          channels_last(p.y),
          p.strides,
          p.dilations,
          p.pads_begin,
          p.pads_end,
          attributes};
}

// The layout that oneDNN wants depends on x, which OL_PREPARE doesn't see. It packs for a small
// one, where it matters most, and a call that needs another layout makes its own.
inline Layout packed_layout(const Dims& weight, size_t rank) {
  constexpr int64_t kSide = 14;
  const int64_t groups = weight.size() > rank + 2 ? weight[0] : 1;
  const auto window = weight.end() - rank;
  const Dims ones(rank, 1), zeros(rank, 0);
  Problem p{{1, groups * window[-1]}, {1, groups * window[-2]}, weight, ones, zeros, zeros, zeros};
  for (size_t i = 0; i < rank; ++i) p.x.push_back(kSide + window[i] - 1), p.y.push_back(kSide);
  return describe(p).weights_desc();
}

// These two use the C API. The C++ one would call the package's experimental functions, which are
// missing if the process already has Paddle's libdnnl.so.3, and the family would then not open.
inline int64_t bytes_of(const Layout& layout) { return dnnl_memory_desc_get_size(layout.get()); }

inline dnnl::memory at(const Layout& layout, const void* data) {
  dnnl_memory_t memory;
  const dnnl_status_t status =
      dnnl_memory_create(&memory, layout.get(), engine().get(), const_cast<void*>(data));
  OL_CHECK(status == dnnl_success, "oneDNN refuses a buffer, with status ", int(status));
  return dnnl::memory(memory);
}

inline void copy(dnnl::memory from, dnnl::memory to) {
  dnnl::stream stream(engine());
  std::unique_lock lock(making);
  const dnnl::reorder reorder(from, to);
  lock.unlock();
  reorder.execute(stream, from, to);
  stream.wait();
}

// In an OL_PREPARE function.
inline void pack_weight(ol::In<float> weight, int64_t groups) {
  if (weight.size() == 0) return void(ol::allocate_prepared<char>(0));
  const OneThread one_thread;
  const Dims dims = weight_dims(weight, groups);
  std::unique_lock lock(making);
  const Layout packed = packed_layout(dims, weight.rank() - 2);
  lock.unlock();
  copy(at(plain_layout(dims, weight.rank() - 2), weight.data()),
       at(packed, ol::allocate_prepared<char>(bytes_of(packed))));
}

struct Primitive {
  dnnl::convolution_forward::primitive_desc description;
  dnnl::convolution_forward kernel;
  bool takes_packed;
};

// Making one takes longer than a small layer does.
inline Primitive primitive_for(const Problem& problem) {
  constexpr size_t kMostKept = 1024;
  const std::lock_guard lock(making);
  static auto& kept = *new std::map<Problem, Primitive>;
  if (const auto found = kept.find(problem); found != kept.end()) return found->second;
  if (kept.size() == kMostKept) kept.clear();
  const auto description = describe(problem);
  const Layout packed = packed_layout(problem.weight, problem.strides.size());
  return kept[problem] = {description, dnnl::convolution_forward(description),
                          description.weights_desc() == packed};
}

inline void run(const Problem& problem, const float* x, const float* weight, float* y) {
  const OneThread one_thread;
  const auto [description, kernel, takes_packed] = primitive_for(problem);
  const Layout layout = description.weights_desc(), scratch_layout = description.scratchpad_desc();
  const ol::Scratch<char> own(takes_packed ? 0 : bytes_of(layout)),
      scratch(bytes_of(scratch_layout));
  const dnnl::memory packed = at(layout, takes_packed ? ol::prepared<char>() : own.data());
  if (!takes_packed) copy(at(plain_layout(problem.weight, problem.strides.size()), weight), packed);
  dnnl::stream stream(engine());
  kernel.execute(stream, {{DNNL_ARG_SRC, at(description.src_desc(), x)},
                          {DNNL_ARG_WEIGHTS, packed},
                          {DNNL_ARG_DST, at(description.dst_desc(), y)},
                          {DNNL_ARG_SCRATCHPAD, at(scratch_layout, scratch.data())}});
  stream.wait();
}

// A task is a band of one image along its first spatial axis. The store is ours, since oneDNN's
// activations treat NaN in another way.
inline void convolve(const Window& window, ol::Shape x, ol::Shape weight,
                     const Operands<float>& operands) {
  constexpr int64_t kLimit = 1 << 15;  // oneDNN multiplies these as 32-bit integers
  for (const WindowAxis& axis : window.axes) {
    OL_CHECK(axis.extent() + axis.stride + axis.pad_begin + axis.pad_end < kLimit,
             "the variant onednn takes windows, strides and pads of up to ", kLimit, " in all");
  }
  const WindowAxis& first = window.spatial(0);
  const int64_t images = x.dim(0), outputs = operands.y_channels;
  int64_t x_step = x.dim(-1), pixels = 1;
  for (int i = 1; i < window.rank; ++i)
    x_step *= window.spatial(i).in, pixels *= window.spatial(i).out;
  const int threads =
      gemm::useful_threads<float>(double(images) * first.out * pixels * weight.size());
  const gemm::Split bands = gemm::Split{first.out, 1, 1}.into(ceil_div(threads, images));

  gemm::share(images * bands.parts, threads, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t image = task / bands.parts;
      const Range band = bands[task % bands.parts];
      const int64_t top = most(first.origin(band.begin), 0);
      const int64_t bottom = least(first.origin(band.end - 1) + first.extent(), first.in);
      Problem p{{1, x.dim(-1)}, {1, outputs}, weight_dims(weight, operands.groups), {}, {}, {}, {}};
      for (int i = 0; i < window.rank; ++i) {
        WindowAxis axis = window.spatial(i);
        if (i == 0) {
          axis.in = bottom - top, axis.out = band.size();
          axis.pad_begin = top - first.origin(band.begin);
        }
        p.x.push_back(axis.in), p.y.push_back(axis.out);
        p.strides.push_back(axis.stride), p.dilations.push_back(axis.dilation - 1);
        p.pads_begin.push_back(axis.pad_begin);
        p.pads_end.push_back(most(axis.origin(axis.out - 1) + axis.extent() - axis.in, 0));
      }
      const gemm::Store<float> store =
          operands.store.at(0, (image * first.out + band.begin) * pixels * outputs);
      if (top < bottom && x_step > 0) {
        run(p, operands.x + (image * first.in + top) * x_step, operands.weight, store.y);
      } else {
        __builtin_memset(store.y, 0, band.size() * pixels * outputs * sizeof(float));
      }
      gemm::complete(store, band.size() * pixels, outputs, outputs);
    }
  });
}

}  // namespace builtin::convolution::onednn
