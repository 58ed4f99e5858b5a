#include "runtime/bench/ragged.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "core/dispatch.h"
#include "core/evaluate.h"
#include "core/layout.h"
#include "core/tuning_key.h"
#include "runtime/bench/arrays.h"
#include "runtime/capi/model_file.h"

namespace oarlock::bench {
namespace {

using core::Call;
using core::Tensor;
using Shape = std::vector<int64_t>;

// Of other values for one size. Each costs a call.
constexpr int kMostRefusals = 3;

// What the shapes of a call's inputs follow from.
struct Extents {
  Shape dims;
  std::vector<Shape> unnamed;  // the groups, and then each tensor that may have any shape
};

bool can_change(const core::Param& param) {
  return param.kind == core::Kind::kTensor && !param.host;
}

Extents extents_of(const Call& call) {
  Extents extents;
  for (size_t i = 0; i < call.schema.dims.size(); ++i) {
    extents.dims.push_back(call.dims[i].source < 0 ? 0 : call.dims[i].dims[0]);
  }
  const auto add = [&](core::Dims dims) { extents.unnamed.emplace_back(dims.begin(), dims.end()); };
  for (size_t i = 0; i < call.schema.groups.size(); ++i) add(call.groups[i].dims);
  for (size_t i = 0; i < call.schema.input_count; ++i) {
    if (!can_change(call.schema.params[i]) || !call.schema.params[i].any_shape) continue;
    for (const Tensor* tensor : call.tensors(i)) add(tensor->dims());
  }
  return extents;
}

std::string key_of(const core::Op& op, const Call& call) {
  return core::tuning_key(op, call, core::untuned_variant(call.op, call), 1);
}

// The call at those extents, with the data of the given one. Throws if the op refuses it.
std::unique_ptr<Call> resized(const Call& given, const Extents& extents) {
  const core::Schema& schema = given.schema;
  Call bound(given.op);
  std::copy_n(given.slots, schema.input_count, bound.slots);
  for (size_t i = 0; i < schema.dims.size(); ++i) {
    bound.dims[i] = {{&extents.dims[i], 1}, given.dims[i].source};
  }
  auto unnamed = extents.unnamed.begin();
  for (size_t i = 0; i < schema.groups.size(); ++i) {
    bound.groups[i] = {capi::dims_of(*unnamed++), given.groups[i].source};
  }
  auto call = std::make_unique<Call>(given.op);
  std::copy_n(given.slots, schema.input_count, call->slots);
  for (size_t i = 0; i < schema.input_count; ++i) {
    const core::Param& param = schema.params[i];
    const auto old = given.tensors(i);
    if (!can_change(param) || !old.count) continue;
    Tensor** tensors = call->arena.array<Tensor*>(old.size());
    for (int64_t item = 0; item < old.count; ++item) {
      const core::Dims shape = param.any_shape
                                   ? capi::dims_of(*unnamed++)
                                   : evaluate_shape(param, bound).value_or(old[item]->dims());
      if (capi::bytes_of(old[item]->type, shape) < 0)
        call->refuse(core::Fault::kValue, "no such shape");
      const int64_t* dims = call->arena.copy(shape.items, shape.size());
      tensors[item] = call->make_tensor(i, old[item]->type, {dims, shape.count});
      tensors[item]->data = old[item]->data;
    }
    call->set_tensors(i, {tensors, old.count});
  }
  call->infer();
  return call;
}

// Sizes to try in place of one: odd ones first, then ever rounder ones, for `n % 8 == 0`.
Shape sizes_near(int64_t size, int nth) {
  const int64_t odd = (size - 2) | 1;
  Shape sizes{odd - 2 * nth, odd, odd + 4};
  for (int64_t step = 1; step <= 256; step *= 2)
    sizes.insert(sizes.end(), {size - step, size + step});
  int64_t top = 1;
  while (top < size) top *= 2;
  const auto is_unfit = [&](int64_t x) { return !size || x == size || x <= top / 2 || x > top; };
  sizes.erase(std::remove_if(sizes.begin(), sizes.end(), is_unfit), sizes.end());
  return sizes;
}

// Crops or stretches each axis, which keeps sorted values sorted.
void resample(const Tensor& from, Tensor& to) {
  const size_t size = core::itemsize(to.type);
  for (int64_t index = 0; index < to.count; ++index) {
    int64_t source = 0, stride = 1, rest = index;
    for (int axis = to.rank - 1; axis >= 0; --axis) {
      const int64_t old = from.shape[axis], now = to.shape[axis];
      source += rest % now * std::min(old, now) / now * stride;
      stride *= old;
      rest /= now;
    }
    std::memcpy(static_cast<char*>(to.data) + index * size,
                static_cast<const char*>(from.data) + source * size, size);
  }
}

bool is_one_float(const Tensor& tensor) {
  const char* data = static_cast<const char*>(tensor.data);
  const size_t size = core::itemsize(tensor.type);
  return core::is_differentiable(tensor.type) && tensor.count > 1 &&
         !std::memcmp(data, data + size, tensor.bytes() - size);
}

// Gives a resized call data of its own. False if it has the given one's shapes and values.
bool fill(Call& call, const Call& given) {
  bool differs = false;
  for (size_t i = 0; i < given.schema.input_count; ++i) {
    for (int64_t item = 0; can_change(given.schema.params[i]) && item < given.tensors(i).count;
         ++item) {
      const Tensor& from = *given.tensors(i)[item];
      Tensor& to = *call.tensors(i)[item];
      const bool is_redrawn = is_one_float(from);
      if (!is_redrawn && same(from.dims(), to.dims())) continue;
      differs = true;
      const int64_t alignment = core::alignment_of(given.schema.params[i], to.type);
      to.data = core::align_up(call.arena.array<char>(to.bytes() + alignment), alignment);
      if (!to.count) continue;
      if (!is_redrawn) {
        resample(from, to);
      } else {
        const HostArray drawn = made_up(to.type, {to.shape, to.shape + to.rank});
        std::memcpy(to.data, drawn.data.data(), to.bytes());
      }
    }
  }
  return differs;
}

// Moves one size at a time, and keeps each move after which the call has the same key. A named dim
// moves alone. Unnamed axes of one size move together: they may have to match.
Extents ragged_extents(const core::Op& op, const Call& given, const Accepts& accepts) {
  const std::string key = key_of(op, given);
  const Extents first = extents_of(given);
  Extents best = first;
  int nth = 0;
  const auto move = [&](int64_t size, const auto& set) {
    int refusals = 0;
    for (const int64_t other : sizes_near(size, nth++)) {
      Extents moved = best;
      set(moved, other);
      std::unique_ptr<Call> call;
      try {
        if (key_of(op, *(call = resized(given, moved))) != key) continue;
      } catch (const core::Error&) {
        continue;
      }
      if (accepts) fill(*call, given);
      if (!accepts || accepts(*call)) return void(best = std::move(moved));
      if (++refusals == kMostRefusals) return;
    }
  };
  for (size_t i = 0; i < first.dims.size(); ++i) {
    move(first.dims[i], [&](Extents& extents, int64_t other) { extents.dims[i] = other; });
  }
  std::set<int64_t> sizes;
  for (const Shape& shape : first.unnamed) sizes.insert(shape.begin(), shape.end());
  for (const int64_t size : sizes) {
    move(size, [&](Extents& extents, int64_t other) {
      for (Shape& shape : extents.unnamed) std::replace(shape.begin(), shape.end(), size, other);
    });
  }
  return best;
}

}  // namespace

std::unique_ptr<Call> ragged_sibling(const core::Op& op, const Call& given,
                                     const Accepts& accepts) {
  std::unique_ptr<Call> call = resized(given, ragged_extents(op, given, accepts));
  return fill(*call, given) ? std::move(call) : nullptr;
}

std::string describe_shapes(const Call& call) {
  std::vector<std::string> shapes;
  for (size_t i = 0; i < call.schema.input_count; ++i) {
    for (int64_t item = 0; item < call.tensors(i).count; ++item) {
      shapes.push_back(core::concat(call.name_of(i, item), " ",
                                    core::format_shape(call.tensors(i)[item]->dims())));
    }
  }
  return core::join(shapes);
}

}  // namespace oarlock::bench
