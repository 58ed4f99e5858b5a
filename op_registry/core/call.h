// The arguments of one call, in the ABI's form, and what the schema binds from them.
#pragma once

#include <oarlock/abi.h>

#include "core/arena.h"
#include "core/definition.h"
#include "core/error.h"

namespace oarlock::core {

template <class T>
struct Span {
  T* items = nullptr;
  int64_t count = 0;

  T* begin() const { return items; }
  T* end() const { return items + count; }
  size_t size() const { return count; }
  T& operator[](int64_t index) const { return items[index]; }
};
using Dims = Span<const int64_t>;

inline bool same(Dims a, Dims b) {
  if (a.count != b.count) return false;
  for (int64_t i = 0; i < a.count; ++i) {
    if (a[i] != b[i]) return false;
  }
  return true;
}

struct Tensor : oarlock_tensor {
  DType type;   // kAny for a shape alone
  void* owner;  // of the data; for the caller's own use

  Dims dims() const { return {shape, rank}; }
  int64_t bytes() const { return count * itemsize(type); }
};

// The value of a dim or of a group, and the input that gave it; -1 while it has none.
struct Binding {
  Dims dims;
  int source = -1;
};

// To make a call: set the inputs, infer(), give each output its data, choose() and invoke().
// Lists, strings and dims are borrowed, unless they are in the arena.
class Call {
 public:
  explicit Call(const Definition& definition);

  const Definition& op;
  const Schema& schema;
  // Where it runs, and the op as it is defined there. Set before infer().
  Device device;
  const Definition* form;
  Arena arena;
  // For each parameter, what the ABI passes: null while it is absent.
  void** const slots;
  DType* const dtypes;  // for each variable; kAny while unbound
  Binding* const dims;
  Binding* const groups;

  // A tensor without data. Throws if it is larger than can be addressed.
  Tensor* make_tensor(size_t param, DType dtype, Dims shape);
  void set_tensors(size_t param, Span<Tensor* const> items);
  template <class T>
  void set_value(size_t param, T value) {
    slots[param] = arena.make(value);
  }
  template <class T>
  void set_list(size_t param, const T* items, size_t count) {
    set_value(param, oarlock_list{sizeof(oarlock_list), items, static_cast<int64_t>(count)});
  }
  void set_default(size_t param);

  // These need the parameter to be present.
  template <class T>
  const T& value(size_t param) const {
    return *static_cast<const T*>(slots[param]);
  }
  template <class T>
  Span<const T> list(size_t param) const {
    const oarlock_list& items = value<oarlock_list>(param);
    return {static_cast<const T*>(items.items), items.count};
  }

  // The tensors of a parameter: none if it is absent or an attribute, else one or a list's.
  Span<Tensor* const> tensors(size_t param) const {
    const Param& declared = schema.params[param];
    if (!slots[param] || !declared.shaped()) return {};
    if (declared.is_list) return list<Tensor*>(param);
    return {reinterpret_cast<Tensor* const*>(slots + param), 1};
  }

  // Checks the inputs against the schema, and makes the outputs' tensors, without their data.
  void infer();

  // Every error about an argument starts with the op's name.
  template <class... Parts>
  [[noreturn]] void refuse(Fault fault, const Parts&... parts) const {
    fail(fault, op.name, ": ", parts...);
  }
  // "x", or "xs[2]" for one of a list.
  std::string name_of(size_t param, int64_t item) const;
  // "float32 or float64": what some kernel takes for a parameter.
  std::string expected_dtypes(size_t param) const;
};

inline Call::Call(const Definition& definition)
    : op(definition),
      schema(definition.schema),
      form(&definition),
      slots(arena.filled<void*>(schema.params.size(), nullptr)),
      dtypes(arena.filled(schema.variables.size(), DType::kAny)),
      dims(arena.filled(schema.dims.size(), Binding())),
      groups(arena.filled(schema.groups.size(), Binding())) {}

// As Python prints a tuple.
inline std::string format_shape(Dims dims) {
  return concat("(", join(dims), dims.count == 1 ? ",)" : ")");
}

}  // namespace oarlock::core
