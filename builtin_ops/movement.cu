// Selecting, joining and repeating on CUDA, for every dtype.
#include "detail/cuda/copy.h"
#include "detail/movement/regions.h"

namespace builtin::cuda {

using Any = ol::In<ol::Any>;
using AnyOut = ol::Out<ol::Any>;
using Ints = ol::In<int64_t>;

struct IsOutside {
  int64_t n;
  __device__ bool operator()(int64_t index) const { return index < -n || index >= n; }
};

// x is [outer, n, width] and y is [outer, count, width].
template <class Unit, class I>
struct Gather {
  const Unit* x;
  const I* indices;
  Unit* y;
  int64_t n, count, width;

  __device__ void operator()(int64_t i) const {
    const int64_t row = i / width, index = indices[row % count];
    y[i] = x[(row / count * n + (index < 0 ? index + n : index)) * width + i % width];
  }
};

template <class I>
void gather(Any x, ol::In<I> indices, int64_t axis, AnyOut y) {
  const int at = axis_index(axis, x.rank());
  const int64_t n = x.dim(at), bytes = bytes_after(x, at);
  if (const ol::Optional<I> outside = find_first(indices, IsOutside{n}))
    checked_index(*outside, n, at);
  const int unit = unit_of(x.data(), y.data(), bytes);
  with_unit(unit, [&](auto item) {
    using Unit = decltype(item);
    launch_each(
        y.size() * y.itemsize() / unit,
        Gather<Unit, I>{reinterpret_cast<const Unit*>(x.data()), indices.data(),
                        reinterpret_cast<Unit*>(y.data()), n, indices.size(), bytes / unit});
  });
}
CUDA_FORM(gather, gather<int64_t>, gather<int32_t>);

void slice(Any x, Ints starts, Ints ends, Ints axes, Ints steps, AnyOut y) {
  const Selection chosen = select(x, starts, ends, axes, steps);
  const ol::Dims from = dense_strides(x), to = dense_strides(y);
  Walk<2> walk;
  int64_t first = 0;
  for (int i = 0; i < x.rank(); ++i) {
    first += chosen.firsts[i] * from[i];
    walk.add(y.dim(i), {to[i], chosen.steps[i] * from[i]});
  }
  copy_strided(y.data(), x.data() + first * x.itemsize(), walk, x.itemsize());
}
CUDA_FORM(slice, slice);

// As matrices of bytes, the parts stand side by side in the whole. Calls copy(part, its offset in
// the whole, walk), with the strides of the part at index `side` of the walk.
template <class Whole, class Parts, class Copy>
void for_each_part(Whole whole, Parts parts, int64_t axis, int side, const Copy& copy) {
  const int at = axis_index(axis, whole.rank());
  const int64_t bytes = bytes_after(whole, at), row_bytes = whole.dim(at) * bytes;
  int64_t offset = 0;
  for (const auto part : parts) {
    const int64_t width = part.dim(at) * bytes;
    Walk<2> walk;
    walk.add(dims_product(whole, 0, at), {side ? row_bytes : width, side ? width : row_bytes});
    walk.add(width, {1, 1});
    if (part.size()) copy(part, offset, walk);
    offset += width;
  }
}

void concat(ol::List<Any> xs, int64_t axis, AnyOut y) {
  for_each_part(y, xs, axis, 1, [&](Any x, int64_t offset, const Walk<2>& walk) {
    copy_strided(y.data() + offset, x.data(), walk, 1);
  });
}
CUDA_FORM(concat, concat);

void split(Any x, Ints, int64_t axis, ol::Optional<int64_t>, ol::List<AnyOut> ys) {
  for_each_part(x, ys, axis, 0, [&](AnyOut y, int64_t offset, const Walk<2>& walk) {
    copy_strided(y.data(), x.data() + offset, walk, 1);
  });
}
CUDA_FORM(split, split);

void broadcast_to(Any x, Ints, bool, AnyOut y) {
  copy_strided(y.data(), x.data(), Broadcast<2>(y, {y, x}), x.itemsize());
}
CUDA_FORM(broadcast_to, broadcast_to);

// Each element of y finds its own in x.
template <class Unit>
struct Pad {
  const Unit *x, *value;  // the second may be null
  Unit* y;
  Border border;
  int rank;
  struct Axis {
    int64_t length, before, kept, stride;
  } axes[OARLOCK_MAX_RANK];

  __device__ void operator()(int64_t index) const {
    int64_t offset = 0, rest = index;
#pragma unroll 1
    for (int i = rank - 1; i >= 0; --i) {
      const Axis& axis = axes[i];
      const int64_t at = rest % axis.length - axis.before;
      const bool inside = at >= 0 && at < axis.kept;
      if (!inside && border == Border::kConstant) {
        y[index] = value ? *value : Unit{};
        return;
      }
      offset += (inside ? at : repeated_at(border, at, axis.kept)) * axis.stride;
      rest /= axis.length;
    }
    y[index] = x[offset];
  }
};

void pad(Any x, Ints pads, ol::Str mode, Any value, Ints axes, AnyOut y) {
  const Padding padding = padding_of(x, pads, mode, axes);
  const ol::Dims strides = dense_strides(x);
  with_itemsize(x.itemsize(), [&](auto item) {
    using Unit = decltype(item);
    Pad<Unit> task{reinterpret_cast<const Unit*>(x.data()),
                   reinterpret_cast<const Unit*>(value.data()),
                   reinterpret_cast<Unit*>(y.data()),
                   padding.border,
                   x.rank(),
                   {}};
    for (int i = 0; i < x.rank(); ++i) {
      task.axes[i] = {y.dim(i), padding.before[i], padding.kept[i], strides[i]};
      task.x += padding.cropped[i] * strides[i];
    }
    launch_each(y.size(), task);
  });
}
CUDA_FORM(pad, pad);

}  // namespace builtin::cuda
