#include "core/call.h"

namespace oarlock::core {

Tensor* Call::make_tensor(size_t param, DType dtype, Dims shape) {
  const std::string& name = schema.params[param].name;
  if (shape.count > OARLOCK_MAX_RANK) {
    refuse(Fault::kValue, name, " has ", shape.count, " dims, expected at most ", OARLOCK_MAX_RANK);
  }
  // Zeros are left out of the test, so that no product of some of the dims overflows either.
  int64_t count = 1, bytes = dtype == DType::kAny ? 1 : itemsize(dtype);
  for (int64_t dim : shape) {
    if (dim < 0)
      refuse(Fault::kValue, name, " would have the negative shape ", format_shape(shape));
    if (__builtin_mul_overflow(bytes, dim ? dim : 1, &bytes)) {
      refuse(Fault::kValue, name, " would have shape ", format_shape(shape),
             ", whose size overflows");
    }
    count *= dim;
  }
  const oarlock_dtype abi = dtype == DType::kAny ? oarlock_dtype{} : info(dtype).abi;
  const int32_t rank = static_cast<int32_t>(shape.count);
  return arena.make(
      Tensor{{sizeof(oarlock_tensor), abi, nullptr, shape.items, count, -1, rank, nullptr},
             dtype,
             nullptr});
}

void Call::set_tensors(size_t param, Span<Tensor* const> items) {
  if (schema.params[param].is_list) {
    set_list(param, items.items, items.count);
  } else {
    slots[param] = items[0];
  }
}

void Call::set_default(size_t param) {
  std::visit(
      [&](const auto& value) {
        using T = std::decay_t<decltype(value)>;
        if constexpr (std::is_arithmetic_v<T>) {
          set_value(param, value);
        } else if constexpr (std::is_same_v<T, DType>) {
          set_value(param, info(value).abi);
        } else if constexpr (!std::is_same_v<T, std::monostate>) {
          set_list(param, value.data(), value.size());
        }
      },
      schema.params[param].default_value);
}

std::string Call::name_of(size_t param, int64_t item) const {
  const Param& declared = schema.params[param];
  return declared.is_list ? concat(declared.name, "[", item, "]") : declared.name;
}

std::string Call::expected_dtypes(size_t param) const {
  const Param& declared = schema.params[param];
  const DTypeSet set =
      declared.variable < 0 ? set_of(declared.dtype) : form->dtypes[declared.variable];
  return join(members(set), [](DType dtype) { return info(dtype).numpy_name; }, " or ");
}

}  // namespace oarlock::core
